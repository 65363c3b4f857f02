"""The console, in headless Chromium against a real server, and the routes behind it.

The tests share the project and run in this order. The later ones release to it.
"""

import hashlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect

import fulmen as fm
from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.platform.auth import create_token, revoke_token
from fulmen.platform.registry.records import Change, ChangeState, Submission
from fulmen.platform.source_status import features_by_source
from fulmen.serve.console import routes
from fulmen.serve.console.values import ValueSample, summarise
from tests.support.api import served
from tests.support.browser import chromium
from tests.support.onnx_files import linear, save
from tests.support.servers import PATIENCE

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'
#: A float cannot tell it from the next integer.
BIG = 2**62 + 1
DEFINITIONS = f"""
import fulmen as fm

events = fm.events("events", {{"user": int, "action": str, "amount": int}}, time="ts", keys=["user"])
request, item = fm.request({{"user": int, {MARKUP!r}: str}}), fm.candidate({{"action": str, "person": int}})
history = events.lookup(user=request.user)
clicks = history.where(action="click").count()

fm.feature(lambda: clicks, name="clicks", description="Presses of a button.", owner="ranking team", tags=["ctr"])
fm.feature(lambda: clicks / history.count(), name="share_of_clicks")
fm.feature(lambda: history.max("amount"), name="largest")
markup = {MARKUP!r}
fm.feature(lambda: history.last("action"), name="last_action", description=markup, owner=markup, tags=[markup])
fm.feature(lambda: history.counts_by("action"), name="actions")
fm.feature(lambda: history.where(action=item.action).count(), name="item_count")
fm.feature(lambda: (request[{MARKUP!r}] == {MARKUP!r}) & (history.min("amount") > 0), name="constructor")
fm.feature(lambda: fm.when(clicks > 0).then(1).otherwise(0), name="version")
fm.feature(lambda: events[{MARKUP!r}], name="broken")
fm.feature(lambda: history.seconds_since_last() / 3600, name="pause", tags=['27"', 'a "b" \\\\'])
fm.feature(lambda: fm.now().dt.hour(), name="hour")
people = fm.table("people", {{"user": int, "age": int, "gone": bool}}, key="user", deleted="gone")
fm.feature(lambda: people.lookup(user=item.person).age, name="age")
fm.label(lambda: history.after("1h").count(), name="next_hour")
for number in range(60):
    fm.feature(lambda: request.user % (number + 2), name=f"rest_{{number:02}}")
deep = request.user.cast(float)
for number in range(150):
    deep = deep * 0.5 + clicks
fm.feature(lambda: deep, name="deep")
fm.model("ranker", ["item_count", "largest", "clicks"], onnx="m.onnx")
"""
ROWS = [
    {"user": BIG, "action": "click", "amount": BIG, "ts": "2026-01-01T10:00Z"},
    {"user": BIG, "action": MARKUP, "amount": 1, "ts": "2026-01-01T12:00Z"},
    {"user": 2, "action": MARKUP, "amount": None, "ts": "2026-01-01T13:00Z"},
    {"user": 3, "action": "click", "amount": 5, "ts": "2026-01-01T13:30Z"},
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    (root / "features").mkdir()
    (root / "features" / "all.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    save(project, linear(0.5, 10, 100))
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=root, check=True)
    assert list(project.release().rejected) == ["broken"]
    project.ingest("events", ROWS)
    return project


@pytest.fixture(scope="module")
def server(project):
    with served(project, request_log_share=1, request_log_seconds=3600) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser, closing(browser.new_context()) as context:
        context.set_default_timeout(PATIENCE * 200)
        yield context.new_page()


@pytest.fixture
def visit(tab, server):
    """Opens a page. The test fails if a script does, if markup gets in, or if anything is asked of another host."""
    errors, urls = [], []
    listeners = {"weberror": lambda event: errors.append(event.error), "request": lambda asked: urls.append(asked.url)}
    for event, listener in listeners.items():
        tab.context.on(event, listener)

    def visit(address, *, in_new_tab=False):
        page = tab.context.new_page() if in_new_tab else tab
        page.goto(f"{server.url}/#/{address}")
        return page

    yield visit
    for page in tab.context.pages[1:]:
        page.close()
    for event, listener in listeners.items():
        tab.context.remove_listener(event, listener)
    assert errors == []
    assert tab.locator("main img").count() == 0
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def test_search(visit):
    page = visit("")
    names = page.locator("tbody .name")
    expect(page.get_by_role("status")).to_have_text("73 of 73")
    expect(names).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_count(23)
    for text, found in {
        "CLICKS": ["clicks", "share_of_clicks"],
        "button presses": ["clicks"],
        "r*5*9": ["rest_59"],
        'owner:"ranking team" tag:ctr': ["clicks"],
        "source:events type:str": ["last_action"],
        "label": ["next_hour"],
        'tag:27"': ["pause"],
        '"presses of': ["clicks"],
        "(": ["last_action"],
    }.items():
        page.get_by_label("Search features").fill(text)
        expect(names).to_have_text(found)
    expect(page.locator("tbody .summary")).to_have_text(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".about")).to_have_text(MARKUP)
    expect(card(page, "Values").locator(".ranking code")).to_have_text([json.dumps(MARKUP), '"click"'])


