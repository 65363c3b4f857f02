"""Generated data for the fraud example: no real person, card or payment is in it."""

import numpy as np
import pandas as pd

_CARDS = 200
_MERCHANTS = 60
_PAYMENTS = 10_000
_THEFTS = 80
_PAYMENTS_OF_A_THEFT = 4
_HISTORY = pd.Timedelta(days=90)
#: The latitudes and longitudes of Paris, London, Berlin, Madrid and Rome.
_CITIES = np.array([(48.86, 2.35), (51.51, -0.13), (52.52, 13.40), (40.42, -3.70), (41.90, 12.50)])
#: Thieves pay at the first merchants, of which each city has two.
_CARELESS_MERCHANTS = 2 * len(_CITIES)

_SHARE_CORRECTED = 0.05
_SHARE_DELETED = 0.02
_CHANCE_OF_DISPUTE_IF_STOLEN = 0.9
_CHANCE_OF_DISPUTE_OTHERWISE = 0.003


def tables() -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Each source's rows, and the training rows. Always the same draw, laid over the 90 days up to now."""
    random = np.random.default_rng(0)
    now = pd.Timestamp.now("UTC").floor("min")
    payments = _payments(now - _HISTORY, random)
    is_stolen = payments.pop("is_stolen")

    def days_after(times: pd.Series, least: float, most: float) -> pd.Series:
        return times + pd.to_timedelta(random.uniform(least, most, len(times)), unit="D").round("s")

    fate = random.random(len(payments))
    is_corrected, is_deleted = fate < _SHARE_CORRECTED, fate > 1 - _SHARE_DELETED
    changed = payments.assign(changed_at=days_after(payments.ts, 0.01, 2))
    versions = pd.concat(
        [
            payments.assign(op="c", changed_at=payments.ts),
            changed[is_corrected].assign(op="u", amount=(payments.amount * 1.15).round(2)),
            changed[is_deleted].assign(op="d"),
        ]
    )
    chance = np.where(is_stolen, _CHANCE_OF_DISPUTE_IF_STOLEN, _CHANCE_OF_DISPUTE_OTHERWISE)
    disputed = payments[(random.random(len(payments)) < chance) & ~is_deleted]
    chargebacks = disputed[["payment_id"]].assign(disputed_at=days_after(disputed.ts, 2, 20))
    chargebacks["reported_at"] = days_after(chargebacks.disputed_at, 1, 5)
    sources = {
        "payments": versions[versions.changed_at < now].sort_values("changed_at", kind="stable"),
        "chargebacks": chargebacks[chargebacks.reported_at < now].sort_values("reported_at", kind="stable"),
    }
    return sources, payments


def _payments(start: pd.Timestamp, random: np.random.Generator) -> pd.DataFrame:
    """In time order. An owner pays in the card's own city. A thief pays more, anywhere, a few times within an hour."""
    cities, seconds = len(_CITIES), int(_HISTORY.total_seconds())
    card = random.integers(_CARDS, size=_PAYMENTS)
    honest = {
        "card": card,
        "merchant": random.integers(_MERCHANTS // cities, size=_PAYMENTS) * cities + card % cities,
        "amount": random.lognormal(3, 0.8, _PAYMENTS),
        "ts": random.integers(seconds, size=_PAYMENTS),
        "is_stolen": False,
    }
    theft = np.arange(_THEFTS).repeat(_PAYMENTS_OF_A_THEFT)
    stolen = {
        "card": random.integers(_CARDS, size=_THEFTS)[theft],
        "merchant": random.integers(_CARELESS_MERCHANTS, size=len(theft)),
        "amount": random.lognormal(4.5, 0.8, len(theft)),
        "ts": random.integers(seconds - 3600, size=_THEFTS)[theft] + random.integers(3600, size=len(theft)),
        "is_stolen": True,
    }
    rows = pd.concat([pd.DataFrame(honest), pd.DataFrame(stolen)]).sort_values("ts", kind="stable", ignore_index=True)
    places = _CITIES[np.arange(_MERCHANTS) % cities] + random.normal(0, 0.03, (_MERCHANTS, 2))
    rows[["lat", "lon"]] = places.round(4)[rows.merchant]
    rows.insert(0, "payment_id", [f"p{number}" for number in rows.index])
    return rows.assign(amount=rows.amount.round(2), ts=start + pd.to_timedelta(rows.ts, unit="s"))
