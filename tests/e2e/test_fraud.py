"""The fraud example, served and backfilled, against pandas."""

import numpy as np
import pandas as pd
import pytest

import fulmen as fm
from fulmen.platform.examples import TRAINING_ROWS, create_project

pytestmark = pytest.mark.slow

HOUR, DAY = pd.Timedelta(hours=1), pd.Timedelta(days=1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("fraud")
    files = create_project(root, "fraud")
    project = fm.Project(root)
    for source, paths in files.items():
        project.ingest(source, paths)
    assert project.release().rejected == {}
    return project


@pytest.fixture(scope="module")
def data(project):
    root = project.settings.root
    return [
        pd.read_parquet(root / file) for file in ("data/payments.parquet", "data/chargebacks.parquet", TRAINING_ROWS)
    ]


def km(start, end):
    lat1, lon1, lat2, lon2 = map(np.radians, (start.lat, start.lon, end.lat, end.lon))
    half_chord = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(half_chord))


def expected(row, versions, chargebacks):
    versions = versions[(versions.card == row.card) | (versions.merchant == row.merchant)]
    known = versions[versions.changed_at < row.ts].drop_duplicates("payment_id", keep="last")
    known = known[known.op != "d"].sort_values("ts", kind="stable")
    known = known.assign(age=row.ts - known.ts)
    month = known[(known.card == row.card) & (known.payment_id != row.payment_id) & (known.age <= 30 * DAY)]
    day = month[month.age <= DAY]
    speeds = (km(month.shift(), month) / (month.ts.diff() / HOUR)).replace(np.inf, np.nan)
    previous = month.tail(1)[["lat", "lon"]].mean()
    hours = (month.age / HOUR).min()
    settled = known[(known.merchant == row.merchant) & (known.age > 7 * DAY) & (known.age <= 37 * DAY)]
    reported = chargebacks.payment_id[chargebacks.reported_at < row.ts]
    values = {
        "payments_1h": sum(month.age <= HOUR) + 1,
        "payments_1d": len(day) + 1,
        "spend_1d": day.amount.sum() + row.amount,
        "amount_to_median_30d": row.amount / month.amount.median(),
        "seconds_since_previous": hours * 3600,
        "km_from_previous": km(previous, row),
        "kmh_from_previous": km(previous, row) / hours,
        "top_kmh_7d": speeds[month.age <= 7 * DAY].max(),
        "merchant_chargeback_rate": settled.payment_id.isin(reported).mean(),
    }
    return {name: None if pd.isna(value) else value for name, value in values.items()}


def test_served_and_backfilled_values_are_those_of_pandas(project, data):
    versions, chargebacks, payments = data

    def scored_again(payment_ids, times):
        """Each of these payments as a new one, a second before and a second after its time."""
        rows = payments.set_index("payment_id").loc[payment_ids].assign(payment_id="new", ts=times.array)
        return [rows.assign(ts=rows.ts + pd.Timedelta(seconds=step)) for step in (-1, 1)]

    corrections, deletes = (versions[versions.op == op].tail(5) for op in "ud")
    late = chargebacks.tail(5)
    rows = pd.concat(
        [
            payments.iloc[::400],
            payments[payments.payment_id.isin(chargebacks.payment_id)].tail(10),
            payments.tail(3).assign(ts=payments.ts + pd.Timedelta(seconds=1)),
            *scored_again(corrections.payment_id, corrections.changed_at),
            *scored_again(deletes.payment_id, deletes.changed_at),
            *scored_again(late.payment_id, late.reported_at),
        ],
        ignore_index=True,
    )
    engine, backfilled = project.engine(), project.backfill(rows, time="ts").to_pylist()
    for row, found in zip(rows.itertuples(index=False), backfilled, strict=True):
        wanted = expected(row, versions, chargebacks)
        assert engine.get(row._asdict(), at=row.ts).to_dict() == pytest.approx(wanted)
        assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    before, after = pd.DataFrame(backfilled[-30:]).groupby(np.arange(30) // 5 % 2)
    changed = before[1].reset_index() != after[1].reset_index()
    assert changed.spend_1d[:5].any()
    assert changed.payments_1d[5:10].any()
    assert changed.merchant_chargeback_rate[10:].any()


def test_the_label_is_null_until_it_can_be_known(project, data):
    _, chargebacks, payments = data
    labels = project.backfill(payments, time="ts", features=["charged_back"]).to_pandas().charged_back
    is_known = payments.ts + 21 * DAY <= chargebacks.disputed_at.max()
    assert labels.notna().equals(is_known)
    assert list(labels[is_known]) == list(payments.payment_id[is_known].isin(chargebacks.payment_id))
    assert 0.01 < labels[is_known].mean() < 0.05