def test_a_tag_finds_its_feature_whatever_is_in_it(visit):
    for name, tag in (("pause", '27"'), ("pause", 'a "b" \\'), ("last_action", MARKUP)):
        page = visit(f"features/{name}")
        page.locator("h1").get_by_role("link", name=f"#{tag}").click()
        expect(page.get_by_role("status")).to_have_text("1 of 73")
        expect(page.locator("tbody .name")).to_have_text([name])


def test_all_that_share_a_node_can_be_opened(visit):
    page = visit("features/rest_07")
    page.locator(".node.shared", has_text="request.user").click()
    page.get_by_role("link", name="and 58 more").click()
    expect(page.locator(".scope code")).to_have_text("request.user")
    expect(page.get_by_role("status")).to_have_text("71 of 71")
    page.get_by_label("Search features").fill("hour")
    page.reload()
    expect(page.locator("tbody .name")).to_have_text(["next_hour"])
    expect(visit("features?node=none").locator(".scope")).to_contain_text("The plan does not have this node.")


def test_a_rejection_is_counted_and_found_among_many_changes(visit):
    page = visit("releases")
    changes = card(page, "Changes")
    expect(changes.locator(".switch button")).to_have_text(["All 75", "Shipped 74", "Rejected 1", "Rolled back 0"])
    names = set()
    for first in (1, 21, 41, 61):
        expect(changes.locator(".pager span")).to_contain_text(f"{first}\N{EN DASH}")
        names |= set(changes.locator(".name").all_text_contents())
        if first < 61:
            changes.get_by_role("button", name="Next").click()
    assert len(names) == 75
    changes.get_by_label("Filter by name").fill("T_5")
    expect(changes.locator(".name")).to_have_count(10)
    changes.get_by_label("Filter by name").fill("")
    changes.get_by_role("button", name="Rejected").click()
    expect(changes.locator(".name")).to_have_text(["broken"])
    changes.locator(".name").click()
    expect(page.locator("h1")).to_have_text("brokenrejected")
    expect(page.get_by_role("alert")).to_contain_text(f'events has no column "{MARKUP}"')
    page.go_back()
    expect(changes.locator(".name")).to_have_text(["broken"])


def test_a_narrow_screen_cuts_no_table_off(visit, tab):
    wide = tab.viewport_size
    tab.set_viewport_size({"width": 375, "height": 700})
    try:
        for address in ("features", "models/ranker", "sources", "sources/events", "releases"):
            expect(visit(address).locator("h1")).to_contain_text(address.rpartition("/")[2], ignore_case=True)
            overflows = "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText)"
            assert tab.locator("html, nav, .scroll").evaluate_all(overflows) == []
    finally:
        tab.set_viewport_size(wide)


def test_a_features_graph_marks_what_is_shared(visit):
    page = visit("features/share_of_clicks")
    expect(page.locator(".node.own text:first-of-type")).to_have_text(["count", "a / b"])
    expect(page.locator(".node.shared")).to_have_count(7)
    expect(page.locator(".edge")).to_have_count(9)
    boxes = [node.bounding_box() for node in page.locator(".node rect").all()]
    for box, other in combinations(boxes, 2):
        assert abs(box["x"] - other["x"]) > 50 or abs(box["y"] - other["y"]) > box["height"]
    page.locator(".node.shared", has=page.get_by_text("count", exact=True)).click()
    expect(page.locator(".detail .name")).to_have_text(["clicks", "deep", "version"])
    page.locator(".detail .name").first.click()
    expect(card(page, "Cost")).to_contain_text("Added to the plan0 ns")
    card(page, "Models").get_by_role("link", name="ranker").click()
    expect(card(page, "Columns").locator(".name")).to_have_text(["item_count", "largest", "clicks"])


