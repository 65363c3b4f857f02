"""Streams under a server: its consumers, its metrics and its console."""

import re
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fulmen.platform.stores import Stores
from fulmen.platform.streams.offsets import read_consumers
from tests.support.api import samples, served
from tests.support.browser import chromium
from tests.support.kafka import consuming, logged, stream_of, with_streams
from tests.support.servers import fulmen_serve, is_alive, wait_until

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="alert(1)">'


def consumers_of(project, server):
    with Stores(project.settings).log.manifest.transaction() as manifest:
        pids = {int(row.name.split("/")[1]) for row in read_consumers(manifest.connection, "clicks")[0]}
    return [process for process in server.processes() if process.pid in pids and is_alive(process)]


@pytest.mark.parametrize(
    ("options", "count", "ending"),
    [(["--no-ray"], 1, signal.SIGKILL), pytest.param([], 2, signal.SIGTERM, marks=pytest.mark.ray)],
    ids=["without Ray", "on Ray"],
)
def test_a_servers_consumers_are_restarted_and_end_with_it(bare, topic, options, count, ending):
    project = with_streams(bare, f"consumers = {count}", clicks=(topic, 'options = { "client.id" = "${CLIENT}" }'))

    def served_count():
        answer = server.client.post("/v1/features", json={"request": {"user": 1}, "features": ["count"]})
        return answer.raise_for_status().json()["features"]["count"]

    with fulmen_serve(project.settings.root, *options, CLIENT="tested") as server:
        topic.send(*({"user": 1, "n": n} for n in range(8)), partition=None)
        wait_until(lambda: served_count() == 8 and len(consumers_of(project, server)) == count)
        victim = consumers_of(project, server)[0]
        if sys.platform == "linux":
            assert not re.search(r"THP_enabled:\s+1", Path(f"/proc/{victim.pid}/status").read_text())
        victim.kill()
        topic.send(*({"user": 1, "n": n} for n in range(8, 16)), partition=None)
        wait_until(lambda: served_count() == 16 and len(consumers_of(project, server)) == count)
        consumers = consumers_of(project, server)
        server.stop(ending)
        wait_until(lambda: not any(map(is_alive, consumers)))
    assert sorted(logged(project, "clicks", "n")) == list(range(16))


def test_the_metrics_and_the_console_show_the_streams(bare, broker, topic, monkeypatch):
    monkeypatch.setattr("fulmen.platform.streams.kafka.ANSWER_SECONDS", 0.5)
    project = with_streams(bare, "lease_seconds = 1", clicks=topic)
    with served(project) as server, chromium() as browser, closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        page.get_by_role("link", name="Sources").click()
        card = page.get_by_role("region", name="Stream of clicks")
        expect(card).to_contain_text("no consumer")
        assert samples(server, "fulmen_stream_lag_messages") == []
        with consuming(project):
            topic.send({"user": 1}, {"user": 2}, {"user": MARKUP})
            wait_until(lambda: stream_of(project)["rate"] > 0, pause=0.01)
            expect(card).to_contain_text(f"offset 2: column \"user\": '{MARKUP}' is not an int")
            expect(card.locator(".badge")).to_have_text("running")
            expect(card.locator("dd").nth(2)).to_have_text("3by 1 running consumer")
            with broker.frozen():
                expect(card.get_by_role("alert")).to_contain_text("Waiting for")
                expect(page.locator("#pulse")).to_contain_text("1 stream held up")
                expected = {"lag_messages": 0, "messages_total": 3, "rejected_messages_total": 1, "consumers": 1}
                for name, value in (expected | {"set_aside_messages": 1, "error": 1}).items():
                    assert [one.value for one in samples(server, f"fulmen_stream_{name}", source="clicks")] == [value]
        assert (errors, page.locator("main img").count()) == ([], 0)
