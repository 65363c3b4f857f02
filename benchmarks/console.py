"""The console on ads-20k, in headless Chromium, and what its work costs the requests of the same replica."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import duration, show
from benchmarks.workload import request
from fulmen.serve.encoding import decode_dense, dense_headers
from tests.support.browser import chromium
from tests.support.servers import PATIENCE, fulmen_serve

FEATURE = "c3_phone_7d_click_share"
SEARCHES = ("c", "cl", "click", "click 7d", "c3_*_ctr", "source:ad_events", FEATURE)
# Until the browser has laid the result out.
SEARCH = """(text) => {
  const input = document.querySelector("#search"), start = performance.now();
  input.value = text;
  input.dispatchEvent(new Event("input"));
  document.body.offsetHeight;
  return (performance.now() - start) / 1000;
}"""


def run(workload):
    root = workload.project.settings.root
    with fulmen_serve(root, "--no-ray") as server:
        beside_requests(server.client)
    # A new one, whose catalog is yet to be built.
    with fulmen_serve(root, "--no-ray") as server, chromium() as browser:
        in_the_browser(workload, browser.new_page(), server.client.base_url)


def beside_requests(client):
    first = client.post("/v1/features", json={"request": {}}, headers=dense_headers())
    headers = dense_headers(decode_dense(first.content).layout)

    def ask(number):
        fields, at = request(number)
        start = time.perf_counter()
        query = {"request": fields, "at": at.isoformat()}
        client.post("/v1/features", json=query, headers=headers).raise_for_status()
        return time.perf_counter() - start

    def browse():
        for path in ("catalog", "status", f"features/{FEATURE}", f"features/{FEATURE}/values", "form"):
            client.get(f"/v1/console/{path}").raise_for_status()

    alone, beside = [ask(number) for number in range(500)][100:], []
    with ThreadPoolExecutor() as threads:
        browsing = threads.submit(browse)
        while not browsing.done():
            beside.append(ask(500 + len(beside)))
        browsing.result()
    for label, times in {"alone": alone, "while the console's first pages are computed": beside}.items():
        show(
            f"a request, {label}",
            f"median {duration(statistics.median(times))}, worst {duration(max(times))} of {len(times)}",
        )


def in_the_browser(workload, page, url):
    def timed(label, action, selector):
        start = time.perf_counter()
        action()
        page.wait_for_selector(selector, timeout=PATIENCE * 1000)
        show(label, duration(time.perf_counter() - start))

    timed("the list of features, the first time for a plan", lambda: page.goto(str(url)), "text=20,000 of 20,000")
    timed("the list of features, again", page.reload, "text=20,000 of 20,000")
    times = [page.evaluate(SEARCH, text) for text in SEARCHES]
    show("a search", f"median {duration(statistics.median(times))}, worst {duration(max(times))}")
    assert page.locator("tbody .name").all_inner_texts() == [FEATURE]
    timed("a feature's page", lambda: page.keyboard.press("Enter"), ".node.shared")
    timed("then its values", lambda: None, ".histogram")
    timed("the form", lambda: page.click("text=Try a request"), "input[aria-label=user_id]")
    fields, at = request(1)
    page.fill("input[aria-label=user_id]", str(fields["user_id"]))
    page.fill("input[placeholder=now]", at.isoformat())
    timed("an answer of all features", lambda: page.click("button:text('Send')"), "text=of 20,000")
    shown = [text.replace("null", "nan") for text in page.locator("td.value").all_inner_texts()]
    workload.check(1, page.locator("tbody .name").all_inner_texts(), shown)
