"""What authors are shown: errors that say what to write, and a notebook's view of a definition."""

from html import escape
from typing import Any, ClassVar, NoReturn

from fulmen.errors import DefinitionError, hint
from fulmen.operators.node import Node
from fulmen.planner.spelling import spell

_MAX_CHARACTERS = 2000
_FRAME = "border-left:3px solid #e0a100;padding:2px 10px"

#: By the class that lacks them: names from Polars, pandas, SQL or OpenMLDB, and what to write. The first match wins.
_INSTEAD = {
    "Stream": {
        "filter query": "use .where(condition)",
        "window over rolling* rows* last_days between": 'use .within("7d"), .since(time) or .tail(n)',
        "limit last_k latest recent": "use .tail(n) for the newest events, or .last_n(x, n) for their values",
        "head first_n": "use .first(x) for the oldest event's value. Windows by position count from the newest",
        "lag shift prev diff at nth*": (
            "use .last_n(x, k).get(k - 1) for the k-th newest event's value, "
            "or .previous(x), which has a value for each event"
        ),
        "first_value last_value": "use .first(x) for the oldest event's value, or .last(x) for the newest's",
        "before until": "use .within(window, offset), or .as_of(time) on the source before its lookup",
        "union* concat append": "aggregate each source and combine the values, or ingest both into one source",
        "cum* rank row_number drawdown": (
            "aggregate the events before each event, as in clicks.as_of(clicks.ts).lookup(user=clicks.user).count()"
        ),
        "lead next": 'use .after("1d").first(x) in an fm.label: a feature cannot see the future',
        "join* *_join merge*": "look a source up by an event's column, as in items.lookup(item_id=clicks.item_id)",
        "group_by groupby value_counts histogram count_by std_by median_by *_cate *_cate_where": (
            "use .counts_by(x), .sum_by(x, by) or .mean_by(x, by), or for one group .where(by == key).max(x)"
        ),
        "agg aggregate select": "call the aggregate itself, as in .sum(x), in a feature of its own",
        "len size": "use .count()",
        "*_if *_where": "filter first, as in .where(condition).count()",
        "exists is_empty": "write .count() > 0 or .count() == 0",
        "count_distinct distinct_count nunique": "use .n_unique(x)",
        "unique distinct": "use .top_k(x, k) for the values, or .n_unique(x) for their number",
        "mode": "use .top_k(x, 1).get(0)",
        "*topn_frequency most_common": "use .top_k(x, k)",
        "*top1_ratio": "write events.counts_by(x).get(events.top_k(x, 1).get(0)) / events.count()",
        "top top_n topn bottom* nlargest nsmallest max_n min_n": (
            "use .max(x), .min(x) or .quantile(x, q). The next largest is events.where(x < events.max(x)).max(x), "
            "and .top_k(x, k) gives the most frequent values"
        ),
        "prod product": "write .sum(x.log()).exp(), if x is positive",
        "variance var_samp": "use .var(x)",
        "var_pop std_pop stddev_pop": (
            "write events.var(x) * (1 - 1 / events.where(~x.is_null()).count()), or its .sqrt()"
        ),
        "avg average": "use .mean(x)",
        "stddev stdev stddev_samp": "use .std(x)",
        "skewness kurt": "use .skew(x) or .kurtosis(x)",
        "correlation pearson*": "use .corr(x, y)",
        "slope regr_slope": "write .corr(x, y) * .std(y) / .std(x)",
        "percentile": "use .quantile(x, q), with q from 0 to 1",
        "argmax arg_max idxmax": "use .max_by(x, by)",
        "argmin arg_min idxmin": "use .min_by(x, by)",
        "cov covariance": "write .corr(x, y) * .std(x) * .std(y)",
        "ewm ewm_mean ema ew_avg": "divide .decayed_sum(x, half_life) by .decayed_sum(1, half_life)",
        "collect to_list implode sequence": "use .last_n(x, n)",
        "sort sort_by order_by": "use .max_by(x, by) or .top_k(x, k). Events are always in time order",
        "seconds_since_first": "subtract .first() of the time column from fm.now()",
        "days_since_last hours_since_last minutes_since_last time_since_last": "divide .seconds_since_last()",
    },
    "Expression": {
        "log2 log10": "divide .log() by the logarithm of the base, as in x.log() / math.log(10)",
        "ln": "use .log()",
        "pow exp2 square": "use **",
        "expm1": "write x.exp() - 1",
        "tan": "write x.sin() / x.cos()",
        "atan arctan": "use fm.atan2(x, 1)",
        "radians": "multiply by math.pi / 180. For a distance, use fm.haversine",
        "clamp": "use .clip(lo, hi)",
        "sign": "write (x > 0) - (x < 0)",
        "is_not_null not_null notnull notna": "write ~x.is_null()",
        "isna is_nan is_none": "use .is_null(). NaN is null here",
        "fillna fill_nan coalesce ifnull if_null nvl": "use .fill_null(value). NaN is null here",
        "is_between between": "write (x >= low) & (x <= high)",
        "is_not_in not_in": "write ~x.is_in(values)",
        "astype": "use .cast(type)",
        "map replace_strict map_dict": "use .replace(mapping, default)",
        "apply map_elements map_batches": "write an fm.udf",
        "cut qcut": "use .bucketize(edges)",
        "hash": "use .hash_bucket(n) or fm.hash(x)",
        "alias": "name the feature's function, or give fm.feature a name=",
        "shift lag diff previous": "use .previous(x) on the events",
        "over rolling* cum*": 'aggregate the events, as in events.lookup(...).within("7d").mean(x)',
        "pad_* padding extend_constant fill": "use .pad(n, value), which fills at the end",
        "head tail slice": "use .pad(n, value) for a list's first items, .get(index) for one, or .str.slice for text",
        "size length": "use .len() on a list or a map, or .str.len() on text",
        "sort reverse unique join": "write an fm.udf, which can take a list",
        "keys values items": "use .get(key), or .top_k(x, k) on the events for the most frequent keys",
        "like ilike rlike": "use .str.contains(pattern, literal=False), with a regular expression",
        "list arr": "call a list's methods on the value itself, as in x.len()",
        "first last": "use .get(0) or .get(-1) on a list, or call it on the events",
        "count std var median quantile n_unique last_n top_k within where": (
            "call it on the events, as in events.lookup(...).n_unique(x). A list has .len(), .sum() and .mean()"
        ),
        "norm": "write x.dot(x).sqrt()",
        "lower split starts_with ends_with": "use the method under .str",
        "minute hour weekday day month year": "use the method under .dt",
    },
    "TextMethods": {
        "upper to_uppercase to_lowercase casefold": "compare texts in one case with .str.lower(), or write an fm.udf",
        "len_chars length": "use .str.len()",
        "head tail substr substring": "use .str.slice(offset, length)",
        "match matches like ilike rlike": "use .str.contains(pattern, literal=False)",
        "cat concat join": "join texts with +",
        "rsplit": "use .str.split(by), and .get(-1) for the last piece",
        "to_integer": "use .cast(int)",
    },
    "DatetimeMethods": {
        "truncate date normalize month_start": 'use .dt.floor(every), as in .dt.floor("1d")',
        "dayofweek day_of_week": "use .dt.weekday(), in which Monday is 1",
        "dayofmonth day_of_month": "use .dt.day()",
        "is_weekend": "write x.dt.weekday() >= 6",
        "days total_days total_hours total_minutes": "divide: a datetime minus a datetime is seconds",
        "second": 'write x - x.dt.floor("1m")',
        "week weekofyear": 'use .dt.floor("1w") for the start of the week',
        "quarter": "write (x.dt.month() + 2) // 3",
        "ordinal_day dayofyear": 'write (x - x.dt.floor("1y")) // 86400 + 1',
        "epoch timestamp": "use .cast(int), which gives microseconds since 1970",
        "total_seconds": "leave it out: a datetime minus a datetime is seconds",
        "convert_time_zone tz_convert": 'pass the zone to the method, as in .dt.hour(tz="Europe/Paris")',
    },
}


