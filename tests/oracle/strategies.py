"""Random features, rows and requests. Few distinct values and times, so that keys, ties and window edges meet."""

import math
import random
from dataclasses import dataclass

from hypothesis import strategies as st

from tests.oracle.aggregates import AGGREGATORS
from tests.oracle.operators import OPERATORS, UDFS
from tests.oracle.terms import Aggregate, Call, Column, Constant, Field, Lookup, Now, Previous, Stream, TableValue
from tests.oracle.values import (
    BOOL,
    DAY,
    FLOAT,
    INT,
    INT_MAX,
    INT_MIN,
    SECOND,
    STR,
    TIME,
    TIME_MAX,
    TIME_MIN,
    TYPES,
    VECTOR,
    list_of,
)

COLUMNS = {"user": INT, "tag": STR, "n": INT, "x": FLOAT, "word": STR, "flag": BOOL, "due": TIME, "taste": VECTOR}
COLUMNS |= {"ids": list_of(INT), "scores": list_of(FLOAT), "words": list_of(STR)}
#: The empty key is `all()`.
EVENT_KEYS = {"clicks": [("user",), ("tag",), ("user", "tag"), ("x", "flag")], "sales": [("user",), ("due",), ()]}
TABLE_KEYS = {"profiles": [("user",)], "labels": [("tag", "flag")]}
STATIC = "labels"

_COMMON = {
    BOOL: [True, False],
    INT: [1, 2, 0, -1, 3],
    FLOAT: [1.0, 0.5, 0.0, -2.5, 0.1],
    STR: ["a", "", "1", "-2"],
    TIME: [0, 5 * SECOND, -1],
    VECTOR: [[1.0, 0.0, 0.5], [0.1, -2.5, 3.0], [0.0, 0.0, 0.0], [-1.0, 1.0, 1.0]],
    list_of(INT): [[1, 2, 1], [], [None, 0, -1], [3]],
    list_of(FLOAT): [[0.5, 1.0], [], [None, -2.5]],
    list_of(STR): [[], ["a", None, ""], ["1"]],
}
_RARE = {
    BOOL: [False],
    INT: [INT_MAX, INT_MIN, INT_MAX - 1, -INT_MAX, 2**53 + 1, 2**62, 2**32, 3_037_000_500, 63, 255, 256, -65_536],
    FLOAT: [-0.0, 1e308, -1e308, 5e-324, 2.0**63, -(2.0**63), 1e9 + 0.25, 1e16, 1.5e-5, 1e-7, -1.0, 710.0],
    STR: [
        "é",
        "ab",
        "a\0",
        "\U0001f600",
        "\uffff",
        "1.5",
        "1e3",
        "+7",
        " 1",
        "nan",
        str(INT_MAX + 1),
        "z" * 300,
        "A b  É",
        "ΟΔΟΣ İ",
    ],
    TIME: [TIME_MIN, TIME_MAX, 1_615_705_200 * SECOND, 1_636_264_800 * SECOND - 1],
    VECTOR: [[1e308, -1e308, 1.0], [5e-324, -0.0, 1e-200], [1e160, 1e160, 1e9 + 0.25]],
    list_of(INT): [[None], [INT_MAX, INT_MAX, INT_MIN], list(range(300))],
    list_of(FLOAT): [[None], [-0.0, 5e-324], [1e308, 1e308]],
    list_of(STR): [["é"], [None], ["z" * 300, "a\0"]],
}
#: Rows and requests fall within SPAN of one of these. The second is just before New York's clocks went back.
_EPOCHS = [-10 * SECOND, 1_636_264_790 * SECOND, TIME_MIN, TIME_MAX - 21 * SECOND]
_SPAN = 20
_BUSY = {"user": 0.7, "tag": 0.7, "x": 0.3, "due": 0.4}
_LENGTHS = [length * SECOND for length in (1, 2, 5, 5, 10, 10, 15, 15)] + [1, 5 * SECOND + 1, 3_000_000 * DAY]
_OFFSETS = [0, 0, 0, 0, SECOND, 5 * SECOND, 1]
_CUTS = {"tail": INT, "session": FLOAT, "since": TIME}
_SPLIT = next(each for each in OPERATORS if each.spelling == "{0}.str.split()")


