"""The parts of a command's work, in a form that it can send away without importing what does them."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fulmen.platform.stores import Stores


@dataclass(frozen=True)
class CommandStep:
    """A call of a function of `release.commands`, lacking only what belongs to the process that makes it."""

    function: Literal["check", "submit_release", "submit_rollback", "submit_retirement", "finish", "report_of"]
    arguments: tuple[object, ...]

    def run(self, stores: "Stores", workers: "Executor") -> Any:
        from fulmen.jobs.release import api
        from fulmen.jobs.release.fleet import ServerFleet

        function = getattr(api, self.function)
        if self.function == "finish":
            return function(stores, ServerFleet(stores.settings), workers, *self.arguments)
        if self.function in ("check", "submit_release"):
            return function(stores, workers, *self.arguments)
        return function(stores, *self.arguments)


@dataclass(frozen=True)
class Surroundings:
    """What a command's own children would inherit from it, and so what its definitions expect."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: str = field(default_factory=os.getcwd)