def test_a_deep_graph_is_cut_and_an_unknown_name_is_explained(visit):
    page = visit("features/deep")
    expect(card(page, "Graph")).to_contain_text("the 200 nodes nearest the output, of 309")
    expect(visit("features/clikcs").get_by_role("alert")).to_contain_text('Did you mean "clicks"?')
    expect(visit("features/%E0").get_by_role("alert")).to_have_text("The console has no such page.")


def test_values_say_where_they_come_from(visit, server):
    values = card(visit("features/largest"), "Values")
    expect(values).to_contain_text("4 values computed for requests sampled from the newest stored rows")
    expect(values).to_contain_text(f"max{BIG:,}null25%")
    for fields in ({"user": 3}, {"user": 2}, {}, {"user": 3}):
        server.post("/v1/features", json={"request": fields, "features": ["clicks", "largest"]}).raise_for_status()
    server.replica.service.sampler.flush()
    values.get_by_role("button", name="Served").click()
    expect(values).to_contain_text("4 values from the request log")
    expect(values).to_contain_text("max5null25%not ready25%")


def test_the_values_of_candidates_maps_and_labels(server):
    def summary(name, origin):
        return server.get(f"/v1/console/features/{name}/values", params={"origin": origin}).json()["summary"]

    def counts(name, origin):
        return {bar["low"]: bar["count"] for bar in summary(name, origin)["bins"]}

    for candidates in ([{"action": "click"}, {}, {"action": "none"}], [], [{"action": MARKUP}]):
        query = {"request": {"user": BIG}, "candidates": candidates, "features": ["item_count", "actions"]}
        server.post("/v1/features", json=query).raise_for_status()
    server.replica.service.sampler.flush()
    assert (counts("item_count", "served"), summary("item_count", "served")["not_ready"]) == ({0: 1, 1: 2}, 1)
    assert (counts("actions", "served"), counts("actions", "stored")) == ({2: 3}, {0: 3, 1: 1})
    assert (counts("next_hour", "stored"), summary("next_hour", "stored")["nulls"]) == ({0: 2}, 2)
    assert summary("constructor", "") is None


def test_stored_rows_are_scored_at_their_own_time(visit):
    expect(card(visit("features/pause"), "Values").locator(".facts")).to_contain_text("min25%2median295%2max2null75%")
    values = card(visit("features/hour"), "Values")
    expect(values.locator(".facts")).to_contain_text("min10")
    expect(values.locator(".facts")).to_contain_text("max13")
    expect(card(visit("features/constructor"), "Values")).to_contain_text(f'the name and the type of "{MARKUP}"')
    expect(card(visit("features/age"), "Values")).to_contain_text("There are no rows in people.")


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [("int", [-(2**63), 0, 2**63 - 1]), ("float", [-1.7e308, 0.0, 1.7e308]), ("float", [0.1] * 3), ("int", [7] * 3)],
)
def test_a_histogram_holds_every_value(dtype, numbers):
    bins = summarise(ValueSample(pa.array(numbers), np.ones(3, bool), np.zeros(3, int), []), DType(dtype))["bins"]
    assert (bins[0]["low"], bins[-1]["high"], sum(bar["count"] for bar in bins)) == (numbers[0], numbers[-1], 3)


def test_a_request_with_candidates_keeps_every_digit(visit):
    page = visit("try?model=ranker")
    page.get_by_label("user", exact=True).fill(str(BIG))
    page.get_by_role("button", name="Add a candidate").click()
    page.get_by_label("action of candidate 0").fill("none")
    page.get_by_label("action of candidate 1").fill(MARKUP)
    page.get_by_role("button", name="Send").click()
    expect(card(page, "Answer").locator("li")).to_have_text(["0", "1"])
    expect(card(page, "Answer").locator("td.value").nth(1)).to_have_text(str(BIG))

    page.get_by_label("user", exact=True).fill(MARKUP)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text(f"""field "user": '{MARKUP}' is not an int""")

    page = visit("try?features=constructor,largest")
    expect(page.get_by_label(MARKUP, exact=True)).to_be_visible()
    page.get_by_label("user", exact=True).fill("null")
    page.get_by_role("button", name="Send").click()
    expect(card(page, "Answer").locator("td.value")).to_have_text(["not ready", "null"])
    page.get_by_role("button", name="1 not ready").click()
    expect(card(page, "Answer").locator("td.value")).to_have_text(["not ready"])
    page.get_by_role("button", name="Fill from a stored row").click()
    assert int(page.get_by_label("user", exact=True).input_value()) in (BIG, 2, 3)


