"""Generated events for ads_features.py, and its 20,000 values from one hand-written pass.

The pass knows this one workload and skips the store, nulls and failures, so its time stands
in for the limit of a general engine. Run this file to print it. Needs numba and pyarrow.
"""

import math
import timeit
from datetime import UTC, datetime

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NOW = datetime(2026, 1, 1, tzinfo=UTC)
NOW_US = int(NOW.timestamp()) * 10**6
WINDOW_SECONDS = np.array([1, 6, 24, 72, 168, 336, 720, 2160]) * 3600.0
ADS = 500
LABELS = {
    "action": ["impression", "click", "purchase"],
    "category": [f"c{n}" for n in range(24)],
    "device": ["phone", "tablet", "desktop"],
}


def generate(users, per_user, seed=0):
    """Events spread evenly over the 90 days before NOW, in no order."""
    rng = np.random.default_rng(seed)
    n = users * per_user
    return pa.table(
        {
            "user_id": np.repeat(np.arange(users), per_user),
            "ad_id": rng.integers(0, ADS, n),
            "action": pa.array(LABELS["action"]).take(rng.choice(3, n, p=[0.85, 0.12, 0.03])),
            "category": pa.array(LABELS["category"]).take(rng.integers(0, 24, n)),
            "device": pa.array(LABELS["device"]).take(rng.integers(0, 3, n)),
            "price": rng.lognormal(0, 1, n),
            "dwell": rng.exponential(5, n),
            "ts": pa.array(NOW_US - rng.integers(1, 90 * 86400 * 10**6, n), pa.timestamp("us", "UTC")),
        }
    )


def limit_for(events, user, at_us=NOW_US):
    """A function of no arguments that computes the user's 20,000 values at NOW or later, NaN for null."""
    rows = events.filter(pc.field("user_id") == user).sort_by([("ts", "descending")])
    codes = [pc.index_in(rows[name], pa.array(labels)) for name, labels in LABELS.items()]
    columns = [c.to_numpy() for c in (*codes, rows["ad_id"], rows["price"], rows["dwell"])]
    age = (at_us - rows["ts"].cast(pa.int64()).to_numpy()) / 1e6
    scratch = np.zeros((100, 3, 8)), np.zeros((100, ADS), np.uint8), np.zeros(20_000)
    return lambda: single_pass(*columns, age, *scratch)


COUNT, SPEND, DWELL, DWELL2, PRICE_MAX, RECENCY, UNIQUE, DWELL_MIN = range(8)


@numba.njit(error_model="numpy")
def single_pass(action, category, device, ad, price, dwell, age, state, seen, out):
    state[:] = 0
    state[:, :, PRICE_MAX] = -np.inf
    state[:, :, RECENCY] = np.nan
    state[:, :, DWELL_MIN] = np.inf
    seen[:] = 0
    e = 0
    for w in range(8):
        while e < len(age) and age[e] <= WINDOW_SECONDS[w]:
            a, c, d = np.int64(action[e]), np.int64(category[e] + 1) * 4, np.int64(device[e] + 1)
            for s in (np.int64(0), d, c, c + d):
                state[s, a, COUNT] += 1
                state[s, a, SPEND] += price[e]
                state[s, a, DWELL] += dwell[e]
                state[s, a, DWELL2] += dwell[e] ** 2
                state[s, a, PRICE_MAX] = max(state[s, a, PRICE_MAX], price[e])
                if state[s, a, COUNT] == 1:
                    state[s, a, RECENCY] = age[e]
                if a == 1:
                    state[s, a, UNIQUE] += seen[s, ad[e]] == 0
                    seen[s, ad[e]] = 1
                    state[s, a, DWELL_MIN] = min(state[s, a, DWELL_MIN], dwell[e])
            e += 1
        for s in range(100):
            o = (s * 8 + w) * 25
            for a in range(3):
                n, total = state[s, a, COUNT], state[s, a, DWELL]
                out[o] = n
                out[o + 1] = state[s, a, SPEND]
                out[o + 2] = total / n
                out[o + 3] = state[s, a, PRICE_MAX] if n else np.nan
                out[o + 4] = math.sqrt((state[s, a, DWELL2] - total**2 / n) / (n - 1)) if n > 1 else np.nan
                out[o + 5] = state[s, a, RECENCY]
                o += 6
            shown, clicks = state[s, 0, COUNT], state[s, 1, COUNT]
            out[o] = clicks / shown if shown else np.nan
            out[o + 1] = state[s, 2, COUNT] / clicks if clicks else np.nan
            out[o + 2] = math.log1p(shown)
            out[o + 3] = math.log1p(state[s, 1, SPEND])
            out[o + 4] = clicks
            out[o + 5] = state[s, 1, UNIQUE]
            out[o + 6] = state[s, 1, DWELL_MIN] if clicks else np.nan
    for s in range(100):
        for w in range(8):
            out[(s * 8 + w) * 25 + 22] /= state[s, 1, COUNT]
    return out


if __name__ == "__main__":
    limit = limit_for(generate(1, 1000), 0)
    limit()
    print(f"{min(timeit.repeat(limit, number=100, repeat=20)) * 1e4:.1f} us per request, 1,000 events")
