"""The parts of a feature. Each prints as the Python that an author would write, and evaluates itself."""

from dataclasses import dataclass, field
from functools import cached_property

from tests.oracle.aggregates import Aggregator
from tests.oracle.operators import AND, Operator
from tests.oracle.values import FAILED, FLOAT, SECOND, TIME, as_type, to_datetime

term = dataclass(frozen=True, eq=False, repr=False)


@dataclass
class Request:
    #: Lacks the fields that were left out.
    fields: dict
    at: int
    #: Each source's rows, in the order they were ingested. A row's time is "ts", which a static table lacks.
    stored: dict
    #: The values of the terms evaluated so far.
    known: dict = field(default_factory=dict)


class Term:
    operands = ()

    @cached_property
    def reads_events(self):
        return any(operand.reads_events for operand in self.operands)

    def value(self, request, event=None):
        if self.reads_events:
            return self.compute(request, event)
        if self not in request.known:
            request.known[self] = self.compute(request, None)
        return request.known[self]

    def request_parts(self):
        """The largest parts that have one value for the request."""
        if not self.reads_events:
            return [self]
        return [part for operand in self.operands for part in operand.request_parts()]

    def conjuncts(self):
        return [self]


@term
class Constant(Term):
    type: str
    constant: object

    def compute(self, request, event):
        return self.constant

    def __repr__(self):
        if self.type == TIME:
            return f"datetime.fromisoformat('{to_datetime(self.constant)}')"
        return f"({self.constant!r})"


@term
class Field(Term):
    type: str
    name: str

    def compute(self, request, event):
        return as_type(request.fields.get(self.name, FAILED), self.type)

    def __repr__(self):
        return f"request.{self.name}"


class Now(Term):
    type = TIME

    def compute(self, request, event):
        return request.at

    def __repr__(self):
        return "fm.now()"


@term
class Column(Term):
    type: str
    source: str
    name: str
    reads_events = True

    def compute(self, request, event):
        return as_type(event[self.name], self.type)

    def __repr__(self):
        return f"{self.source}.{self.name}"


@term
class Call(Term):
    operator: Operator
    operands: tuple

    @property
    def type(self):
        return self.operator.gives

    def compute(self, request, event):
        values = [operand.value(request, event) for operand in self.operands]
        if self.operator.chooses and len(values) > (not_taken := 2 if values[0] else 1):
            values[not_taken] = None
        if FAILED in values:
            return FAILED
        if None in values and not self.operator.sees_nulls:
            return None
        if FLOAT in self.operator.takes:
            values = [as_type(value, FLOAT) if isinstance(value, int) else value for value in values]
        return as_type(self.operator.meaning(*values), self.type)

    def request_parts(self):
        if self.reads_events and self.operator.chooses:
            # A branch fails only the events that take it.
            return self.operands[0].request_parts()
        return super().request_parts()

    def conjuncts(self):
        return [part for operand in self.operands for part in operand.conjuncts()] if self.operator is AND else [self]

    def __repr__(self):
        return self.operator.spelling.format(*self.operands)


@term
class Lookup(Term):
    """Its value is the key's rows before the request's time, oldest first."""

    source: str
    key: dict

    def compute(self, request, event):
        wanted = {column: part.value(request) for column, part in self.key.items()}
        if FAILED in wanted.values():
            return FAILED
        if None in wanted.values():
            return []
        rows = [row for row in request.stored[self.source] if wanted.items() <= row.items()]
        rows = [row for row in rows if "ts" not in row or row["ts"] < request.at]
        return sorted(rows, key=lambda row: row.get("ts", 0))

    def __repr__(self):
        if not self.key:
            return f"{self.source}.all()"
        return f"{self.source}.lookup({', '.join(f'{column}={part}' for column, part in self.key.items())})"


