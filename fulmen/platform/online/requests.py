"""Answers the fetches of a single request together, which costs a fraction of answering each by itself.

This covers only stores that are in their usual state. With anything to explain, such as a missing index or a damaged
record, it gives None, and the store answers fetch by fetch.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from fulmen.errors import StorageError
from fulmen.planner.layout import locate
from fulmen.planner.reader import FetchList, History, RequestFetches, RequestHistories, SourceFacts, TileCache
from fulmen.platform.online.index import ONLY_TAIL_AT, TAIL_ID, Head, choose, has_only_tail, outline, tail
from fulmen.platform.online.store import SourceState, refusal


def facts_of(listed: FetchList, states: Mapping[str, SourceState | None]) -> SourceFacts | None:
    """`states` is by source. None if some fetch has to be refused."""
    if any(refusal(states[fetch.lookup.source], fetch) for fetch in listed.fetches):
        return None
    nothing: Any = None
    by_source = {
        source: History(nothing, nothing, state.applied.last_sequence, {}, state.whole_since, *state.traits)
        for source, state in states.items()
        if state is not None
    }
    by_fetch = [by_source[fetch.lookup.source] for fetch in listed.fetches]
    return SourceFacts(by_source, by_fetch, [history.watermark for history in by_fetch])


def histories_of(
    fetches: RequestFetches,
    facts: SourceFacts,
    heads: Iterable[Head | None],
    read: Callable[[int, list[int]], list[bytes]],
    cache: TileCache,
) -> RequestHistories | None:
    """`read(number, ids)` gives stored chunks of the key of one fetch, or raises StorageError."""
    pieces, bounds, outlines = list[bytes](), [0], {}
    try:
        for head, fetch, watermark in zip(heads, fetches.listed.fetches, facts.watermarks, strict=True):
            # A tail is copied, since it is seldom aligned where it lies.
            if head is None:
                pass
            elif has_only_tail(head):
                pieces.append(bytes(head[ONLY_TAIL_AT:]))
            else:
                number = len(bounds) - 1
                ids, first = choose(head, fetch, 0, watermark, fetches.at)
                if first is not None:
                    outlines[number] = outline(head, first, watermark, partial(read, number), cache)
                if TAIL_ID in ids:
                    pieces += read(number, ids[:-1])
                    pieces.append(bytes(tail(head)))
                else:
                    pieces += read(number, ids)
            bounds.append(len(pieces))
        return RequestHistories(facts, locate(pieces), bounds, outlines)
    except StorageError:
        return None
