"""The nodes that a release leaves unused in steps that a program takes over.

Taking one aggregate out of a scan would mean building the scan anew. So unused nodes go on being computed until the
program is next laid out whole, provided that no request can tell: they must not make it fail, fetch more, or take
noticeably longer. Otherwise a rollback would not undo the harm that it was made for.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from fulmen.operators.aggregator import Aggregate
from fulmen.operators.elementwise import UDF, Elementwise
from fulmen.operators.node import LITERAL, Node
from fulmen.operators.scalar import EQUAL
from fulmen.operators.streams import WHERE, WITHIN
from fulmen.planner.cost import cost_of
from fulmen.planner.fetch import TimeRange
from fulmen.planner.scan.inputs import Inputs, RequestInputs
from fulmen.planner.scan.step import ScanStep
from fulmen.planner.steps import Step

#: What unused nodes may cost a request, in the nanoseconds of `cost_of`.
_MAX_COST = 10_000


def are_harmless(nodes: Collection[Node]) -> bool:
    """For aggregates, `shed_scans` has the last word."""
    return cost_of(nodes) <= _MAX_COST and all(map(_may_stay_unused, nodes))


def shed_scans(steps: list[tuple[Step, int]], unused: Mapping[str, Node], *, has_joins: bool) -> bool:
    """Replaces each scan that has only unused aggregates. Returns whether the other unused ones may stay."""
    aggregates = {id: node for id, node in unused.items() if isinstance(node.op, Aggregate)}
    scans = {number: step for number, (step, _) in enumerate(steps) if isinstance(step, ScanStep)}
    reading, found = RequestInputs(), set[str]()
    for number, step in scans.items():
        own = aggregates.keys() & step.movable.output_ids
        found |= own
        # A join may compute a node with the same ID as an unused one, and then reads it from this scan.
        if own and len(own) == len(step.movable.nodes) and not has_joins:
            steps[number] = step.as_nulls(), steps[number][1]
        elif not all(_stays_cheap(aggregates[id], reading) for id in own):
            return False
    # The others are columns of a table.
    if found != aggregates.keys():
        return False
    # The newest scans come first, since a changed feature is the likeliest to read as far as it did.
    by_lookup = defaultdict(list)
    for step in reversed(scans.values()):
        by_lookup[reading.of(step.movable.nodes[0]).stream.lookup.id].append(step.movable.nodes)
    for inputs in map(reading.of, aggregates.values()):
        others = (node for node in chain.from_iterable(by_lookup[inputs.stream.lookup.id]) if node.id not in unused)
        if not _reach_as_far(map(reading.of, others), inputs):
            return False
    return True


def _may_stay_unused(node: Node) -> bool:
    """A field, a lookup or a column could make a request fail, and a UDF or work on text has no bound on its cost."""
    if isinstance(node.op, Elementwise) and node.op is not UDF:
        return node.op is EQUAL or not any(part.type.is_pooled for part in (node, *node.inputs))
    return isinstance(node.op, Aggregate) or node.op in (LITERAL, WHERE, WITHIN)


def _stays_cheap(aggregate: Node, reading: RequestInputs) -> bool:
    """Whether it takes little time and memory even on a long history."""
    inputs = reading.of(aggregate)
    return inputs.merges and not (inputs.any or inputs.is_positional or aggregate.type.is_pooled)


def _reach_as_far(others: Iterable[Inputs], inputs: Inputs) -> bool:
    """Whether what is fetched for the other aggregates of a lookup covers this one."""
    without, together = TimeRange(), TimeRange()
    inputs.cover(together)
    for other in others:
        other.cover(without)
        other.cover(together)
        if without == together:
            return True
    return False
