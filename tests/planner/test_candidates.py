import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.platform.fields import read_candidates
from fulmen.serve.encoding import decode_dense, encode_dense
from fulmen.serve.schemas import Query
from fulmen.serve.service import compute
from tests.support.api import new_project, served
from tests.support.harness import FAILED, Workbench, outcomes, run_batch, second

AT = second(100)
request = fm.request({"user": int})
ad = fm.candidate({"ad": int, "category": str, "bid": int})
ADS = [
    {"ad": 1, "category": "cars", "bid": 2},
    {"ad": 2, "category": "books", "bid": 4},
    {"ad": 1, "category": "cars", "bid": 9},
    {"ad": 404, "category": None, "bid": 0},
]


class Shop:
    def __init__(self, path):
        self.bench = bench = Workbench(path)
        columns = {"user": int, "category": str, "price": int, "advertiser": str}
        self.clicks = bench.declare(fm.events, "clicks", columns, "ts", ["user", "advertiser"])
        self.ads = bench.declare(fm.table, "ads", {"ad": int, "advertiser": str}, "ad")
        rows = [(7, "cars", 1, "acme"), (7, "books", 3, "acme"), (7, "cars", 5, "zeta"), (7, None, 7, "acme")]
        bench.ingest("clicks", [dict(zip(columns, row, strict=True), ts=second(n)) for n, row in enumerate(rows)])
        bench.ingest("ads", [{"ad": 1, "advertiser": "acme"}, {"ad": 2, "advertiser": "zeta"}])
        self.history = self.clicks.lookup(user=request.user)
        advertiser = self.ads.lookup(ad=ad.ad).advertiser
        self.engine = bench.engine(
            {
                "advertiser": advertiser,
                "advertiser_clicks": self.clicks.lookup(advertiser=advertiser).count(),
                "category_spend": self.history.where(category=ad.category).sum("price"),
                "dearer": self.history.where(self.clicks.price > ad.bid).count(),
                "share": self.history.where(category=ad.category).count() / self.history.count(),
                "user_clicks": self.history.count(),
            }
        )


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


EXPECTED = {
    "advertiser": ["acme", "zeta", "acme", None],
    "advertiser_clicks": [3, 1, 3, 0],
    "category_spend": [6, 3, 6, 0],
    "dearer": [3, 2, 0, 4],
    "share": [0.5, 0.25, 0.5, 0.0],
    "user_clicks": 4,
}


@pytest.mark.parametrize(
    "candidates", [ADS, pa.Table.from_pylist(ADS), pd.DataFrame(ADS)], ids=["dicts", "arrow", "pandas"]
)
def test_a_feature_has_a_value_for_each_candidate_only_if_it_varies(shop, candidates):
    result = shop.engine.get({"user": 7}, candidates, at=AT)
    assert result.to_dict() == EXPECTED
    assert result.to_arrow().to_pydict() == EXPECTED | {"user_clicks": [4] * 4}
    assert result.errors == {}


def test_numpy_has_a_row_for_each_candidate(shop):
    result = shop.engine.get({"user": 7}, ADS, at=AT, features=["dearer", "user_clicks", "share"])
    np.testing.assert_array_equal(result.to_numpy(), [[3, 4, 0.5], [2, 4, 0.25], [0, 4, 0.5], [4, 4, 0]])
    assert result.ready.tolist() == [[True] * 3] * 4
    assert shop.engine.get({"user": 7}, ADS, at=AT, features=["user_clicks"]).to_numpy().tolist() == [[4]] * 4
    assert shop.engine.get({"user": 7}, ADS, at=AT, features=["dearer"]).to_numpy().tolist() == [[3], [2], [0], [4]]


def test_one_candidate_may_stand_in_the_request(shop):
    alone = {name: values[1] if isinstance(values, list) else values for name, values in EXPECTED.items()}
    assert shop.engine.get({"user": 7, **ADS[1]}, at=AT).to_dict() == alone
    query = Query(request={"user": 7, **ADS[1]}, candidates=[], at=AT.isoformat())
    assert compute(shop.engine, query).to_dict() == alone
    assert shop.engine.get({"user": 7}, ADS[1:2], at=AT).to_dict()["dearer"] == [2]


def test_no_candidates_give_no_rows(shop):
    result = shop.engine.get({"user": 7, "category": "cars"}, [], at=AT)
    assert result.to_dict() == {name: [] for name in EXPECTED} | {"user_clicks": 4}
    assert result.to_arrow().shape == result.ready.shape == (0, 6)


@pytest.mark.parametrize("candidates", [ADS, ADS[:1], [], None])
def test_the_dense_form_sends_the_requests_values_once(shop, candidates):
    result = shop.engine.get({"user": 7} | (ADS[0] if candidates is None else {}), candidates, at=AT)
    answer = decode_dense(encode_dense(result, shop.engine.plan.select()))
    assert answer.to_dict() == result.to_dict()
    assert answer.lists["int"].to_pylist() == [[4]]


