"""One HTTP request, as `Front` hands it to a route."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

#: Where a route finds its `Call` in the ASGI scope.
CALL = "fulmen.call"


@dataclass(slots=True, eq=False)
class Call:
    #: By their names in lower case.
    headers: dict[bytes, bytes] = field(repr=False)
    #: None until it has been read.
    body: bytes | None = field(default=None, repr=False)
    held_bytes: int = 0
    #: The name of its token.
    holder: str | None = None
    #: What its route adds to the answer if the deadline passes.
    if_late: str = ""
    is_late: bool = False
    #: Set once the answer has begun.
    status: int | None = None

    def header(self, name: str) -> str | None:
        value = self.headers.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")

    def expire(self, task: "asyncio.Task[Any]") -> None:
        self.is_late = True
        task.cancel()
