"""Runs tasks, in threads or on Ray, but for those that an earlier run has finished."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from fulmen.jobs.backfill.progress import Meter
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.graphs import digest_of
from fulmen.jobs.backfill.sweeps.receipts import Receipt


class Call(NamedTuple):
    #: Takes the site, the group to put its pieces in, and the arguments.
    task: Callable[..., Receipt]
    arguments: tuple[Any, ...]
    #: Its part of the work, against that of the calls beside it.
    weight: int = 1


class Workers(Protocol):
    def run(self, group: str, calls: Sequence[Call]) -> Generator[tuple[int, Receipt], None, None]:
        """Each call's place and receipt, as it finishes. Closing the generator gives up the rest."""


class Threads:
    """Kernels and Arrow release the GIL."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def run(self, group: str, calls: Sequence[Call]) -> Generator[tuple[int, Receipt], None, None]:
        if len(calls) == 1:
            yield 0, calls[0].task(self._site, group, *calls[0].arguments)
            return
        threads = ThreadPoolExecutor(self._site.budget.threads, "fulmen-backfill")
        try:
            futures = {threads.submit(call.task, self._site, group, *call.arguments): n for n, call in enumerate(calls)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            threads.shutdown(cancel_futures=True)


class Foreman:
    """A task is known by its arguments, which name the pieces that it reads. So nothing stale is ever taken over."""

    def __init__(
        self, site: Site, workers: Workers, meter: Meter, judge: Callable[[Receipt], None], *, strict: bool
    ) -> None:
        """`judge` sees every receipt, and raises to end the run."""
        self.site, self.meter = site, meter
        self._workers, self._judge, self._strict = workers, judge, strict
        self.tasks_run = self.tasks_reused = 0
        self.warnings: list[str] = []

    def recall(self, name: str) -> Receipt | None:
        """A strict run tries again what was not ready: a UDF may have failed for a passing reason."""
        receipt = self.site.shelf.recall(name, Receipt) if self.site.shelf.lasts else None
        if receipt is None or (receipt.failures and self._strict):
            return None
        self.tasks_reused += receipt.tasks
        return receipt

    def note(self, name: str, receipt: Receipt) -> None:
        if self.site.shelf.lasts:
            self.site.shelf.note(name, receipt)

    def run(self, group: str, calls: Sequence[Call], work: float = 0) -> list[Receipt]:
        """The receipts, in the order of the calls. They are together so much of the meter's work."""
        lasts = self.site.shelf.lasts
        names = [f"{group}/{digest_of(call.task.__name__, call.arguments) if lasts else ''}" for call in calls]
        receipts = {number: receipt for number, name in enumerate(names) if (receipt := self.recall(name))}
        unit = work / max(1, sum(call.weight for call in calls))
        self.meter.advance(unit * sum(calls[number].weight for number in receipts) if calls else work, was_done=True)
        lacking = [number for number in range(len(calls)) if number not in receipts]
        with closing(self._workers.run(group, [calls[number] for number in lacking])) as finished:
            for place, receipt in finished:
                number = lacking[place]
                self.note(names[number], receipt)
                receipts[number], self.tasks_run = receipt, self.tasks_run + 1
                self.warnings += sorted({*receipt.warnings} - {*self.warnings})
                self._judge(receipt)
                self.meter.advance(unit * calls[number].weight)
        return [receipts[number] for number in range(len(calls))]
