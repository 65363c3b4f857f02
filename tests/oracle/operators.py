"""How each operator on values is written, and what it means.

Every signature listed costs a compilation, so mixed types are listed for only a few operators.
"""

import math
import operator
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import partial, reduce

from fulmen.operators.temporal import load_zone
from tests.oracle.values import (
    BOOL,
    DAY,
    FAILED,
    FLOAT,
    INT,
    INT_MAX,
    INT_MIN,
    SECOND,
    STR,
    TIME,
    TYPES,
    VECTOR,
    About,
    list_of,
    map_of,
    to_datetime,
    to_micros,
)

WORD = 2**64


@dataclass(frozen=True)
class Operator:
    #: Python source, with {0}, {1} and {2} for the operands.
    spelling: str
    takes: tuple[str, ...]
    gives: str
    #: Gets the operands, each widened to a float if any is one.
    meaning: Callable
    sees_nulls: bool = False
    #: It gives an About, so it is drawn only as a whole feature.
    is_rounded: bool = False
    #: The first operand chooses between the others, and only the chosen one can fail the result.
    chooses: bool = False


def real(function):
    """Null where Python refuses a result that is not a finite real number."""

    def guarded(*values):
        try:
            return function(*values)
        except (ZeroDivisionError, OverflowError, ValueError):
            return None

    return guarded


def floor_of_quotient(a, b):
    return math.copysign(math.floor(a / b), a / b)


def int_power(base, exponent):
    if exponent < 0 or (abs(base) > 1 and exponent > 64):
        return FAILED
    return base**exponent


def sql_and(a, b):
    return False if False in (a, b) else None if None in (a, b) else True


def sql_or(a, b):
    return True if True in (a, b) else None if None in (a, b) else False


def clip(value, low, high):
    if value is None:
        return None
    if low is not None and value < low:
        return low
    return high if high is not None and value > high else value


def parse_int(text):
    return int(text) if re.fullmatch(r"[+-]?[0-9]+", text) else FAILED


def parse_float(text):
    if not text.isascii() or "_" in text or text != text.strip():
        return FAILED
    try:
        return float(text)
    except ValueError:
        return FAILED


def spell_float(value):
    """As Polars: the shortest digits, with no exponent from 1e-5 up to 1e16."""
    text = repr(value)
    return f"{Decimal(text):f}" if text.endswith("e-05") else text.replace("e-0", "e-")


def split_mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD
    return word ^ word >> 31


def hash_of(value):
    if isinstance(value, str):
        data = value.encode()
    else:
        data = struct.pack("<d", value or 0.0) if isinstance(value, float) else struct.pack("<q", value)
    word = 0xCBF29CE484222325
    for byte in data:
        word = (word ^ byte) * 0x100000001B3 % WORD
    return split_mix(word)


def hash_bucket(value, buckets):
    return hash_of(value) % buckets


def cross(first, *others):
    word = hash_of(first)
    for value in others:
        word = split_mix((word * 0x100000001B3 + hash_of(value)) % WORD)
    return word - WORD if word > INT_MAX else word


def slice_text(text, offset, length=None):
    if text is None or offset is None:
        return None
    if length is not None and length < 0:
        return FAILED
    start = offset + len(text) if offset < 0 else offset
    return text[max(start, 0) : None if length is None else max(start + length, 0)]


def item_at(items, index):
    return items[index] if -len(items) <= index < len(items) else None


def dot(left, right):
    total = 0.0
    for a, b in zip(left, right, strict=True):
        total += a * b
    return total


def cosine(left, right):
    def exact_dot(these, those):
        return sum(Decimal(a) * Decimal(b) for a, b in zip(these, those, strict=True))

    lengths = (exact_dot(left, left) * exact_dot(right, right)).sqrt()
    return About(float(exact_dot(left, right) / lengths), 1e-12) if lengths else None


def clock(micros, zone):
    """Python holds no local time outside the years 1 to 9999, but the calendar repeats every 400 years."""
    time = to_datetime(micros)
    cycles = (time.year == 1) - (time.year == 9999)
    return (time + cycles * timedelta(days=146_097)).astimezone(load_zone(zone))


def floor_time(every, origin=0):
    return lambda time: (time - origin) // every * every + origin


def floor_month(micros):
    return to_micros(to_datetime(micros).replace(day=1, hour=0, minute=0, second=0, microsecond=0))


def when(takes, gives):
    spelling = "fm.when({0}).then({1})" + (".otherwise({2})" if len(takes) > 1 else "")
    return Operator(spelling, (BOOL, *takes), gives, lambda p, a, b=None: a if p else b, sees_nulls=True, chooses=True)


def braced(mapping):
    return f"{{{mapping}}}"