@dataclass(repr=False)
class Case:
    #: Each comes after the aggregates that it reads.
    features: list
    #: Pairs of a source and its rows, in the order to ingest them.
    batches: list
    #: Pairs of fields and a time.
    requests: list

    def __repr__(self):
        return f"<{len(self.features)} features, batches {[(source, len(rows)) for source, rows in self.batches]}>"


def columns_of(source):
    types = COLUMNS if source == STATIC else COLUMNS | {"ts": TIME}
    return [Column(dtype, source, name) for name, dtype in types.items()]


def every_signature():
    """A feature for each operator and aggregate."""
    fields = {dtype: Field(dtype, name) for name, dtype in COLUMNS.items()} | {TIME: Now()}
    columns = {column.type: column for column in columns_of("clicks")}
    history = Lookup("clicks", {"user": fields[INT]})
    aggregates = [
        Aggregate(aggregator, history, (fields[BOOL],), (), tuple(map(columns.get, aggregator.value_types)))
        for aggregator in AGGREGATORS
    ]
    values = {aggregate.type: aggregate for aggregate in aggregates} | fields
    cut = history
    for method, dtype in _CUTS.items():
        cut = Stream(cut, cut=(method, fields[dtype]))
    aggregates.append(Aggregate(AGGREGATORS[0], cut, (Previous(Stream(history), columns[BOOL]),), (), ()))
    return aggregates + [
        Call(operator, tuple(values[dtype] for dtype in operator.takes)) for operator in OPERATORS + UDFS
    ]