def test_a_models_file_is_shown_and_gives_a_score(visit, project):
    page = visit("models/ranker")
    digest = hashlib.sha256((project.settings.root / "m.onnx").read_bytes()).hexdigest()
    expect(card(page, "ONNX file").locator("dd")).to_contain_text(["m.onnx", "bytes", digest])
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("user", exact=True).fill("3")
    page.get_by_role("button", name="Add a candidate").click()
    page.get_by_label("action of candidate 0").fill("click")
    page.get_by_role("button", name="Send").click()
    expect(card(page, "Score").get_by_role("alert")).to_contain_text("item_count")
    page.get_by_label("action of candidate 1").fill("none")
    page.get_by_role("button", name="Send").click()
    expect(card(page, "Score").locator("li")).to_have_text(["150.5", "150"])


def test_back_brings_the_lists_page_and_the_form(visit):
    page = visit("features")
    page.get_by_role("button", name="Next").click()
    page.get_by_role("link", name="rest_59").scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    page.get_by_role("link", name="rest_59").click()
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("Features").fill("item_count rest_59")
    page.get_by_label("user", exact=True).fill("3")
    page.get_by_label("action of candidate 0").fill("click")
    page.get_by_role("button", name="Send").click()
    page.get_by_role("link", name="item_count").click()
    expect(page.locator("h1")).to_contain_text("item_count")

    page.go_back()
    for label, text in {"Features": "item_count rest_59", "user": "3", "action of candidate 0": "click"}.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(text)
    expect(card(page, "Answer").locator("td.value")).to_have_text(["1", "3"])
    page.go_back()
    page.go_back()
    expect(page.locator(".pager span")).to_have_text("51\N{EN DASH}73 of 73")
    assert page.evaluate("scrollY") == scrolled > 0
    page.get_by_label("Search features").fill("rest")
    expect(page.locator(".pager span")).to_have_text("1\N{EN DASH}50 of 60")


def test_the_keyboard_keeps_its_place(visit):
    page = visit("features")
    names, search = page.locator("tbody .name"), page.get_by_label("Search features")
    expect(search).to_be_focused()
    for key, reached in (("Down", names.nth(0)), ("Down", names.nth(1)), ("Up", names.nth(0)), ("Up", search)):
        page.keyboard.press(f"Arrow{key}")
        expect(reached).to_be_focused()
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.get_by_role("button", name="Previous")).to_be_focused()
    visit("try?model=ranker")
    for name in ("Add a candidate", "Remove candidate 0", "Send"):
        page.get_by_role("button", name=name).press("Enter")
        expect(page.get_by_role("button", name=name)).to_be_focused()
    expect(card(page, "Answer").locator("td.value")).to_have_count(3)


def test_the_browser_refuses_markup_and_other_origins(visit, server):
    policy = server.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert {source for rule in policy.split("; ") for source in rule.split()[1:]} == {"'none'", "'self'", "'script'"}
    attempt = "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } }"
    assert visit("models").evaluate(attempt) == "TypeError"
    assert server.get("/console/routes.py").status_code == 404


def test_slow_work_holds_up_no_request(server, monkeypatch):
    started, may_end = threading.Event(), threading.Event()
    stored_values = routes.stored_values

    def slowly(*arguments):
        started.set()
        may_end.wait(PATIENCE)
        return stored_values(*arguments)

    monkeypatch.setattr(routes, "stored_values", slowly)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(server.get, "/v1/console/features/deep/values")
        assert started.wait(PATIENCE)
        for path in ("/healthz", "/v1/console/status", "/v1/console/features/clicks"):
            assert server.get(path).status_code == 200
        assert not slow.done()
        may_end.set()
    assert slow.result().status_code == 200


