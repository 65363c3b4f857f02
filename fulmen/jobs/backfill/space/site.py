"""What a task finds wherever it runs. A Ray worker makes its own from the settings, once for each job."""

import uuid
from dataclasses import dataclass, field

from fulmen.errors import InputError
from fulmen.jobs.backfill.space.budget import Budget
from fulmen.jobs.backfill.space.shelf import Shelf
from fulmen.planner.cache import SummaryCache
from fulmen.platform.eventlog import EventLog
from fulmen.platform.locations import Location
from fulmen.platform.placement import on_this_node, require_shared
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.platform.udf.runner import UdfRunner

_MARKER = "marker"
_CACHE_SHARE = 8


@dataclass
class Site:
    settings: Settings
    budget: Budget
    shelf: Shelf
    log: EventLog
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        # Workers of its own, so that a bad row here switches nothing off for an engine in this process.
        self.udfs = UdfRunner(self.settings.udf_timeout, 2 * self.budget.threads, for_backfill=True)
        self.cache = SummaryCache(self.budget.task_bytes // _CACHE_SHARE)

    def close(self) -> None:
        self.udfs.__exit__()

    def mark(self) -> None:
        """Lets other machines tell whether they see the same shelf."""
        self.shelf.note(_MARKER, self.id)

    def address(self) -> "Address":
        return Address(self.id, self.settings, self.budget, self.shelf.folder, self.shelf.lasts)


@dataclass(frozen=True)
class Address:
    """All that another process needs to open a site."""

    id: str
    settings: Settings
    budget: Budget
    folder: Location
    lasts: bool

    def open(self) -> Site:
        settings, shelf = on_this_node(self.settings), Shelf(self.folder, lasts=self.lasts)
        if not self.settings.data_dir.is_dir():
            require_shared(self.settings, "A Ray node does not see the project's folder", ("registry_url", "log_url"))
        if shelf.recall(_MARKER, str) != self.id:
            raise InputError(
                f"A Ray node does not see this backfill's work in {self.folder}. "
                "Set scratch_url to a bucket, or to a folder that all nodes share."
            )
        return Site(settings, self.budget, shelf, Stores(settings).log, self.id)


_opened: dict[str, Site] = {}


def site_at(address: Address) -> Site:
    """For a Ray worker, which runs one task at a time."""
    if address.id not in _opened:
        while _opened:
            _opened.popitem()[1].close()
        _opened[address.id] = address.open()
    return _opened[address.id]