class _Author:
    """Writes features that share lookups, conditions and windows, as those of a real project do."""

    def __init__(self, chance, operators):
        self.chance, self.all_operators = chance, operators
        self.features = []
        self.fields = [Now(), *(Field(dtype, name) for name, dtype in COLUMNS.items())]
        self.values = [*self.fields]
        self.lookups = []
        self.conditions = {source: [] for source in EVENT_KEYS}

    def often(self, probability):
        return self.chance.random() < probability

    def pick(self, terms, dtype):
        return self.chance.choice([each for each in terms if each.type == dtype])

    def request_value(self, dtype):
        return self.pick(self.fields if self.often(0.5) and dtype in COLUMNS.values() else self.values, dtype)

    def operators(self):
        """Those for which there are operands: a map, and some lists, have to come from an earlier feature."""
        known = {value.type for value in self.values}
        return [each for each in self.all_operators if known.issuperset(each.takes)]

    def constant(self, dtype):
        return Constant(dtype, self.chance.choice((_RARE if self.often(0.15) else _COMMON)[dtype]))

    def expression(self, dtype, depth, source=None):
        giving = [each for each in self.operators() if each.gives == dtype and not each.is_rounded] if depth else []
        if giving:
            return self.call(self.chance.choice(giving), depth, source)
        if dtype == list_of(STR) and self.often(0.3):
            return self.call(_SPLIT, 1, source)
        if source and self.often(0.8) and dtype in COLUMNS.values():
            return self.pick(columns_of(source), dtype)
        return self.request_value(dtype)

    def call(self, operator, depth, source=None):
        operands = [self.expression(taken, self.chance.randrange(depth), source) for taken in operator.takes]
        # One constant at most, and never where Python would need a method of it.
        place = self.chance.randrange(not operator.spelling.startswith("("), len(operands) + 1)
        if len(operands) > 1 and place < len(operands) and len(set(operator.takes[-2:])) == 1:
            constant = self.constant(operator.takes[place])
            refuses_negative = "**" in operator.spelling or ("slice" in operator.spelling and place == 2)
            if not (refuses_negative and constant.type == INT and constant.constant < 0):
                operands[place] = constant
        return Call(operator, tuple(operands))

    def key_part(self, column):
        if self.often(0.7):
            return Field(COLUMNS[column], column)
        if self.often(0.3):
            return self.constant(COLUMNS[column])
        return self.expression(COLUMNS[column], int(self.often(0.2)))

    def lookup(self, keys):
        earlier = [lookup for lookup in self.lookups if lookup.source in keys]
        if earlier and self.often(0.8):
            return self.chance.choice(earlier)
        source = self.chance.choice(list(keys))
        self.lookups.append(Lookup(source, {name: self.key_part(name) for name in self.chance.choice(keys[source])}))
        return self.lookups[-1]

    def condition(self, source):
        earlier = self.conditions[source]
        if earlier and self.often(0.4):
            return self.chance.choice(earlier)
        if self.often(0.4):
            column = self.pick(columns_of(source), self.chance.choice([INT, STR, *TYPES]))
            equal = next(each for each in OPERATORS if "==" in each.spelling and each.takes[0] == column.type)
            earlier.append(Call(equal, (column, self.constant(column.type))))
        else:
            earlier.append(self.expression(BOOL, self.chance.choice([1, 1, 2, 3, 0]), source))
        return earlier[-1]

    def windows(self):
        count = self.chance.choice([1, 1, 1, 0, 0, 2])
        return tuple((self.chance.choice(_LENGTHS), self.chance.choice(_OFFSETS)) for _ in range(count))

    def aggregates(self):
        """One aggregate over a few windows, which are then computed in one walk."""
        aggregator, lookup = self.chance.choice(AGGREGATORS), self.lookup(EVENT_KEYS)
        conditions = tuple(self.condition(lookup.source) for _ in range(self.chance.choice([0, 0, 0, 1, 1, 1, 1, 2])))
        depth = self.chance.choice([0, 0, 1, 2])
        values = tuple(self.expression(dtype, depth, lookup.source) for dtype in aggregator.value_types)
        count = self.chance.randint(1, 3)
        return [Aggregate(aggregator, lookup, conditions, self.windows(), values) for _ in range(count)]

    def comparison(self, lookup, depth):
        """A condition that fails for no event."""
        column = self.pick(columns_of(lookup.source), self.chance.choice([INT, STR, BOOL]))
        fitting = [each for each in OPERATORS if each.takes == (column.type,) * 2]
        sign = self.chance.choice(["==", "==", "!=", "<="] if column.type != BOOL else ["=="])
        operator = next(each for each in fitting if sign in each.spelling)
        if depth and self.often(0.3):
            column = Previous(self.stream(lookup, depth - 1), column)
        other = self.request_value(column.type) if self.often(0.5) else self.constant(column.type)
        return Call(operator, (column, other))

    def cut_argument(self, dtype):
        if dtype == TIME and self.often(0.7):
            return self.pick([value for value in self.values if value.type == TIME], TIME)
        if self.often(0.3):
            return self.request_value(dtype)
        usual = {INT: [1, 2, 5, 40], FLOAT: [0.5, 1.0, 2.0, 5.0]}.get(dtype)
        return Constant(dtype, self.chance.choice(usual)) if usual else self.constant(dtype)

    def stream(self, lookup, depth, cuts=None):
        """Conditions, windows and cuts in any order. `depth` is how deep `previous` may be nested in its conditions."""
        stream, cuts = lookup, self.chance.choice([0, 0, 0, 1]) if cuts is None else cuts
        for method in [*self.chance.choices(list(_CUTS), [3, 2, 1], k=cuts), None]:
            conditions = tuple(self.comparison(lookup, depth) for _ in range(self.chance.choice([0, 0, 1, 1, 2])))
            cut = method and (method, self.cut_argument(_CUTS[method]))
            stream = Stream(stream, conditions, self.windows() if self.often(0.4) else (), cut)
        return stream

    def by_position(self):
        aggregator, lookup = self.chance.choice(AGGREGATORS), self.lookup(EVENT_KEYS)
        stream = self.stream(lookup, 2, self.chance.choice([0, 1, 1, 1, 2, 3]))
        values = [
            self.expression(dtype, self.chance.choice([0, 0, 1]), lookup.source) for dtype in aggregator.value_types
        ]
        if values and isinstance(values[0], Column) and self.often(0.4):
            values[0] = Previous(self.stream(lookup, 1), values[0])
        return [
            Aggregate(aggregator, stream, (), self.windows(), tuple(values)) for _ in range(self.chance.randint(1, 2))
        ]

    def add(self):
        if self.often(0.12):
            new = self.by_position()
        elif self.often(0.55):
            new = self.aggregates()
        elif self.often(0.3):
            lookup = self.lookup(TABLE_KEYS)
            new = [TableValue(lookup, self.chance.choice(columns_of(lookup.source)))]
        elif self.often(0.5):
            new = [self.call(self.chance.choice(self.operators()), 1)]
        else:
            new = [self.expression(self.chance.choice([INT, FLOAT, *TYPES]), self.chance.randint(1, 2))]
        self.features += new
        # A term is spelled out in full wherever it is used, so long ones are not built on.
        if len(repr(new[0])) < 1000:
            self.values.append(new[0])