def test_one_candidates_failure_leaves_the_others_ready(shop):
    engine = shop.bench.engine(
        {
            "power": ad.bid**62,
            "spend": shop.history.where(category=ad.category).sum("price"),
            "user_clicks": shop.history.count(),
        }
    )
    result = engine.get({"user": 7}, [{"bid": 2, "category": "cars"}, {"bid": 3, "category": None}, {"bid": 1}], at=AT)
    assert outcomes(result) == [
        {"power": 2**62, "spend": 6, "user_clicks": 4},
        {"power": FAILED, "spend": 0, "user_clicks": 4},
        {"power": 1, "spend": FAILED, "user_clicks": 4},
    ]
    assert "overflow" in result.errors["power"]
    assert '"category"' in result.errors["spend"]


def test_each_depth_is_one_read_with_each_key_once(shop):
    calls = []

    class Recording:
        def read(self, fetches):
            calls.append(sorted((fetch.lookup.source, len(fetch.keys)) for fetch in fetches))
            return reader.read(fetches)

    program = shop.engine.plan.select()
    values = {field: 7 for field in program.fields if field.name == "user"}
    with shop.bench.store.snapshot() as reader:
        result = program.run_one(values, 10**8, Recording(), read_candidates(ADS * 50, program.fields, {}))
    assert result.to_dict()["advertiser_clicks"] == EXPECTED["advertiser_clicks"] * 50
    assert calls == [[("ads", 3), ("clicks", 1)], [("clicks", 2)]]


def test_only_what_varies_runs_for_each_candidate(shop):
    program = shop.engine.plan.select(["share"])
    steps = [(label, each) for step, each in program.steps for label, _ in step.describe()]
    assert steps.count(("clicks: count()", False)) == steps.count(("clicks: count()", True)) == 1
    assert ("clicks: group by a column and gather", True) in steps


def test_a_backfill_row_is_a_request_with_one_candidate(shop):
    program = shop.engine.plan.select()
    rows = [{"user": 7, **candidate} for candidate in ADS]
    backfilled = run_batch(program, rows, [AT] * 4, shop.bench.log_reader(program))
    assert outcomes(backfilled) == outcomes(shop.engine.get({"user": 7}, ADS, at=AT))


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ([{"ad": 1}, {"ad": "two"}], r'"ad" of candidates\[1\]'),
        ([{"ad": 1}, {"ad": True}], r'"ad" of candidates\[1\]'),
        ([1, 2], "a list of dicts"),
        ({"ad": 1}, "a list of dicts"),
    ],
)
def test_bad_candidates_are_refused(shop, candidates, message):
    with pytest.raises(fm.InputError, match=message):
        shop.engine.get({"user": 7}, candidates)


MISPLACED = "is a field of the request, and was given in candidates"


@pytest.mark.parametrize("form", [list, pd.DataFrame, pa.Table.from_pylist])
@pytest.mark.parametrize("fields", [{"user": 7}, {}])
def test_a_request_field_is_refused_in_candidates(shop, form, fields):
    candidates = form([{"category": "cars", "user": 8}])
    with pytest.raises(fm.InputError, match=f'"user" {MISPLACED}'):
        shop.engine.get(fields, candidates)
    with pytest.raises(fm.InputError, match=f'"user" {MISPLACED}'):
        fm.testing.value(request.user + ad.bid, fields, candidates=candidates)
    # Like any other column that the selected features do not read, it is then left alone.
    assert shop.engine.get(fields, candidates, features=["advertiser"]).names == ["advertiser"]


@pytest.mark.parametrize("form", [list, pd.DataFrame, pa.Table.from_pylist])
def test_candidates_may_repeat_the_requests_own_value(shop, form):
    plain = [{"category": "cars"}, {"category": "toys"}]

    def get(*users):
        candidates = form([ad | {"user": user} for ad, user in zip(plain, users, strict=True)])
        return shop.engine.get({"user": 7}, candidates, at="2030-01-01").to_dict()

    assert get(7, 7) == get("7", "7") == shop.engine.get({"user": 7}, plain, at="2030-01-01").to_dict()
    for users in [(7, 8), (7, None), ("7", "seven")]:
        with pytest.raises(fm.InputError, match=f'"user" {MISPLACED}'):
            get(*users)


def test_a_server_refuses_a_request_field_in_any_candidate(tmp_path_factory):
    asked = {"request": {"user_id": 7}, "candidates": [{"action": "a"}, {"action": "b", "user_id": 8}]}
    with served(new_project(tmp_path_factory)) as server, fm.Client(server.url) as client:
        response = server.post("/v1/features", json=asked)
        assert (response.status_code, MISPLACED in response.text) == (422, True)
        with pytest.raises(fm.InputError, match=MISPLACED):
            client.get(**asked)
