"""The events of one key: filtered, windowed, then aggregated."""

from datetime import timedelta
from typing import NoReturn

from fulmen.errors import DefinitionError, suggestion
from fulmen.operators import aggregates
from fulmen.operators.aggregates import COUNT, DECAYED_SUM, FIRST, LAST, LAST_N, SECONDS_SINCE_LAST
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.distinct import APPROX_N_UNIQUE, N_UNIQUE
from fulmen.operators.frequencies import COUNTS_BY, ENTROPY, MEAN_BY, SUM_BY, TOP_K
from fulmen.operators.joins import joined_in
from fulmen.operators.node import COLUMN, LITERAL, NOW, ROW_TIME, Node, in_order, make_node
from fulmen.operators.quantiles import APPROX_QUANTILE, QUANTILE
from fulmen.operators.scalar import AND
from fulmen.operators.streams import (
    AFTER,
    ALL_HISTORY,
    NOT_AHEAD,
    PREVIOUS,
    SESSION,
    SINCE,
    TAIL,
    WHERE,
    WITHIN,
    Cut,
    parts_of,
    previous_in,
    split_window,
)
from fulmen.operators.types import INT_MAX, SECOND, DType, spell_duration
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.constants import read_constant, read_count, read_duration
from fulmen.platform.authoring.diagnostics import NotAValue, UnknownNameError, card, no_such_method
from fulmen.platform.authoring.expression import Expression, Sources, as_expression, as_operand, merge_sources
from fulmen.platform.source import Source

_BOTH_WAYS = "events lie either before the request, with within(), or after it, with after(). Use one of the two"
#: In these aggregates a constant is likely meant as a number of events, so it is refused with this advice.
_INSTEAD_OF_A_CONSTANT = {
    LAST: 'For the values of the newest n events, use last_n("column", n)',
    FIRST: 'For the value of the oldest event, use first("column")',
    aggregates.MIN_BY: 'It gives the value of one event, as in min_by("item", "price")',
    aggregates.MAX_BY: 'It gives the value of one event, as in max_by("item", "price")',
}


def column_of(source: Source, name: str) -> Expression:
    if name in source.columns:
        return Expression(make_node(COLUMN, (), source.columns[name], source=source.name, name=name), (source,))
    if name == source.time and name is not None:
        return Expression(make_node(ROW_TIME, source=source.name), (source,))
    known = [*source.columns, *filter(None, [source.time])]
    raise UnknownNameError(f'{source.name} has no column "{name}".{suggestion(str(name), known)}')


def _conjuncts(condition: Node) -> list[Node]:
    return [node for node in in_order([condition], lambda node: node.op is AND) if node.op is not AND]


def _read_share(given: object) -> float:
    value = None if isinstance(given, Expression) else read_constant(given)[0]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise DefinitionError(f"a quantile is a constant from 0 to 1, such as 0.95, not {given!r}")
    return value + 0.0