def test_the_queue_and_the_replicas_are_followed_live(visit, project, server):
    page = visit("releases")
    expect(card(page, "Replicas")).to_contain_text(server.replica.state().plan)
    before = server.replica.state().plan
    changed = DEFINITIONS.replace(".then(1)", ".then(2)")
    (project.settings.root / "features" / "all.py").write_text(changed)
    assert project.release("version", "broken").released == ["version"]
    expect(card(page, "Changes")).to_contain_text(f'events has no column "{MARKUP}"')
    with server.replica.stores.registry.write() as registry:
        registry.queue.add(Submission(MARKUP), [Change("largest", "feature", "retire")], {})
    expect(card(page, "Queue")).to_contain_text(f"largestretirequeuedunattended0{MARKUP}")
    with server.replica.stores.registry.write() as registry:
        registry.queue.finish([change.id for change in registry.queue.open_changes()], ChangeState.ROLLED_BACK)
    expect(card(page, "Queue")).to_contain_text("Nothing is waiting.")
    expect(card(page, "Replicas")).not_to_contain_text(before)

    page.get_by_role("link", name="Features").click()
    expect(page.locator("h1 + .note")).to_contain_text(server.replica.state().plan)
    card(visit("features/version"), "Versions").get_by_role("link", name="@1").click()
    expect(page.locator("h1")).to_contain_text("version 1, not live")
    expect(page.locator(".definition")).to_contain_text(".then(1)")
    expect(page.locator(".node.own text:first-of-type")).to_contain_text(["when"])


def test_open_pages_follow_a_release(visit, project):
    feature, earlier, model, form = (
        visit(address, in_new_tab=True)
        for address in ("features/largest", "features/largest@1", "models/ranker", "try?model=ranker")
    )
    for page in (feature, earlier):
        expect(page.locator("h1")).to_contain_text("version 1, live")
        expect(card(page, "Values")).to_contain_text(f"max{BIG:,}")
    form.get_by_label("user", exact=True).fill("3")
    form.get_by_role("button", name="Send").click()
    expect(card(form, "Answer").locator("td.value")).to_have_count(3)
    expect(model.locator("h1")).to_contain_text("version 1, live")

    file = project.settings.root / "features" / "all.py"
    changed = file.read_text().replace('history.max("amount")', 'history.max("amount") * 0 - 7')
    changed = changed.replace("history.where(action=item.action).count()", "history.count()")
    file.write_text(
        changed.replace('["item_count", "largest", "clicks"], onnx="m.onnx"', '["item_count@1", "constructor"]')
    )
    assert project.release("largest", "item_count", "ranker").released == ["item_count", "largest", "ranker"]

    expect(feature.locator("h1")).to_contain_text("version 2, live")
    expect(card(feature, "Values")).to_contain_text("max-7")
    expect(earlier.locator("h1")).to_contain_text("version 1, not live")
    card(earlier, "Values").get_by_role("button", name="Stored rows").click()
    expect(card(earlier, "Values")).to_contain_text(f"max{BIG:,}")
    expect(card(model, "Columns").locator(".name")).to_have_text(["item_count@1", "constructor"])
    expect(form.get_by_role("status")).to_contain_text("has changed the plan since this answer")
    expect(form.get_by_label(MARKUP, exact=True)).to_be_visible()
    expect(form.get_by_label("user", exact=True)).to_have_value("3")


def test_a_version_shows_its_commit_and_what_it_changed(visit, project):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.settings.root, text=True)[:10]
    page = visit("features/largest")
    expect(card(page, "Versions").locator("code")).to_have_text([f"{commit}-dirty", commit])
    changed = card(page, "What version 2 changed")
    expect(changed.locator("del")).to_have_text('- events.lookup(user=request.user).max("amount")')
    expect(changed.locator("ins")).to_contain_text('.max("amount") * 0 - 7')
    expect(card(visit("models/ranker"), "What version 2 changed")).to_contain_text("+ column constructor")


def test_a_pinned_column_leads_to_its_own_version(visit):
    page = visit("models/ranker@1")
    card(page, "Columns").get_by_role("link", name="largest").click()
    expect(page.locator("h1")).to_contain_text("version 1, not live")
    expect(card(page, "Models").locator(".name")).to_have_text(["ranker@1"])
    expect(card(visit("features/largest"), "Models")).to_have_text("ModelsNo model reads this version.")
    expect(card(visit("features/item_count"), "Models")).to_contain_text("this version.ranker reads version 1.")
    expect(card(visit("features/item_count@1"), "Models").locator(".name")).to_have_text(["ranker", "ranker@1"])

    # The live version does not vary by candidate, and the first model's column has no version in its name.
    for selection in ("features=item_count@1", "model=ranker", "model=ranker@1"):
        visit("models")
        visit(f"try?{selection}").get_by_label("user", exact=True).fill("3")
        page.get_by_role("button", name="Add a candidate").click()
        page.get_by_label("action of candidate 0").fill("none")
        page.get_by_label("action of candidate 1").fill("click")
        page.get_by_role("button", name="Send").click()
        expect(card(page, "Answer").locator("li")).to_have_text(["0", "1"])
        expect(page.locator("tbody .name").first).to_have_attribute("href", "#/features/item_count%401")


