"""The ads-20k workload: 100 segments x 8 windows x 25 features. The first 200 are ads-200."""

import fulmen as fm

ACTIONS = ["impression", "click", "purchase"]
WINDOWS = ["1h", "6h", "1d", "3d", "7d", "14d", "30d", "90d"]
CATEGORIES = [None, *(f"c{n}" for n in range(24))]
DEVICES = [None, "phone", "tablet", "desktop"]

ad_events = fm.events(
    "ad_events",
    {"user_id": int, "ad_id": int, "action": str, "category": str, "device": str, "price": float, "dwell": float},
    time="ts",
    keys=["user_id", "ad_id"],
)
request = fm.request({"user_id": int})


def declare(prefix, events, window):
    shown, clicks, purchases = (events.where(action=action).within(window) for action in ACTIONS)

    def add(name, build):
        fm.feature(build, name=f"{prefix}_{window}_{name}")

    for action, rows in zip(ACTIONS, (shown, clicks, purchases), strict=True):
        add(f"{action}_count", lambda: rows.count())
        add(f"{action}_spend", lambda: rows.sum("price"))
        add(f"{action}_dwell_mean", lambda: rows.mean("dwell"))
        add(f"{action}_price_max", lambda: rows.max("price"))
        add(f"{action}_dwell_std", lambda: rows.std("dwell"))
        add(f"{action}_recency", lambda: rows.seconds_since_last())
    add("ctr", lambda: clicks.count() / shown.count())
    add("cvr", lambda: purchases.count() / clicks.count())
    add("log_shown", lambda: shown.count().log1p())
    add("log_spend", lambda: clicks.sum("price").log1p())
    add("click_share", lambda: clicks.count() / events.where(action="click").within("90d").count())
    add("ads_clicked", lambda: clicks.n_unique("ad_id"))
    add("click_dwell_min", lambda: clicks.min("dwell"))


for category in CATEGORIES:
    for device in DEVICES:
        segment = ad_events.lookup(user_id=request.user_id)
        if category:
            segment = segment.where(category=category)
        if device:
            segment = segment.where(device=device)
        for window in WINDOWS:
            declare(f"{category or 'any'}_{device or 'any'}", segment, window)
