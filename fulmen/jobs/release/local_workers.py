"""Workers for a release with no cluster."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class LocalWorkers:
    """A thread for each call. That is enough, since kernels free the interpreter and users' code runs in children."""

    def submit(self, function: Callable[..., T], /, *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        # A daemon, so that a command never outlasts its own work for the sake of a check that it took over.
        threading.Thread(target=run, daemon=True).start()
        return future
