"""Calls a model's check in a child process, so that one that hangs, exits or crashes costs only its own verdict."""

import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Self

import pyarrow as pa

from fulmen.jobs.release.loading.files import definition_files
from fulmen.jobs.release.loading.process import receive, start_child
from fulmen.platform.children import describe_ending
from fulmen.platform.models import ModelSpec
from fulmen.platform.settings import Settings

_SECONDS_TO_START = 120
_SECONDS_TO_EXIT = 5


class CheckProcess:
    """The child starts with the block, and so loads while the holdout is backfilled. It starts anew if it is lost."""

    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        self._settings, self._spec = settings, spec
        self._stack = ExitStack()
        self._is_running = self._is_loaded = False
        self._load_fault: str | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def fault(self, old: pa.Table, new: pa.Table) -> str | None:
        if not self._is_running and not self._load_fault:
            self._start()
        if not self._is_loaded and not self._load_fault:
            self._load_fault = self._answer(_SECONDS_TO_START + self._settings.load_timeout)
            self._is_loaded = True
        if self._load_fault:
            return f"the check of the model {self._spec.name} cannot be loaded: {self._load_fault}"
        with suppress(OSError):
            self._connection.send((old, new))
        cause = self._answer(self._settings.check_timeout)
        return cause and f"the check of the model {self._spec.name} {cause}"

    def _start(self) -> None:
        root = self._settings.root
        request = {"root": str(root), "files": definition_files(root), "spec": self._spec.to_json()}
        self._child, self._connection = self._stack.enter_context(start_child(f"{__package__}.child", request))
        self._is_running, self._is_loaded = True, False

    def _answer(self, seconds: float) -> str | None:
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                if message := receive(self._child, self._connection):
                    cause: str | None = message[0]
                    return cause
            cause = f"timed out after {seconds:g} seconds. If it needs longer, raise the check_timeout setting."
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_SECONDS_TO_EXIT)
            cause = f"gave no answer: its process {describe_ending(self._child)}."
        self._stack.close()
        self._is_running = False
        return cause