@term
class Stream(Term):
    """Its value is the events of a lookup, or of another stream, that some conditions, windows and a cut keep.

    No condition may fail for an event. `cut` is a method's name and its argument.
    """

    inner: Term
    conditions: tuple = ()
    windows: tuple = ()
    cut: tuple | None = None

    @property
    def source(self):
        return self.inner.source

    @property
    def lookup(self):
        return self.inner.lookup if isinstance(self.inner, Stream) else self.inner

    def compute(self, request, event):
        rows = self.inner.value(request)
        read = [part for condition in self.conditions for part in condition.request_parts()]
        if rows is FAILED or any(part.value(request) is FAILED for part in [*read, *(self.cut or ())[1:]]):
            return FAILED
        rows = [
            row
            for row in rows
            if all(offset < request.at - row["ts"] <= offset + length for length, offset in self.windows)
            and all(condition.value(request, row) for condition in self.conditions)
        ]
        return kept_by(self.cut[0], self.cut[1].value(request), rows, request.at) if self.cut else rows

    def __repr__(self):
        return f"{self.inner}{spell_steps(self.conditions, self.windows)}" + (
            ".{}(fm.lit({}))" if self.cut and isinstance(self.cut[1], Constant) else ".{}({})" if self.cut else ""
        ).format(*self.cut or ())


def kept_by(method, argument, rows, at):
    """What `tail`, `session` or `since` keeps of some rows, which stand oldest first."""
    if argument is None:
        return []
    if method == "tail":
        return rows[max(0, len(rows) - argument) :] if argument > 0 else []
    if method == "since":
        return [row for row in rows if row["ts"] >= argument]
    times = [*(row["ts"] for row in rows), at]
    pauses = [place for place in range(len(rows)) if times[place + 1] - times[place] > argument * SECOND]
    return rows[pauses[-1] + 1 :] if pauses else rows


def spell_steps(conditions, windows):
    filters = [f".where({condition})" for condition in conditions]
    spans = [".within(timedelta(0, 0, {}), timedelta(0, 0, {}))".format(*window) for window in windows]
    return "".join(filters[:1] + spans + filters[1:])


@term
class Previous(Term):
    stream: Stream
    column: Column
    reads_events = True

    @property
    def type(self):
        return self.column.type

    def request_parts(self):
        return [self.stream]

    def compute(self, request, event):
        if self not in request.known:
            kept, latest, request.known[self] = set(map(id, self.stream.value(request))), None, {}
            for row in self.stream.lookup.value(request):
                request.known[self][id(row)] = latest
                latest = self.column.value(request, row) if id(row) in kept else latest
        return request.known[self][id(event)]

    def __repr__(self):
        return f"{self.stream}.previous({self.column})"


@term
class TableValue(Term):
    lookup: Lookup
    column: Column

    @property
    def type(self):
        return self.column.type

    def compute(self, request, event):
        rows = self.lookup.value(request)
        if rows is FAILED:
            return FAILED
        return self.column.value(request, rows[-1]) if rows else None

    def __repr__(self):
        return f"{self.lookup}.{self.column.name}"


@term
class Aggregate(Term):
    aggregator: Aggregator
    lookup: Lookup | Stream
    conditions: tuple
    #: Pairs of a length and an offset, in microseconds.
    windows: tuple
    #: What it takes from each event.
    values: tuple

    @property
    def type(self):
        return self.aggregator.gives

    def compute(self, request, event):
        rows = self.lookup.value(request)
        conditions = [part for condition in self.conditions for part in condition.conjuncts()]
        read = [part for whole in [*conditions, *self.values] for part in whole.request_parts()]
        if rows is FAILED or any(part.value(request) is FAILED for part in read):
            return FAILED
        values, ages = [], []
        for row in rows:
            age = request.at - row["ts"]
            if all(offset < age <= offset + length for length, offset in self.windows):
                verdicts = [condition.value(request, row) for condition in conditions]
                if False in verdicts or None in verdicts:
                    continue
                if FAILED in verdicts:
                    return FAILED
                found = tuple(value.value(request, row) for value in self.values) or (age,)
                values.append(found if len(found) > 1 else found[0])
                ages.append(age)
        meaning = self.aggregator.meaning
        return as_type(meaning(values, ages) if self.aggregator.sees_ages else meaning(values), self.type)

    def __repr__(self):
        steps = spell_steps(self.conditions, self.windows)
        values = ", ".join(map(repr, self.values))
        return f"{self.lookup}{steps}.{self.aggregator.name}({values}{self.aggregator.arguments})"