def over_values(pick):
    return lambda *values: pick((value for value in values if value is not None), default=None)


def add_up(items):
    return reduce(operator.add, (item for item in items if item is not None), 0)


def mean_of(items):
    count = sum(item is not None for item in items)
    return float(add_up(items)) / count if count else None


def third_of_padded(items, fill):
    return fill if len(items or ()) < 3 or items[2] is None else items[2]


def round_to_tenths(value):
    return math.copysign(round(value * 10) / 10, value) if abs(value * 10) < math.inf else value


def haversine(lat1, lon1, lat2, lon2):
    """By the angle between the places' unit vectors. Far outside the globe's degrees, rounding decides the answer."""
    if not math.isfinite(lon2 - lon1):
        return None
    if max(abs(lat1), abs(lat2), abs(lon2 - lon1)) > 1e4:
        return About(0.0, 1e5)
    a, b = (
        (math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat))
        for lat, lon in (map(math.radians, place) for place in ((lat1, 0.0), (lat2, lon2 - lon1)))
    )
    return About(2 * 6371.0088 * math.asin(min(1.0, math.dist(a, b) / 2)), 1e-3)


def _arithmetic():
    for symbol, function in {"+": operator.add, "-": operator.sub, "*": operator.mul}.items():
        yield from (Operator(f"({{0}} {symbol} {{1}})", (dtype, dtype), dtype, function) for dtype in (INT, FLOAT))
    yield Operator("({0} - {1})", (INT, FLOAT), FLOAT, operator.sub)
    yield Operator("({0} - {1})", (BOOL, INT), INT, operator.sub)
    for takes in ((INT, INT), (INT, FLOAT), (FLOAT, FLOAT)):
        yield Operator("({0} / {1})", takes, FLOAT, real(lambda a, b: float(a) / float(b)))
    yield Operator("({0} // {1})", (INT, INT), INT, real(operator.floordiv))
    yield Operator("({0} % {1})", (INT, INT), INT, real(operator.mod))
    yield Operator("({0} // {1})", (FLOAT, FLOAT), FLOAT, real(floor_of_quotient))
    yield Operator("({0} % {1})", (FLOAT, FLOAT), FLOAT, real(lambda a, b: a - b * floor_of_quotient(a, b)))
    yield Operator("({0} ** {1})", (INT, INT), INT, int_power)
    yield Operator("({0} ** {1})", (FLOAT, FLOAT), FLOAT, real(math.pow))
    for dtype in (INT, FLOAT):
        yield Operator("(-{0})", (dtype,), dtype, operator.neg)
        yield Operator("{0}.abs()", (dtype,), dtype, abs)
        yield Operator("{0}.normalize(2, 4)", (dtype,), FLOAT, lambda value: (float(value) - 2) / 4)
    for name in ("log", "log1p", "sqrt", "exp", "sin", "cos"):
        yield Operator(f"{{0}}.{name}()", (FLOAT,), FLOAT, real(getattr(math, name)))
    yield Operator("{0}.log1p()", (INT,), FLOAT, real(lambda value: math.log1p(float(value))))
    yield Operator("fm.atan2({0}, {1})", (FLOAT, FLOAT), FLOAT, math.atan2)
    for name, to_whole in (("floor", math.floor), ("ceil", math.ceil)):
        yield Operator(f"{{0}}.{name}()", (FLOAT,), FLOAT, lambda x, to_whole=to_whole: math.copysign(to_whole(x), x))
    yield Operator("{0}.round(1)", (FLOAT,), FLOAT, round_to_tenths)
    spelling = "fm.haversine({0}, {1}, {2}, 10)"
    yield Operator(spelling, (FLOAT,) * 3, FLOAT, lambda *degrees: haversine(*degrees, 10), is_rounded=True)


def _conditions():
    equalities = {"==": operator.eq, "!=": operator.ne}
    orders = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
    for symbol, function in (equalities | orders).items():
        for dtype in {"==": TYPES, "<": (INT, FLOAT, STR, TIME)}.get(symbol, (INT, FLOAT, STR)):
            yield Operator(f"({{0}} {symbol} {{1}})", (dtype, dtype), BOOL, function)
    yield Operator("({0} < {1})", (INT, FLOAT), BOOL, operator.lt)
    yield Operator("(~{0})", (BOOL,), BOOL, operator.not_)
    members = {INT: [-1, 0, 2, INT_MAX, INT_MIN, None], FLOAT: [-2.5, -0.0, 1, 0.5], STR: ["é", "", "a", "zz"]}
    for dtype, values in members.items():
        yield Operator(f"{{0}}.is_in({values})", (dtype,), BOOL, values.__contains__)


