"""Joins by brute force. These classes take the calls that authoring takes, and evaluate them over lists of dicts.

An expression is a function of a scope: the request's fields, its time as "now", and the row at hand of each source.
"""

import operator
from datetime import timedelta


def evaluate(given, scope):
    return given.function(scope) if isinstance(given, Value) else given


def _binary(function):
    def method(self, other):
        def apply(scope):
            left, right = evaluate(self, scope), evaluate(other, scope)
            return None if left is None or right is None else function(left, right)

        return Value(apply)

    return method


class Value:
    def __init__(self, function):
        self.function = function

    __eq__, __gt__, __lt__ = _binary(operator.eq), _binary(operator.gt), _binary(operator.lt)
    __add__, __sub__, __mul__ = _binary(operator.add), _binary(operator.sub), _binary(operator.mul)
    __hash__ = None

    def is_null(self):
        return Value(lambda scope: evaluate(self, scope) is None)


class Fields:
    def __getattr__(self, name):
        return Value(lambda scope: scope[name])


def _length(text):
    return timedelta(seconds=int(text.removesuffix("s")))


class Source:
    """Rows are in the order of ingest, and their time is "ts". A table's row with "gone" is a delete."""

    def __init__(self, name, rows, *, is_table=False, time=None):
        self._name, self._rows, self._is_table, self._time = name, rows, is_table, time

    def __getattr__(self, column):
        return Value(lambda scope: scope[self._name][column])

    def as_of(self, time):
        return Source(self._name, self._rows, is_table=self._is_table, time=time)

    def all(self):
        return self.lookup()

    def lookup(self, **key):
        def start(scope, looks_ahead):
            time = scope["now"] if self._time is None else evaluate(self._time, scope)
            wanted = {column: evaluate(value, scope) for column, value in key.items()}
            if time is None or None in wanted.values():
                return scope["now"], []
            time = min(time, scope["now"])
            rows = self._rows if looks_ahead else self._seen_at(time)
            own = [row for row in rows if all(row[column] == value for column, value in wanted.items())]
            return time, sorted(own, key=lambda row: row["ts"])

        stream = Stream(self._name, start)
        return TableRow(stream) if self._is_table else stream

    def _seen_at(self, time):
        rows = self._rows
        if rows and "updated" in rows[0]:
            versions = sorted((row for row in rows if row["updated"] < time), key=lambda row: row["updated"])
            latest = {row["id"]: row for row in versions}
            rows = [row for row in rows if latest.get(row["id"]) is row and not row["gone"]]
        return [row for row in rows if row["ts"] < time and row.get("known", row["ts"]) < time]


class TableRow:
    def __init__(self, stream):
        self._stream = stream

    def __getattr__(self, column):
        def value(scope):
            rows = self._stream.rows(scope)
            return rows[-1][column] if rows and not rows[-1].get("gone") else None

        return Value(value)


class Stream:
    def __init__(self, name, start, steps=(), looks_ahead=False):
        self._name, self._start, self._steps, self._looks_ahead = name, start, steps, looks_ahead

    def rows(self, scope):
        time, rows = self._start(scope, self._looks_ahead)
        for step in self._steps:
            rows = step(rows, time, scope)
        return rows

    def _then(self, step):
        return Stream(self._name, self._start, (*self._steps, step), self._looks_ahead)

    def _of_row(self, x, row, scope):
        return row[x] if isinstance(x, str) else evaluate(x, scope | {self._name: row})

    def where(self, condition):
        return self._then(lambda rows, _, scope: [row for row in rows if self._of_row(condition, row, scope)])

    def within(self, window, offset="0s"):
        def step(rows, time, _):
            end = time - _length(offset)
            return [row for row in rows if end - _length(window) <= row["ts"] < end]

        return self._then(step)

    def after(self, window):
        ahead = Stream(self._name, self._start, self._steps, looks_ahead=True)
        return ahead._then(lambda rows, time, _: [row for row in rows if time <= row["ts"] < time + _length(window)])

    def tail(self, n):
        return self._then(lambda rows, *_: rows[-n:])

    def since(self, x):
        def step(rows, _, scope):
            start = evaluate(x, scope)
            return [row for row in rows if start is not None and row["ts"] >= start]

        return self._then(step)

    def session(self, gap):
        def step(rows, time, _):
            first = len(rows)
            while first and time - rows[first - 1]["ts"] <= _length(gap):
                first, time = first - 1, rows[first - 1]["ts"]
            return rows[first:]

        return self._then(step)

    def previous(self, x):
        def value(scope):
            own = scope[self._name]
            earlier = [row for row in self.rows(scope) if (row["ts"], row["order"]) < (own["ts"], own["order"])]
            return self._of_row(x, earlier[-1], scope) if earlier else None

        return Value(value)

    def _aggregate(self, function, x):
        return Value(lambda scope: function([self._of_row(x, row, scope) for row in self.rows(scope)]))

    def _of_present(self, function, x):
        return self._aggregate(lambda values: function([value for value in values if value is not None]), x)

    def count(self):
        return self._aggregate(len, "ts")

    def sum(self, x):
        return self._of_present(sum, x)

    def max(self, x):
        return self._of_present(lambda values: max(values, default=None), x)

    def mean(self, x):
        return self._of_present(lambda values: sum(values) / len(values) if values else None, x)

    def n_unique(self, x):
        return self._of_present(lambda values: len(set(values)), x)

    def first(self, x):
        return self._aggregate(lambda values: values[0] if values else None, x)

    def last(self, x):
        return self._aggregate(lambda values: values[-1] if values else None, x)

    def last_n(self, x, n):
        return self._aggregate(lambda values: values[::-1][:n], x)

    def seconds_since_last(self):
        def value(scope):
            rows = self.rows(scope)
            return (self._start(scope, False)[0] - rows[-1]["ts"]).total_seconds() if rows else None

        return Value(value)
