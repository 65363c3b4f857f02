"""Generated data for the ads example: no real person, ad or click is in it."""

import numpy as np
import pandas as pd

_USERS = 1000
_ADS = 200
_ADVERTISERS = 20
_IMPRESSIONS = 200_000
_HISTORY = pd.Timedelta(days=30)
_LONGEST_CLICK_SECONDS = 60
_CATEGORIES = np.array(["books", "cars", "fashion", "food", "games", "travel"])
_FAVOURITE_LIFT = 3


def tables() -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Each source's rows, and the training rows. Always the same draw, laid over the 30 days up to now."""
    random = np.random.default_rng(0)
    start = pd.Timestamp.now("UTC").floor("min") - _HISTORY
    ads = pd.DataFrame(
        {
            "ad_id": np.arange(_ADS),
            "advertiser": [f"advertiser_{number}" for number in random.integers(_ADVERTISERS, size=_ADS)],
            "category": random.choice(_CATEGORIES, _ADS),
            "updated_at": start,
        }
    )
    user = random.integers(_USERS, size=_IMPRESSIONS)
    ad = random.integers(_ADS, size=_IMPRESSIONS)
    seconds = np.sort(random.integers(1, int(_HISTORY.total_seconds()) - _LONGEST_CLICK_SECONDS, size=_IMPRESSIONS))
    shown = pd.DataFrame(
        {
            "user_id": user,
            "ad_id": ad,
            "category": ads.category.to_numpy()[ad],
            "ts": start + pd.to_timedelta(seconds, unit="s"),
        }
    )

    # Some users click more, some ads draw more, and each user has a favourite category: something for a model to find.
    chance = random.beta(2, 40, _USERS)[user] * random.uniform(0.5, 1.5, _ADS)[ad]
    chance[shown.category == random.choice(_CATEGORIES, _USERS)[user]] *= _FAVOURITE_LIFT
    clicked = random.random(_IMPRESSIONS) < chance
    clicks = shown.assign(
        action="click",
        ts=shown.ts + pd.to_timedelta(random.integers(1, _LONGEST_CLICK_SECONDS, size=_IMPRESSIONS), unit="s"),
        price=random.lognormal(-0.5, 0.6, _IMPRESSIONS).round(2),
    )
    events = pd.concat([shown.assign(action="impression"), clicks[clicked]]).sort_values("ts", kind="stable")
    return {"ad_events": events, "ads": ads}, shown.assign(clicked=clicked)