def test_a_retired_feature_is_nowhere_called_live(visit, project):
    page = visit("features/rest_00")
    expect(page.locator("h1")).to_contain_text("version 1, live")
    project.retire("rest_00")
    expect(page.locator("h1")).to_contain_text("version 1, retired")
    expect(card(page, "Changes").locator(".badge")).to_have_text(["retired", "was live"])
    assert page.locator("main .badge.good").count() == 0
    visit("releases").get_by_label("Filter by name").fill("rest_00")
    expect(card(page, "Changes").locator(".badge")).to_have_text(["retired", "was live"])


def test_sources_show_their_rows_freshness_lag_batches_and_readers(visit, project, server, monkeypatch, tmp_path):
    page = visit("sources")
    events, people = (page.locator("tbody tr").nth(place).locator("td") for place in (0, 1))
    expect(events).to_contain_text(["events", "4", "ago", "", "up to date", "1", "12"])
    expect(events.locator("time").first).to_have_attribute("datetime", "2026-01-01T13:30:00Z")
    expect(people).to_have_text(["peopletable", "0", "", "", "no rows", "0", "1"])

    def fail(*_):
        raise StorageError("It is full.")

    online, file = type(server.replica.stores.online), tmp_path / "people.csv"
    file.write_text("user,age,gone\n2,30,false\n3,40,false\n")
    with monkeypatch.context() as patch:
        patch.setattr(online, "catch_up", fail)
        with pytest.raises(StorageError, match="It is full"):
            project.ingest("people", file)
        expect(people).to_contain_text(["people", "2", "just now", "s behind", "1"])
        patch.setattr(online, "state", fail)
        expect(page.get_by_role("alert")).to_have_text("The lag is unknown. It is full.")
    expect(people.nth(4)).to_have_text("up to date")

    page.get_by_role("link", name="people").click()
    expect(card(page, "Batches")).to_contain_text("people.csv")
    expect(card(page, "Declaration")).to_contain_text("keysuserdeletedgone == True")
    project.undo("people", 1)
    expect(card(page, "Batches").locator(".badge")).to_have_text("undone")
    expect(card(page, "Features").locator(".name")).to_have_text(["age"])
    readers = card(visit("sources/events"), "Features").locator(".name")
    expect(readers).to_have_count(12)
    assert sorted(readers.all_text_contents()) == features_by_source(server.replica.stores.registry)["events"]
    assert "item_count@1" in readers.all_text_contents()
    expect(visit("sources/evnets").get_by_role("alert")).to_contain_text('Did you mean "events"?')


def test_a_call_that_one_replica_leaves_unanswered_is_sent_again(visit):
    page, held = visit("models", in_new_tab=True), []
    page.route("**/v1/console/models/ranker", lambda route: held.append(route), times=1)
    page.get_by_role("link", name="ranker").click()
    expect(page.locator("h1")).to_contain_text("version 2, live")
    assert len(held) == 1


def test_a_hung_server_does_not_stay_green(visit, server):
    page, may_go_on = visit("models"), threading.Event()
    pulse = page.locator("#pulse")
    expect(pulse).to_have_class("good")
    try:
        # The status route asks for this on the event loop, so the server accepts connections and answers none.
        with pytest.MonkeyPatch.context() as patch:
            state = server.replica.state
            patch.setattr(server.replica, "state", lambda: may_go_on.wait(PATIENCE) and state())
            expect(pulse).to_have_class("bad")
            expect(page.get_by_role("alert")).to_contain_text("The server has not answered within 6 s.")
    finally:
        may_go_on.set()
    expect(pulse).to_have_class("good")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_tokens(visit, project, server):
    """Last, since the server requires a token from here on."""
    registry = server.replica.stores.registry
    tokens = {scope: create_token(registry, project.settings, scope, [scope]) for scope in ("ingest", "read")}
    page = visit("models")
    expect(page.get_by_label("Token")).to_be_visible()
    page.reload()
    for token, cause in (("wrong", "unknown or revoked"), (tokens["ingest"], "lacks the read scope")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    page.get_by_label("Token").fill(tokens["read"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="ranker")).to_be_visible()
    revoke_token(registry, project.settings, "read")
    expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    assert "ranker" not in page.content()
    assert page.evaluate("() => sessionStorage.length + localStorage.length") == 0