def _null_handling():
    yield AND
    yield Operator("({0} | {1})", (BOOL, BOOL), BOOL, sql_or, sees_nulls=True)
    for dtype in (INT, FLOAT, STR):
        yield Operator("{0}.is_null()", (dtype,), BOOL, lambda value: value is None, sees_nulls=True)
        yield when((dtype,), dtype)
        for name, pick in (("least", min), ("greatest", max)):
            yield Operator(f"fm.{name}({{0}}, {{1}})", (dtype, dtype), dtype, over_values(pick), sees_nulls=True)
    letters, numbers = {"a": 1, "": None, "é": 3}, {0.0: "zero", -2.5: "a", None: "none"}
    yield Operator(f"{{0}}.replace({braced(letters)}, {{1}})", (STR, INT), INT, letters.get, sees_nulls=True)
    yield Operator(f"{{0}}.replace({braced(numbers)})", (FLOAT,), STR, numbers.get, sees_nulls=True)
    for *takes, gives in (*[(dtype,) * 3 for dtype in (BOOL, INT, FLOAT, STR)], (INT, FLOAT, FLOAT)):
        yield Operator("{0}.fill_null({1})", (*takes,), gives, lambda a, b: b if a is None else a, sees_nulls=True)
        yield when(takes, gives)
    for dtype in (INT, FLOAT):
        yield Operator("{0}.clip({1}, {2})", (dtype,) * 3, dtype, clip, sees_nulls=True)


def _conversions():
    numeric = [(BOOL, INT), (FLOAT, INT), (TIME, INT), (INT, FLOAT), (INT, BOOL), (FLOAT, BOOL), (INT, TIME)]
    for given, wanted in numeric:
        yield Operator(f"{{0}}.cast({wanted})", (given,), wanted, lambda value: value)
    yield Operator("{0}.cast(int)", (STR,), INT, parse_int)
    yield Operator("{0}.cast(float)", (STR,), FLOAT, parse_float)
    yield Operator("{0}.cast(str)", (BOOL,), STR, lambda value: str(value).lower())
    yield Operator("{0}.cast(str)", (INT,), STR, str)
    yield Operator("{0}.cast(str)", (FLOAT,), STR, spell_float)
    yield Operator("{0}.cast(str)", (TIME,), STR, lambda time: to_datetime(time).isoformat(" ", "microseconds"))
    for dtype, edges in ((INT, [-1, 1, 2, INT_MAX]), (INT, [0.5, 2.0]), (FLOAT, [-2.5, 0.0, 1.0])):
        yield Operator(f"{{0}}.bucketize({edges})", (dtype,), INT, lambda x, edges=edges: sum(e <= x for e in edges))
    for dtype, count in ((INT, 3), (FLOAT, 1000), (STR, 3), (STR, INT_MAX), (TIME, 7)):
        yield Operator(f"{{0}}.hash_bucket({count})", (dtype,), INT, lambda x, count=count: hash_bucket(x, count))


