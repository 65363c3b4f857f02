"""A replica's end of the mailbox: it says that it is alive, and carries out the calls of whoever coordinates."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import validate_call
from pydantic_core import to_jsonable_python

from fulmen.errors import StorageError
from fulmen.platform.fleet import ReplicaState
from fulmen.platform.mailbox import Call, Mailbox
from fulmen.platform.servers import Outcome
from fulmen.platform.settings import Settings

_SECONDS_BETWEEN_LOOKS = 0.25
#: In a rollout one call follows another, so for a while after each the replica looks more often.
_SECONDS_BETWEEN_EAGER_LOOKS = 0.03
_SECONDS_EAGER = 0.6
_REPORTS_IN_A_LEASE = 4

_logger = logging.getLogger("fulmen.replica")


class Member:
    """Commands see the replica from the moment that this is constructed."""

    def __init__(
        self, settings: Settings, state: Callable[[], ReplicaState], methods: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._mailbox, self._lease_seconds, self._state = Mailbox(settings), settings.lease_seconds, state
        # Their annotations turn the JSON back into what was sent.
        self._methods = {name: validate_call(method) for name, method in methods.items()}
        self._started: set[int] = set()
        #: Kept until the database has them.
        self._answers: dict[int, str] = {}
        self._woken, self._left = threading.Event(), threading.Event()
        self._eager_until = self._report_at = 0.0
        self._reported: ReplicaState | None = None
        self._mailbox.create()
        self._report()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    def leave(self) -> None:
        self._left.set()
        self._woken.set()
        self._thread.join()
        # Else it is missed when its lease runs out.
        with suppress(StorageError):
            self._mailbox.leave(self._state().name)

    def _attend(self) -> None:
        is_cut_off = False
        while not self._left.is_set():
            try:
                self._report()
                self._start_calls()
                is_cut_off = False
            except Exception as error:
                if not is_cut_off:
                    _logger.error("Replica %s can take part in no rollout for now: %s", self._state().name, error)
                is_cut_off = True
            is_eager = time.monotonic() < self._eager_until
            self._woken.wait(_SECONDS_BETWEEN_EAGER_LOOKS if is_eager else _SECONDS_BETWEEN_LOOKS)
            self._woken.clear()

    def _report(self) -> None:
        answers = self._answers.copy()
        state, now = self._state(), time.monotonic()
        if answers or state != self._reported or now >= self._report_at:
            self._mailbox.report(state, self._lease_seconds, answers)
            self._reported, self._report_at = state, now + self._lease_seconds / _REPORTS_IN_A_LEASE
            for id in answers:
                del self._answers[id]
                self._started.remove(id)

    def _start_calls(self) -> None:
        for call in self._mailbox.unanswered(self._state().name):
            if call.id not in self._started:
                self._started.add(call.id)
                threading.Thread(target=self._carry_out, args=(call,), daemon=True).start()

    def _carry_out(self, call: Call) -> None:
        outcome = Outcome.of(lambda: to_jsonable_python(self._methods[call.method](*json.loads(call.arguments))))
        self._answers[call.id] = json.dumps({"value": outcome.value, "error": outcome.error and str(outcome.error)})
        self._eager_until = time.monotonic() + _SECONDS_EAGER
        self._woken.set()
