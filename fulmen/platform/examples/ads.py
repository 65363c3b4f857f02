"""Generated data for the ads example: no real person, ad or click is in it."""

import numpy as np
import pandas as pd

_USERS = 1000
_ADS = 200
_ADVERTISERS = 20
_IMPRESSIONS = 200_000
_HISTORY = pd.Timedelta(days=30)
_LONGEST_CLICK_SECONDS = 60
_MEAN_SESSION_IMPRESSIONS = 5
_LONGEST_PAUSE_SECONDS = 180
_CATEGORIES = np.array(["books", "cars", "fashion", "food", "games", "travel"])
_COUNTRIES = np.array(["BR", "DE", "JP", "US"])

# What multiplies the chance of a click.
_FAVOURITE_CATEGORY = 3
_SAME_COUNTRY = 1.5
_EACH_STAR = 1.2
_EACH_EARLIER_SHOWING = 0.7
_EACH_EARLIER_AD_OF_THE_SESSION = 0.9


def tables() -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Each source's rows, and the training rows. Always the same draw, laid over the 30 days up to now."""
    random = np.random.default_rng(0)
    start = pd.Timestamp.now("UTC").floor("min") - _HISTORY
    users = pd.DataFrame({"user_id": np.arange(_USERS), "country": random.choice(_COUNTRIES, _USERS)})
    advertisers = pd.DataFrame(
        {
            "advertiser": [f"advertiser_{number}" for number in range(_ADVERTISERS)],
            "country": random.choice(_COUNTRIES, _ADVERTISERS),
            "rating": random.uniform(1, 5, _ADVERTISERS).round(1),
        }
    )
    ads = pd.DataFrame(
        {
            "ad_id": np.arange(_ADS),
            "advertiser": random.choice(advertisers.advertiser.to_numpy(), _ADS),
            "category": random.choice(_CATEGORIES, _ADS),
            "updated_at": start,
        }
    )
    shown = _sessions(start, random)
    impressions = shown.join(ads[["advertiser", "category"]], on="ad_id").assign(action="impression")
    clicked = random.random(_IMPRESSIONS) < _chance_of_click(impressions, users, advertisers, random)
    clicks = impressions.assign(
        action="click",
        ts=shown.ts + pd.to_timedelta(random.integers(1, _LONGEST_CLICK_SECONDS, size=_IMPRESSIONS), unit="s"),
        price=random.lognormal(-0.5, 0.6, _IMPRESSIONS).round(2),
    )
    events = pd.concat([impressions, clicks[clicked]]).sort_values("ts", kind="stable")
    events = events.drop(columns=["category", "session"])
    training_rows = shown.drop(columns="session").assign(clicked=clicked)
    return {"ad_events": events, "ads": ads, "advertisers": advertisers, "users": users}, training_rows


def _sessions(start: pd.Timestamp, random: np.random.Generator) -> pd.DataFrame:
    """The impressions in time order. In a session, one user sees a few ads with short pauses between them."""
    session = np.cumsum(random.random(_IMPRESSIONS) < 1 / _MEAN_SESSION_IMPRESSIONS)
    count = session[-1] + 1
    pauses = pd.Series(random.integers(1, _LONGEST_PAUSE_SECONDS, size=_IMPRESSIONS))
    elapsed = pauses.groupby(session).cumsum()
    latest_start = int(_HISTORY.total_seconds()) - elapsed.max() - _LONGEST_CLICK_SECONDS
    shown = pd.DataFrame(
        {
            "user_id": random.integers(_USERS, size=count)[session],
            "ad_id": random.integers(_ADS, size=_IMPRESSIONS),
            "ts": start + pd.to_timedelta(random.integers(latest_start, size=count)[session] + elapsed, unit="s"),
            "session": session,
        }
    )
    return shown.sort_values("ts", kind="stable", ignore_index=True)


def _chance_of_click(
    shown: pd.DataFrame, users: pd.DataFrame, advertisers: pd.DataFrame, random: np.random.Generator
) -> pd.Series:
    """The signal for a model to find. A user's eagerness and favourite, and an ad's appeal, show only in the clicks."""
    user, ad = shown.user_id.to_numpy(), shown.ad_id.to_numpy()
    company = advertisers.set_index("advertiser").loc[shown.advertiser]
    eagerness, appeal = random.beta(2, 40, _USERS)[user], random.uniform(0.5, 1.5, _ADS)[ad]
    is_favourite = shown.category.to_numpy() == random.choice(_CATEGORIES, _USERS)[user]
    is_local = company.country.to_numpy() == users.country.to_numpy()[user]
    return (
        eagerness
        * appeal
        * _FAVOURITE_CATEGORY**is_favourite
        * _SAME_COUNTRY**is_local
        * _EACH_STAR ** (company.rating.to_numpy() - 3)
        * _EACH_EARLIER_SHOWING ** shown.groupby(["user_id", "ad_id"]).cumcount()
        * _EACH_EARLIER_AD_OF_THE_SESSION ** shown.groupby("session").cumcount()
    )
