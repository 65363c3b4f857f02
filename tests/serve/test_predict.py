"""`POST /v1/models/{name}/predict`, and `predict` of the clients."""

import asyncio
import threading

import numpy as np
import pytest

import fulmen as fm
from fulmen.planner.reader import Unavailable
from fulmen.platform.auth import create_token
from fulmen.platform.stores import Stores
from tests.support.api import new_project, row, samples, served
from tests.support.onnx_files import linear, onnx_model, save
from tests.support.queues import model, write

USER, ITEMS = {"user_id": 1}, [{"price": 1, "action": "a"}, {"price": 4, "action": "b"}]
PATH = "/v1/models/m/predict"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = new_project(tmp_path_factory)
    project.ingest("events", [row(1), row(1)])
    inputs = "(int64[N] count, float[N, 1] item_half, string[N] text_item)"
    body = "score = Neg(item_half) n = Identity(count) tag = Identity(text_item)"
    save(project, onnx_model(f"{inputs} => (float[N, 1] score, int64[N] n, string[N] tag)", body))
    named = onnx_model("(double[N] item_double, double[N] count) => (y)", "y = Sub(item_double, count)")
    save(project, named, "floats.onnx")
    declared = model("m", ["count", "item_half", "text_item"], onnx='"m.onnx"') + model("plain", ["count"])
    write(project, m=declared + model("floats", ["count", "mean", "item_double"], onnx='"floats.onnx"'))
    assert project.release().released == ["floats", "m", "plain"]
    return project


@pytest.fixture(scope="module")
def server(project):
    with served(project, request_log_share=1, max_values=100) as client:
        yield client


def test_json_and_both_clients_give_what_the_engine_does(project, server):
    answer = server.post(PATH, json={"request": USER, "candidates": ITEMS, "at": "2025-01-01"}).json()
    outputs = {"score": [[-0.5], [-2]], "n": [2, 2], "tag": ["a", "b"]}
    assert answer == {"plan": project.engine().plan.id, "at": "2025-01-01T00:00:00Z", "model": "m", "outputs": outputs}

    async def ask(*arguments):
        async with fm.AsyncClient(server.url) as client:
            return await client.predict(*arguments, model="m@1")

    with fm.Client(server.url) as client:
        assert client.predict(USER, ITEMS, model="floats")["y"].tolist() == [0, 6]
        for arguments in [(USER, ITEMS), (USER | ITEMS[0],), (USER, []), (USER, ITEMS, "2020-01-01")]:
            expected = project.engine().predict(*arguments, model="m")
            for found in (client.predict(*arguments, model="m"), asyncio.run(ask(*arguments))):
                assert list(found) == list(expected)
                for name, values in expected.items():
                    np.testing.assert_array_equal(found[name], values, strict=True)
    assert samples(server, "fulmen_requests_total", route="predict", status="200")[0].value >= 9
    server.replica.service.sampler.flush()
    report = project.verify()
    assert (report.requests >= 6, report.mismatched) == (True, [])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (PATH, {"candidates": [{"action": "a"}]}, 422, '"item_half" is not ready: a candidate has no int field'),
        (PATH, {"candidates": [{"price": 1, "action": None}]}, 422, '"text_item" is null'),
        (PATH, {"features": ["count"]}, 422, "not both"),
        (PATH, {"model": "plain"}, 422, "another model"),
        (PATH, {"candidates": ITEMS * 10}, 413, "max_values"),
        ("/v1/models/plain/predict", {}, 404, "has no ONNX file"),
        ("/v1/models/n/predict", {}, 404, "no model"),
    ],
)
def test_no_score_comes_with_its_cause(server, path, body, status, words):
    response = server.post(path, json={"request": USER} | body)
    assert (response.status_code, words in response.json()["detail"]) == (status, True), response.text


def test_a_client_raises_not_ready_whether_the_request_or_a_store_is_at_fault(project, server, monkeypatch):
    with fm.Client(server.url) as client:
        with pytest.raises(fm.NotReadyError, match='"count" is not ready'):
            client.predict({}, ITEMS, model="m")
        with pytest.raises(fm.NotFoundError):
            client.predict(USER, ITEMS, model="../features?")
        with server.replica.live.engine.store.snapshot() as reader:
            monkeypatch.setattr(type(reader), "read", lambda _, fetches: [Unavailable("it is down")] * len(fetches))
        response = server.post(PATH, json={"request": USER, "candidates": ITEMS})
        assert (response.status_code, list(response.json()["not_ready"])) == (503, ["count"])
        with pytest.raises(fm.NotReadyError, match="it is down"):
            client.predict(USER, ITEMS, model="m")


def test_no_request_meets_weights_with_other_features_than_their_own(tmp_path_factory):
    project = new_project(tmp_path_factory)
    definitions = (project.settings.root / "features" / "features.py").read_text()
    save(project, linear(1))
    write(project, m=model("m", ["item_double"], onnx='"m.onnx"'))
    project.release()
    token = create_token(Stores(project.settings).registry, project.settings, "reader", ["read"])
    seen, stop = set(), threading.Event()

    def ask():
        seen.add(score := client.predict({"price": 1}, model="m")["score"].item())
        return score

    def keep_asking():
        while not stop.wait(0.005):
            ask()

    with served(project) as server, fm.Client(server.url, token) as client:
        assert server.post(PATH, json={"request": {"price": 1}}).status_code == 401
        asking = threading.Thread(target=keep_asking)
        asking.start()
        try:
            write(project, features=definitions.replace("item.price * 2", "item.price * 10"))
            save(project, linear(7))
            report = project.release()
            assert (report.released, ask()) == (["item_double", "m"], 70)

            # This file runs on the ones that it is tried on, and on no request that the server has had.
            save(project, onnx_model("(int64[N] x) => (float[N] score)", "score = Gather(w, x)", w=np.ones(2, "f")))
            assert "failed the rollout's gate" in project.release().rejected["m"]
            project.rollback(release=report.release)
            assert ask() == 2
        finally:
            stop.set()
            asking.join()
    assert seen == {2, 70}
