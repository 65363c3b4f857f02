"""What a replica's routes and plans share for as long as it runs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fulmen.platform.stores import Stores
from fulmen.serve.api.access import Access
from fulmen.serve.api.admission import Admission
from fulmen.serve.giving_way import giving_way
from fulmen.serve.monitoring.logs import start_logging
from fulmen.serve.monitoring.metrics import Metrics
from fulmen.serve.monitoring.peers import peers_of_this_process
from fulmen.serve.request_log import RequestSampler
from fulmen.serve.rows.writer import RowWriter

_Value = TypeVar("_Value")

# Most of them wait: for a UDF's process, or for a store.
_THREADS = 32
# So that the largest requests cannot multiply their memory by the number of threads.
_THREADS_FOR_LARGE_WORK = 2


class Service:
    def __init__(self, stores: Stores, name: str) -> None:
        settings = stores.settings
        self.settings, self.name = settings, name
        self.peers = peers_of_this_process()
        # Ray keeps a replica's stderr in a temporary folder.
        start_logging(settings, name, to_file=self.peers is not None)
        self._closed = threading.Event()
        self.access = Access(settings, stores.registry)
        threading.Thread(target=self.access.keep_refreshing, args=(self._closed,), daemon=True).start()
        self.admission = Admission(settings)
        self.metrics = Metrics()
        self.sampler = RequestSampler(stores, name)
        self.rows = RowWriter(settings, name)
        self._threads = ThreadPoolExecutor(_THREADS, "fulmen-request")
        self._large_threads = ThreadPoolExecutor(_THREADS_FOR_LARGE_WORK, "fulmen-large-request")

    async def in_thread(self, work: Callable[[], _Value], *, is_large: bool = False) -> _Value:
        """Work whose deadline passes while it waits for a thread is never started."""
        loop = asyncio.get_running_loop()
        if is_large:
            return await loop.run_in_executor(self._large_threads, giving_way()(work))
        return await loop.run_in_executor(self._threads, work)

    def close(self) -> None:
        self._closed.set()
        self.rows.close()
        self.sampler.close()
