"""Finding an entity in the request log, and taking it out."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.aggregates import MAX, MIN
from fulmen.operators.edges import FIRST, LAST
from fulmen.operators.frequencies import COUNTS_BY, TOP_K
from fulmen.operators.leaves import CANDIDATE, COLUMN, FIELD
from fulmen.operators.node import Node
from fulmen.operators.recency import LAST_N
from fulmen.operators.streams import LOOKUP
from fulmen.operators.windows import Aggregate
from fulmen.planner.forms import CANDIDATES_PREFIX
from fulmen.planner.program import Program
from fulmen.platform.request_log import records
from fulmen.platform.request_log.files import RequestLog

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores

#: The aggregates whose results are values of their events.
_QUOTING = (FIRST, LAST, MIN, MAX, LAST_N, TOP_K, COUNTS_BY)
#: Stands for every value but null.
_ANY = object()


def carriers_in(program: Program) -> dict[str, list[str]]:
    """For each column of a source, the log's columns that may hold its values: as a key asked for, or in an answer."""
    fields: dict[str, frozenset[str]] = {}
    quoted: dict[str, frozenset[str]] = {}
    carriers: dict[str, set[str]] = defaultdict(set)

    def union(found: dict[str, frozenset[str]], nodes: tuple[Node, ...]) -> frozenset[str]:
        return frozenset().union(*[found[node.id] for node in nodes if node.id in found])

    for node in program.nodes:
        if node.op is FIELD or node.op is CANDIDATE:
            column = (records.CANDIDATE if node.per_candidate else records.REQUEST) + node.params["name"]
            fields[node.id] = frozenset([column])
            carriers[node.params["name"]].add(column)
            quoted[node.id] = frozenset([node.params["name"]])
        elif node.op is COLUMN:
            quoted[node.id] = frozenset([node.params["name"]])
        elif node.op is LOOKUP:
            for column, part in zip(node.params["key"], node.inputs, strict=True):
                carriers[column] |= fields.get(part.id, frozenset())
        elif isinstance(node.op, Aggregate):
            if node.op in _QUOTING:
                quoted[node.id] = union(quoted, node.inputs[1:])
        elif node.type.value != "events":
            for found in (fields, quoted):
                if inherited := union(found, node.inputs):
                    found[node.id] = inherited
    for node in program.outputs:
        for column in quoted.get(node.id, ()):
            carriers[column].add(records.VALUES + (CANDIDATES_PREFIX if node.per_candidate else "") + node.type)
    return {column: sorted(names) for column, names in carriers.items() if names}


def erase(stores: "Stores", column: str, value: object, others: Mapping[str, object] | None = None) -> int:
    """Removes the requests that name this value of a column, or whose answers may quote it. Returns how many.

    `others` has the rest of the entity's name. A request that gives other values for one of those columns stays.
    """
    log, removed = RequestLog(stores.settings), 0
    concerns = partial(_concerns, column=column, value=value, others=others or {})
    # Erasures take turns at a file: two that rewrote it at once would each keep a copy of the other's entity.
    turn = partial(stores.log.manifest.transaction, write=True)
    with turn():
        log.delete_drafts()
        waiting = log.files()
    times, seen = {file.written_at for file in waiting}, set(waiting)
    while waiting:
        for file in waiting:
            if (found := log.read(file)) is None or not concerns(*found).any():
                continue
            with turn():
                if (found := log.read(file)) is None:
                    continue
                session, rows = found
                going = concerns(session, rows)
                if not going.all():
                    seen.add(log.write(session, rows.filter(~going), file.written_at))
                log.delete(file)
            removed += int(going.sum())
        # Another erasure's copy of a file has the same time, and stands beside that file if it was killed.
        with turn():
            waiting = [file for file in log.files() if file.written_at in times and file not in seen]
        seen.update(waiting)
    return removed


def _concerns(
    session: records.Session, rows: pa.Table, column: str, value: object, others: Mapping[str, object]
) -> NDArray[np.bool_]:
    found = _holding(rows, session.carriers.get(column, []), value)
    for other, other_value in others.items():
        carriers = session.carriers.get(other, [])
        # An answer does not tell whose request it is, since it may quote any of the entity's neighbours.
        fields = [name for name in carriers if not name.startswith(records.VALUES)]
        found &= _holding(rows, carriers, other_value) | ~_holding(rows, fields, _ANY)
    return found


def _holding(rows: pa.Table, columns: list[str], value: object) -> NDArray[np.bool_]:
    found = np.zeros(len(rows), np.bool_)
    for name in columns:
        found |= _holds(rows[name].combine_chunks(), value)
    return found


def _holds(values: pa.Array, wanted: Any) -> NDArray[np.bool_]:
    if pa.types.is_map(values.type):
        values = pa.ListArray.from_arrays(values.offsets, values.keys)
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_nested(values.type):
        found[pc.list_parent_indices(values).to_numpy()[_holds(values.flatten(), wanted)]] = True
        return found
    if wanted is _ANY:
        return np.asarray(values.is_valid())
    try:
        # A field may have been cast on its way to being a key.
        return np.asarray(pc.equal(values, pa.scalar(wanted).cast(values.type)).fill_null(False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return found
