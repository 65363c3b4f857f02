"""How this payment compares with the card's earlier ones."""

import fulmen as fm

from sources import payment, payments

# The payment being scored may have been ingested already, or not yet. Leaving it out gives the same values either way.
earlier = payments.lookup(card=payment.card).where(payments.payment_id != payment.payment_id).within("30d")

for window in ("1h", "1d"):
    fm.feature(lambda: earlier.within(window).count() + 1, name=f"payments_{window}", description="With this one.")


@fm.feature
def spend_1d():
    """The card's spend in the last day, with this payment. A correction or a delete counts from when it was made."""
    return earlier.within("1d").sum("amount") + payment.amount


@fm.feature
def amount_to_median_30d():
    """How many times the card's usual amount this is."""
    return payment.amount / earlier.median("amount")


@fm.feature
def seconds_since_previous():
    """Null if the card has not paid for 30 days."""
    return earlier.seconds_since_last()


@fm.feature
def km_from_previous():
    """The distance from the place of the previous payment."""
    return fm.haversine(earlier.last("lat"), earlier.last("lon"), payment.lat, payment.lon)


@fm.feature
def kmh_from_previous():
    """How fast the card must have travelled to get here."""
    return km_from_previous() / (seconds_since_previous() / 3600)


@fm.feature
def top_kmh_7d():
    """The highest speed between two successive earlier payments, in the last week."""
    km = fm.haversine(earlier.previous("lat"), earlier.previous("lon"), payments.lat, payments.lon)
    return earlier.within("7d").max(km / ((payments.ts - earlier.previous("ts")) / 3600))