class Stream(NotAValue):
    """Events before the request's time. Aggregates take `x`: a column's name, or an expression over columns."""

    __slots__ = ("_node", "_source", "_sources")
    _advice = 'Aggregate the events first, as in .count() or .last("column")'

    def __init__(self, node: Node, source: Source, sources: Sources) -> None:
        self._node, self._source, self._sources = node, source, sources

    def where(self, /, *predicates: object, **equalities: object) -> "Stream":
        """Keeps the events for which every condition is true, and so drops those for which one is null."""
        for predicate in predicates:
            if predicate is None or isinstance(predicate, bool):
                raise DefinitionError(f"this condition is always {predicate}. For `x is None`, write x.is_null()")
        conditions = [as_expression(predicate) for predicate in predicates]
        conditions += [column_of(self._source, name) == value for name, value in equalities.items()]
        if not conditions:
            return self
        filtered, newest, oldest = split_window(self._node)
        base, *earlier = filtered.inputs if filtered.op is WHERE else [filtered]
        by_id = {node.id: node for node in earlier}
        by_id.update((node.id, node) for condition in conditions for node in _conjuncts(condition._node))
        filtered = make_node(WHERE, [base, *(by_id[key] for key in sorted(by_id))])
        sources = merge_sources(self._sources, *(condition._sources for condition in conditions))
        return self._windowed(filtered, newest, oldest, sources)

    def within(self, window: str | timedelta, offset: str | timedelta | None = None) -> "Stream":
        """Keeps [t - offset - window, t - offset). Of two windows, what lies in both is kept."""
        if isinstance(window, int):
            raise DefinitionError(
                f'the window is {window}. Write a length such as "7d", or .tail(n) for the last events'
            )
        if isinstance(window, Expression) or (isinstance(window, str) and window.endswith(("mo", "q", "y"))):
            raise DefinitionError(
                f'the window is {window!r}. Write a fixed length such as "30d", or give its start, '
                'as in .since(fm.now().dt.floor("1mo"))'
            )
        newest = 0 if offset is None else read_duration(offset, "the offset", allow_zero=True)
        oldest = newest + read_duration(window, "the window")
        if self._node.op is AFTER:
            raise DefinitionError(_BOTH_WAYS)
        filtered, own_newest, own_oldest = split_window(self._node)
        newest, oldest = max(newest, own_newest), min(oldest, own_oldest)
        return self._windowed(filtered, newest, max(newest, oldest), self._sources)

    def tail(self, n: object) -> "Stream":
        """Keeps the last `n` events. Those with one time stand in the order of ingest."""
        count = n if isinstance(n, Expression) else read_count(n, "the n of tail()", INT_MAX)
        return self._cut(TAIL, as_expression(count))

    def session(self, gap: object) -> "Stream":
        """Keeps the events since the last pause longer than `gap`, which may be the pause before the request.

        `gap` is a length of time, or an expression in seconds.
        """
        seconds = gap if isinstance(gap, Expression) else as_expression(read_duration(gap, "the gap") / SECOND)
        return self._cut(SESSION, seconds.cast(float) if seconds._node.type is DType.INT else seconds)

    def since(self, x: object) -> "Stream":
        """Keeps the events at or after the datetime `x`, and none if it is null."""
        if isinstance(x, timedelta) or (isinstance(x, str) and x[:-1].isdigit() and x[-1] in "smhdw"):
            raise DefinitionError(f"since() takes a datetime. For a length of time, use .within({x!r})")
        return self._cut(SINCE, as_operand(x, DType.DATETIME))

    def _cut(self, op: Cut, argument: Expression) -> "Stream":
        node = make_node(op, [self._node, argument._node])
        return Stream(node, self._source, merge_sources(self._sources, argument._sources))

    def previous(self, x: object, *refused: NoReturn) -> Expression:
        """A row expression: `x` of the latest of these events that comes before the event at hand, or null."""
        value = self._operand(x)
        if refused or value._node.op is LITERAL:
            raise DefinitionError(
                "previous() takes a column's name or an expression over columns, and goes one event back. "
                'For two, write events.previous(events.previous("column"))'
            )
        node = make_node(PREVIOUS, [self._retained()._node, value._node])
        return Expression(node, merge_sources(self._sources, value._sources))

    def after(self, window: str | timedelta) -> "Stream":
        """For an `fm.label`: keeps [t, t + window). Its aggregates are null until the source has passed that end."""
        ahead, parts = read_duration(window, "the window"), parts_of(self._node)
        if self._node.op is WITHIN:
            raise DefinitionError(_BOTH_WAYS)
        shortest = min(ahead, -parts.newest) if self._node.op is AFTER else ahead
        return self._windowed(parts.filtered, -shortest, 0, self._sources)

    def _windowed(self, filtered: Node, newest: int, oldest: int, sources: Sources) -> "Stream":
        if (newest, oldest) == (0, ALL_HISTORY):
            return Stream(filtered, self._source, sources)
        if newest < 0:
            return Stream(make_node(AFTER, [filtered], window=-newest), self._source, sources)
        return Stream(make_node(WITHIN, [filtered], window=oldest - newest, offset=newest), self._source, sources)

    def _retained(self) -> "Stream":
        """These events, no older than their source's retention."""
        source = self._source
        if source.retention is None:
            return self
        parts = parts_of(self._node)
        if parts.oldest == ALL_HISTORY:
            kept = self._windowed(parts.filtered, 0, source.retention, self._sources)
            # Under `as_of` that window counts back from an earlier time, so it would reach purged rows.
            edge = Expression(make_node(NOW)) - timedelta(microseconds=source.retention)
            return kept.since(edge) if "as_of" in parts.lookup.params else kept
        if (span := max(parts.oldest, -parts.newest)) > source.retention:
            raise DefinitionError(
                f"this window reaches {spell_duration(span)}, and {source.name} keeps its rows for only "
                f"{spell_duration(source.retention)}. Shorten the window, or lengthen the retention"
            )
        return self

    def _visible(self) -> Node:
        """These events under their source's own rules: retained, and available in time."""
        source, stream = self._source, self._retained()
        # A label tells what happened, whenever that came to be known.
        if source.available_at is not None and self._node.op is not AFTER:
            stream = stream.where(column_of(source, source.available_at) < Expression(make_node(NOW)))
        return stream._node

    def _aggregate(self, op: Aggregate, *arguments: object, **params: object) -> Expression:
        values = [self._operand(x) for x in arguments]
        for x, value in zip(arguments, values, strict=True):
            if value._node.op is LITERAL and op in _INSTEAD_OF_A_CONSTANT:
                raise DefinitionError(
                    f"{op.name}() takes a column's name or an expression over columns, not the constant {x!r:.60}. "
                    + _INSTEAD_OF_A_CONSTANT[op]
                )
        stream, nodes = self, [*parts_of(self._node).predicates, *(value._node for value in values)]
        reads_previous = any(map(previous_in, nodes))
        if reads_previous and self._node.op is AFTER:
            raise DefinitionError(NOT_AHEAD.format(PREVIOUS.name))
        if op in (LAST, LAST_N) and (reads_previous or self._joins_without_a_tail(values[0]._node)):
            # Neither can use tiles. With a tail, only the newest events of a long history are read.
            stream = self.tail(params.get("n", 1))
        node = make_node(op, [stream._visible(), *(value._node for value in values)], **params)
        return Expression(node, merge_sources(self._sources, *(value._sources for value in values)))

    def _joins_without_a_tail(self, value: Node) -> bool:
        is_open = self._node.op is not AFTER and all(cut.op is not TAIL for cut in parts_of(self._node).cuts)
        return is_open and bool(joined_in(value))

    def count(self, *refused: NoReturn) -> Expression:
        if refused:
            raise DefinitionError(
                "count() counts events. To count some of them, write .where(condition).count(), "
                "and for the values of x, .where(~x.is_null()).count()"
            )
        return Expression(make_node(COUNT, [self._visible()]), self._sources)

    def sum(self, x: object) -> Expression:
        """0 over nothing. A sum of ints is exact, and not ready if it does not fit 64 bits."""
        return self._aggregate(aggregates.SUM, x)

    def mean(self, x: object) -> Expression:
        """Of numbers, or of vectors place by place."""
        return self._aggregate(aggregates.MEAN, x)

    def min(self, x: object) -> Expression:
        return self._aggregate(aggregates.MIN, x)

    def max(self, x: object) -> Expression:
        return self._aggregate(aggregates.MAX, x)

    def min_by(self, x: object, by: object) -> Expression:
        """`x` of the event with the least `by`, even if `x` is null. A null `by` is skipped. Of ties, the newest."""
        return self._aggregate(aggregates.MIN_BY, x, by)

    def max_by(self, x: object, by: object) -> Expression:
        """`x` of the event with the greatest `by`, even if `x` is null. A null `by` is skipped. Of ties, the newest."""
        return self._aggregate(aggregates.MAX_BY, x, by)

    def std(self, x: object) -> Expression:
        """The sample form: null for fewer than two values."""
        return self._aggregate(aggregates.STD, x)

    def var(self, x: object) -> Expression:
        """The sample form: null for fewer than two values."""
        return self._aggregate(aggregates.VAR, x)

    def skew(self, x: object) -> Expression:
        """With no correction for bias. Null unless there are two different values."""
        return self._aggregate(aggregates.SKEW, x)

    def kurtosis(self, x: object) -> Expression:
        """Fisher's form, 0 for a normal distribution, with no correction for bias. Null unless two values differ."""
        return self._aggregate(aggregates.KURTOSIS, x)

    def corr(self, x: object, y: object) -> Expression:
        """Pearson's correlation, over the events that have both values. Null unless both of them vary."""
        return self._aggregate(aggregates.CORR, x, y)

    def n_unique(self, x: object) -> Expression:
        """Exact. Null is not counted."""
        return self._aggregate(N_UNIQUE, x)

    def first(self, x: object) -> Expression:
        """The oldest event's value, even if it is null."""
        return self._aggregate(FIRST, x)

    def last(self, x: object) -> Expression:
        """The newest event's value, even if it is null. Of events with one time, the one ingested later."""
        return self._aggregate(LAST, x)

    def quantile(self, x: object, q: float) -> Expression:
        """Exact, and linear between the two nearest values. `q` is from 0 to 1. Null over nothing."""
        return self._aggregate(QUANTILE, x, q=_read_share(q))

    def approx_quantile(self, x: object, q: float) -> Expression:
        """The quantile of values that are each rounded by at most 0.8%. It stays quick on a long history."""
        return self._aggregate(APPROX_QUANTILE, x, q=_read_share(q))

    def approx_n_unique(self, x: object) -> Expression:
        """With a standard error of 1.6%. It stays quick on a long history. Null is not counted."""
        return self._aggregate(APPROX_N_UNIQUE, x)

    def decayed_sum(self, x: object, half_life: str | timedelta) -> Expression:
        """The sum of x * 0.5 ** (age / half_life), where an event's age is taken at the request's time."""
        return self._aggregate(DECAYED_SUM, x, half_life=read_duration(half_life, "the half-life"))

    def last_n(self, x: object, n: int) -> Expression:
        """A list of the newest `n` events' values, newest first, nulls included."""
        return self._aggregate(LAST_N, x, n=read_count(n, "the n of last_n()", INT_MAX))

    def top_k(self, x: object, k: int) -> Expression:
        """A list of the `k` most frequent values, most frequent first. Of equally frequent ones, the least is first."""
        return self._aggregate(TOP_K, x, k=read_count(k, "the k of top_k()", INT_MAX))

    def counts_by(self, x: object) -> Expression:
        """A map from each value to its number of events. Null is not counted."""
        return self._aggregate(COUNTS_BY, x)

    def sum_by(self, x: object, by: object) -> Expression:
        """A map from each value of `by` to the sum of `x`, in which a null counts as 0. A null `by` is skipped."""
        return self._aggregate(SUM_BY, by, self._number(x, "sum_by").fill_null(0))

    def mean_by(self, x: object, by: object) -> Expression:
        """A map from each value of `by` to the mean of `x`, over the events that have both."""
        return self._aggregate(MEAN_BY, by, self._number(x, "mean_by"))

    def entropy(self, x: object) -> Expression:
        """Of the shares that the values have among the events, in nats. Null is not counted. Null over nothing."""
        return self._aggregate(ENTROPY, x)

    def median(self, x: object) -> Expression:
        return self.quantile(x, 0.5)

    def any(self, x: object) -> Expression:
        """Whether the condition is true for some event. Nulls are skipped. False over nothing."""
        return self.sum(self._condition(x, "any")) > 0

    def all(self, x: object) -> Expression:
        """Whether the condition is false for no event. True over nothing."""
        return self.sum(~self._condition(x, "all")) == 0

    def _operand(self, x: object) -> Expression:
        return column_of(self._source, x) if isinstance(x, str) else as_expression(x)

    def _number(self, x: object, method: str) -> Expression:
        value = self._operand(x)
        if value._node.type not in (DType.BOOL, DType.INT, DType.FLOAT):
            raise DefinitionError(
                f"{method}() takes a number and then what to group it by, not {value._node.type} first"
            )
        return value

    def _condition(self, x: object, method: str) -> Expression:
        value = self._operand(x)
        if value._node.type is not DType.BOOL:
            raise DefinitionError(f"{method}() takes a condition, not {value._node.type}: compare it, as in x > 0")
        return value

    def seconds_since_last(self) -> Expression:
        """From the newest event to the request's time, as a float. Null over nothing."""
        return Expression(make_node(SECONDS_SINCE_LAST, [self._visible()]), self._sources)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._source.columns or name == self._source.time:
            raise UnknownNameError(
                f'these are many events, so "{name}" has no one value. Aggregate it, as in .last("{name}"), '
                "or take the column from the source itself to write a condition"
            )
        if name == "as_of":
            raise UnknownNameError(f"as_of() comes before the lookup, as in {self._source.name}.as_of(...).lookup(...)")
        raise no_such_method("a set of events", Stream, name)

    def __repr__(self) -> str:
        return f"<events of {spell(self._node)}>"

    def _repr_html_(self) -> str:
        columns = ", ".join(f"{name}: {dtype}" for name, dtype in self._source.input_columns.items())
        return card(self._source.name, self._node, columns)