def _row(chance, rare):
    def value(dtype):
        if dtype == VECTOR and chance.random() < 0.05:
            return [1.0, chance.choice([None, math.nan, math.inf]), 2.0]
        if chance.random() < 0.08:
            return chance.choice([None, math.nan, -math.inf]) if dtype == FLOAT else None
        return chance.choice((_RARE if chance.random() < rare else _COMMON)[dtype])

    row = {name: value(dtype) for name, dtype in COLUMNS.items()}
    # Most rows have one of the busy keys, or else most lookups would find nothing.
    return row | {name: _COMMON[dtype][0] for name, dtype in COLUMNS.items() if chance.random() < _BUSY.get(name, 0)}


def _time(chance, epoch, earliest=0):
    return max(TIME_MIN, epoch + chance.randint(earliest, _SPAN) * SECOND + chance.choice([0, 0, 0, 0, 1, -1]))


@st.composite
def cases(draw, batch_sizes, feature_count, most_requests, with_udfs=False):
    """Hypothesis draws a case's shape, and a seed for its details: they are far more draws than it allows."""
    epoch, rare = draw(st.sampled_from(_EPOCHS)), draw(st.sampled_from([0.1, 0.01, 0.5]))
    batch_lists = st.lists(st.sampled_from(batch_sizes), max_size=2)
    sizes = {source: draw(batch_lists) for source in (*EVENT_KEYS, *TABLE_KEYS)}
    # Hypothesis often repeats a seed under another shape, which would repeat the features.
    chance = random.Random(f"{draw(st.integers())} {epoch} {rare} {sizes}")

    author = _Author(chance, OPERATORS + UDFS * 10 if with_udfs else OPERATORS)
    while len(author.features) < feature_count:
        author.add()

    batches = []
    for source in sizes:
        # Late rows and ties between batches need a batch before them.
        for size in [batch_sizes[0], *sizes[source]]:
            times = [{} if source == STATIC else {"ts": _time(chance, epoch)} for _ in range(size)]
            batches.append((source, [_row(chance, rare) | time for time in times]))
    chance.shuffle(batches)

    left_out = chance.sample(list(COLUMNS), chance.choice([0, 0, 0, 1]))
    rows = [_row(chance, rare) for _ in range(chance.randint(most_requests // 2, most_requests))]
    fields = [{name: value for name, value in row.items() if name not in left_out} for row in rows]
    return Case(author.features, batches, [(own, _time(chance, epoch, chance.choice([0, 10]))) for own in fields])