def _times():
    yield Operator("({0} - {1})", (TIME, TIME), FLOAT, lambda a, b: float(a - b) / SECOND)
    yield Operator("({0} + timedelta(seconds=5))", (TIME,), TIME, lambda time: time + 5 * SECOND)
    yield Operator("({0} - timedelta(days=1))", (TIME,), TIME, lambda time: time - DAY)
    for zone in ("UTC", "America/New_York"):
        yield Operator(f"{{0}}.dt.hour({zone!r})", (TIME,), INT, lambda t, zone=zone: clock(t, zone).hour)
        yield Operator(f"{{0}}.dt.weekday({zone!r})", (TIME,), INT, lambda t, zone=zone: clock(t, zone).isoweekday())
    for part in ("minute", "day", "month"):
        meaning = operator.attrgetter(part)
        yield Operator(
            f"{{0}}.dt.{part}('Asia/Kolkata')", (TIME,), INT, lambda t, f=meaning: f(clock(t, "Asia/Kolkata"))
        )
    yield Operator("{0}.dt.year()", (TIME,), INT, lambda time: to_datetime(time).year)
    yield Operator("{0}.dt.floor('1mo')", (TIME,), TIME, floor_month)
    yield Operator("{0}.dt.floor('7s')", (TIME,), TIME, floor_time(7 * SECOND))
    yield Operator("{0}.dt.floor('1w')", (TIME,), TIME, floor_time(7 * DAY, origin=4 * DAY))
    yield Operator("{0}.dt.floor('1d', tz='Etc/GMT+6')", (TIME,), TIME, floor_time(DAY, origin=DAY // 4))


def _text():
    yield Operator("({0} + {1})", (STR, STR), STR, operator.add)
    yield Operator("{0}.str.len()", (STR,), INT, len)
    yield Operator("{0}.str.starts_with({1})", (STR, STR), BOOL, str.startswith)
    yield Operator("{0}.str.ends_with({1})", (STR, STR), BOOL, str.endswith)
    yield Operator("{0}.str.lower()", (STR,), STR, str.lower)
    yield Operator("{0}.str.slice({1}, {2})", (STR, INT, INT), STR, slice_text, sees_nulls=True)
    yield Operator("{0}.str.slice(-2)", (STR,), STR, lambda text: text[-2:])
    yield Operator("{0}.str.split({1})", (STR, STR), list_of(STR), lambda text, by: text.split(by) if by else [*text])
    yield Operator("{0}.str.split()", (STR,), list_of(STR), lambda text: text.split(" "))
    yield Operator("{0}.str.contains({1})", (STR, STR), BOOL, operator.contains)
    for pattern in ("^-?[0-9]", "a|e."):
        found = re.compile(pattern).search
        spelling = f"{{0}}.str.contains('{pattern}', literal=False)"
        yield Operator(spelling, (STR,), BOOL, lambda text, found=found: bool(found(text)))
    yield Operator("fm.hash({0})", (STR,), INT, cross)
    yield Operator("fm.hash({0}, {1}, {2})", (BOOL, STR, TIME), INT, cross)
    yield Operator("fm.hash({0}, 'a', {1}, 7)", (FLOAT, FLOAT), INT, lambda a, b: cross(a, "a", b, 7))


def _lists_maps_and_vectors():
    for dtype in TYPES:
        items, counts = list_of(dtype), map_of(dtype)
        yield from (Operator("{0}.len()", (whole,), INT, len) for whole in (items, counts))
        yield Operator("{0}.contains({1})", (items, dtype), BOOL, operator.contains)
        yield Operator("{0}.contains({1})", (counts, dtype), BOOL, lambda pairs, key: key in dict(pairs))
        yield Operator("{0}.get({1})", (items, INT), dtype, item_at)
        yield Operator("{0}.get({1})", (counts, dtype), INT, lambda pairs, key: dict(pairs).get(key))
    yield Operator("{0}.get(1)", (map_of(FLOAT),), INT, lambda pairs: dict(pairs).get(1.0))
    yield Operator("{0}.get({1})", (list_of(VECTOR), INT), VECTOR, item_at)
    yield Operator("{0}.get({1})", (VECTOR, INT), FLOAT, item_at)
    for dtype in (INT, FLOAT):
        yield Operator("{0}.sum()", (list_of(dtype),), dtype, add_up)
    for dtype, fill in ((INT, -1), (STR, "pad")):
        meaning = partial(third_of_padded, fill=fill)
        yield Operator(f"{{0}}.pad(3, {fill!r}).get(-1)", (list_of(dtype),), dtype, meaning, sees_nulls=True)
    yield Operator("{0}.mean()", (list_of(FLOAT),), FLOAT, mean_of)
    yield Operator("{0}.min()", (list_of(FLOAT),), FLOAT, lambda items: over_values(min)(*items))
    yield Operator("{0}.max()", (list_of(STR),), STR, lambda items: over_values(max)(*items))
    yield Operator("({0} - {1})", (VECTOR, VECTOR), VECTOR, lambda a, b: list(map(operator.sub, a, b)))
    yield Operator("({0} / {1})", (VECTOR, FLOAT), VECTOR, real(lambda vector, by: [number / by for number in vector]))
    yield Operator("{0}.dot({1})", (VECTOR, VECTOR), FLOAT, dot)
    yield Operator("{0}.cosine({1})", (VECTOR, VECTOR), FLOAT, cosine, is_rounded=True)
    for dtype in (VECTOR, list_of(STR)):
        yield Operator("{0}.is_null()", (dtype,), BOOL, lambda value: value is None, sees_nulls=True)
        yield when((dtype,), dtype)
        yield Operator("{0}.fill_null({1})", (dtype, dtype), dtype, lambda a, b: b if a is None else a, sees_nulls=True)


AND = Operator("({0} & {1})", (BOOL, BOOL), BOOL, sql_and, sees_nulls=True)
OPERATORS = [
    *_arithmetic(),
    *_conditions(),
    *_null_handling(),
    *_conversions(),
    *_times(),
    *_text(),
    *_lists_maps_and_vectors(),
]

#: What the UDFs of test_oracle.py mean. They need worker processes, so only some cases draw them.
UDFS = [
    Operator("halved({0})", (FLOAT,), FLOAT, lambda value: value / 2),
    Operator("reversed_or({0}, {1})", (STR, STR), STR, lambda a, b: b if a is None else a[::-1], sees_nulls=True),
    Operator("first_two({0})", (list_of(STR),), list_of(STR), lambda items: items[:2]),
    Operator("unchanged({0})", (VECTOR,), VECTOR, lambda vector: vector),
]
