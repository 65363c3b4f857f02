"""What a terminal and a notebook show."""

import re
from datetime import datetime, timedelta
from html.parser import HTMLParser

import pytest

import fulmen as fm
from fulmen.planner.config import Config
from fulmen.planner.plan import Plan
from fulmen.planner.spelling import spell
from fulmen.platform.authoring.expression import as_expression
from fulmen.platform.engine import Engine
from fulmen.platform.memory_store import MemoryStore
from tests.operators import golden_ids
from tests.support.api import new_project, row, served

MARKUP = '<img src=x onerror="alert(1)">'
request = fm.request({"n": int, "x": float, "word": str, "flag": bool, "taste": fm.vector(2), "if": int})
n, x, events = request.n, request.x, golden_ids.events
#: Their sources or types cannot be told from the text.
NOT_READ_BACK = {"datetime", "null", "row_time", "table", "static_table", "guarded", "versions"}
READ_BACK = {name: one for name, one in golden_ids.EXPRESSIONS.items() if name not in NOT_READ_BACK} | {
    "grouping": (n - (x - 1)) * -((n + 1) ** 2) / (x / 2) % 3,
    "powers": (-x) ** (x**2) + (x**n) ** -1.5 + (-2) ** n,
    "conditions": ~((n > 1) | (x <= n)) & ((n < 3) == request.flag),
    "method": (x + request["if"]).abs(),
    "pattern": request.word.str.contains('\\d"\n', literal=False),
    "times": fm.now().is_in(["2026-01-01"]) | (fm.now().dt.floor("2w", tz="Asia/Tokyo") > "2026-01-01T10:00"),
    "label": events.lookup(user=n).after("90s").sum(events.price * 2),
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_spelt_expression_reads_back_as_the_same_graph():
    names = {"fm": fm, "request": request, "candidate": fm.candidate({"ad": int}), "events": events}
    names |= {"same": golden_ids.same, "datetime": datetime, "timedelta": timedelta}
    for expression in READ_BACK.values():
        node = as_expression(expression)._node
        assert as_expression(eval(spell(node), names))._node.id == node.id, spell(node)


def test_expressions_streams_and_features():
    stream = events.lookup(user=n).where(events.price > 1).within("7d")
    text = 'events.lookup(user=request.n).where(events.price > 1.0).within("7d")'
    assert repr(stream) == f"<events of {text}>"
    assert repr(stream.sum("price")) == f'<float expression: {text}.sum("price")>'
    assert repr(fm.feature(stream.count, name="dear")) == f"<feature dear: int = {text}.count()>"
    assert repr(fm.feature(lambda: 1 / 0, name="bad")) == "<broken feature bad: ZeroDivisionError: division by zero>"
    assert repr(golden_ids.EXPRESSIONS["table"]) == "<str expression: ads.lookup(ad=request.n).owner>"
    with pytest.raises(fm.DefinitionError, match="made by printing an expression"):
        events.lookup(user=n, tag=f"{stream.count()}-a")


def test_a_huge_graph_prints_short():
    deep = x
    for _ in range(3000):
        deep = deep * deep + 1
    for expression in (deep, n.is_in(range(10_000)), request.word == "a" * 10_000):
        assert "..." in repr(expression)
        assert len(repr(expression)) < 300
        assert len(expression._repr_html_()) < 2500


def result_of(features, fields, candidates=None):
    plan = Plan({name: Config(name, expression._node) for name, expression in features.items()})
    return Engine(plan, MemoryStore({}, {})).get(fields, candidates, at="2026-01-01")


def test_users_text_is_escaped():
    stream = events.lookup(user=n).where(tag=MARKUP)
    feature = fm.feature(stream.count, name="f", description=MARKUP, owner=MARKUP, tags=[MARKUP])
    broken = fm.feature(lambda: events[MARKUP], name=MARKUP)
    result = result_of({MARKUP: request.word, "failed": request.word.cast(int)}, {"word": "\x1b[2J" + MARKUP})
    for shown in (stream, stream.count(), feature, broken, result):
        page = Page(shown._repr_html_())
        assert "img" not in page.tags
        assert "<img src=x" in page.text
    assert "\x1b" not in repr(result)


def test_a_result_tells_null_from_not_ready_for_each_candidate():
    price = fm.candidate({"price": int}).price
    features = {"double": price * 2, "missing": request.flag, "n": n, "null": x}
    candidates = [{"price": 1}, {"price": None}, {"price": 2**62}]
    lines = repr(result_of(features, {"n": 2**63 - 1, "x": None}, candidates)).splitlines()
    assert [re.split(" {2,}", line) for line in lines[:6]] == [
        ["Result: 4 features for 3 candidates at 2026-01-01T00:00:00+00:00, 2 not ready"],
        ["feature", "type", "candidate 0", "candidate 1", "candidate 2"],
        ["double", "int", "2", "None", "not ready"],
        ["missing", "bool", "not ready"],
        ["n", "int", "9223372036854775807"],
        ["null", "float", "None"],
    ]
    assert lines[7] == 'Not ready: missing: the request has no bool field "flag"'
    assert "not ready" in repr(result_of(features, {}, [])).splitlines()[3]


def test_a_result_of_20_000_features_prints_short():
    price = fm.candidate({"price": int}).price
    result = result_of(
        {f"f{number:05}": price if number % 2 else n for number in range(20_000)}, {}, [{"price": 5}] * 9
    )
    lines = repr(result).splitlines()
    assert len(lines) == 26
    assert lines[-4].split() == ["f19999", "int", *"55555"]
    assert lines[-3:-1] == ["19,980 more features are not shown.", "4 more candidates are not shown."]
    assert len(result._repr_html_()) < 10_000


def test_the_clients_result_prints_as_the_engines(tmp_path_factory):
    project = new_project(tmp_path_factory)
    project.ingest("events", [row(1, amount=3), row(1, amount=4)])
    with served(project) as server, fm.Client(server.url) as client:
        for candidates in (None, [], [{"action": "click", "price": 2**62}, {"price": 3}]):
            arguments = {"user_id": 1, "taste": [0.5, 1]}, candidates, "2026-01-01"
            remote, local = client.get(*arguments), server.replica.live.engine.get(*arguments)
            assert (repr(remote), remote._repr_html_()) == (repr(local), local._repr_html_())
            assert all(text in repr(remote) for text in ("{3: 1, 4: 1}", "[4, 3]", "[0.5, 1.0]", '"click"'))
