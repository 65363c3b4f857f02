"""The arguments of `get_many`, which an engine and a client read alike. This module loads no kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeAlias

import pyarrow as pa

from fulmen.errors import InputError

Rows: TypeAlias = Sequence[Mapping[str, object]] | pa.Table
Times: TypeAlias = datetime | str | Iterable[datetime | str | None]


def split_requests(requests: Any, candidates: Any, at: Any) -> list[tuple[Any, Any, Any]]:
    """Each request with its candidates and its time, which are None where it has none."""
    if hasattr(requests, "__arrow_c_stream__"):
        try:
            requests = pa.table(requests).to_pylist()
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The table of requests cannot be read as Arrow: {error}") from None
    if not isinstance(requests, list | tuple):
        raise InputError(
            f'requests is a list of dicts, as in [{{"user_id": 7}}], or a table, not a {type(requests).__name__}'
        )
    count = len(requests)
    if candidates is None:
        candidates = [None] * count
    elif not isinstance(candidates, list | tuple) or len(candidates) != count:
        raise InputError(f"candidates is a list with an entry for each of the {count:,} requests: its own, or None.")
    return list(zip(requests, candidates, _times(at, count), strict=True))


def _times(at: Any, count: int) -> list[Any]:
    if isinstance(at, str | bytes | Mapping) or not isinstance(at, Iterable) or getattr(at, "ndim", 1) == 0:
        return [at] * count
    times = at.to_pylist() if isinstance(at, pa.Array | pa.ChunkedArray) else list(at)
    if len(times) != count:
        raise InputError(f'"at" has {len(times):,} times for {count:,} requests. Give one for all, or one for each.')
    # In a list None stands for now. In a column it is a gap in the data, and now would leak later rows into it.
    if not isinstance(at, list | tuple) and (gaps := [number for number, time in enumerate(times) if time is None]):
        raise InputError(f'requests[{gaps[0]}]: "at" is null.')
    return times


@contextmanager
def naming_request(number: int) -> Iterator[None]:
    """Has an error in the input say which request it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"requests[{number}]: {error}") from None
