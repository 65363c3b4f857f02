"""One HTTP request, as `Front` hands it to a route."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Any

from fulmen.serve.api.refusals import Refusal

#: Where a route finds its `Call` in the ASGI scope.
CALL = "fulmen.call"


@dataclass(slots=True, eq=False)
class Call:
    #: By their names in lower case.
    headers: dict[bytes, bytes] = field(repr=False)
    #: None until it has been read.
    body: bytes | None = field(default=None, repr=False)
    #: The name of its token.
    holder: str | None = None
    #: What its route adds to the answer if the deadline passes.
    if_late: str = ""
    #: On the monotonic clock, as the next two are.
    deadline: float = math.inf
    #: While its body is being received or a piece of its answer sent: when that began, and when it last moved.
    transfer_began: float = math.inf
    transfer_moved: float = math.inf
    #: The task that answers it, and the timer that checks its time limits.
    task: "asyncio.Task[Any] | None" = None
    alarm: asyncio.TimerHandle | None = None
    #: Why its task was cancelled.
    aborted: Refusal | None = None
    #: Set once the answer has begun.
    status: int | None = None

    def header(self, name: str) -> str | None:
        value = self.headers.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")

    def begin_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = time.monotonic()

    def end_transfer(self) -> None:
        self.transfer_began = self.transfer_moved = math.inf

    def abort(self, refusal: Refusal) -> None:
        if self.task is not None and self.aborted is None:
            self.aborted = refusal
            self.task.cancel()