class NotAValue:
    """Something on the way to a value, such as a stream. Using it as a value raises an error that says what to write.

    By default Python would compare it by identity and take it for true, and a constant would be released.
    """

    __slots__ = ()
    #: How to get a value from it.
    _advice: ClassVar[str]

    def _refuse(self, *operands: object) -> NoReturn:
        raise DefinitionError(f"{self!r} is not a value. {self._advice}")

    def _operate(self, *operands: object) -> NoReturn:
        self._refuse()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _operate
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = _operate
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _operate
    __and__ = __or__ = __rand__ = __ror__ = __invert__ = _operate
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> object:
        self._refuse()


class UnknownNameError(DefinitionError, AttributeError):
    """An AttributeError too, so that hasattr() and notebooks keep working."""


def no_such_method(called: str, owner: type, name: str) -> UnknownNameError:
    methods = [method for method in dir(owner) if not method.startswith("_")]
    return UnknownNameError(f'{called} has no method "{name}".{hint(name, methods, _INSTEAD.get(owner.__name__, {}))}')


def kind_of(node: Node) -> str:
    if node.row_source:
        return f"{node.type} for each row of {node.row_source}"
    return f"{node.type} for each candidate" if node.per_candidate else node.type.value


def card(title: str, node: Node | None, *paragraphs: str) -> str:
    parts = [f"<b>{escape(title)}</b>"]
    if node is not None:
        parts.append(f' <span style="opacity:.7">{escape(kind_of(node))}</span>')
    parts += [f"<div>{escape(text[:_MAX_CHARACTERS])}</div>" for text in paragraphs if text]
    if node is not None:
        definition = escape(spell(node, _MAX_CHARACTERS, in_lines=True))
        parts.append(f'<pre style="white-space:pre-wrap;margin:4px 0">{definition}</pre>')
    # The classes keep a notebook from reading text between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_FRAME}">{"".join(parts)}</div>'
