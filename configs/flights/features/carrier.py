"""The airline, over the last hours, day and week."""

import fulmen as fm

from sources import arrivals, cancellations, departures, flight

departed = departures.lookup(carrier=flight.carrier)
arrived = arrivals.lookup(carrier=flight.carrier)
cancelled = cancellations.lookup(carrier=flight.carrier)

for window in ("3h", "1d", "7d"):
    fm.feature(lambda: departed.within(window).mean("delay"), name=f"carrier_departure_delay_{window}")


@fm.feature
def carrier_delay_trend():
    """Minutes by which the last three hours were worse than the last week."""
    return departed.within("3h").mean("delay") - departed.within("7d").mean("delay")


@fm.feature
def carrier_late_share_7d():
    """The share of last week's arrivals that were 15 minutes late or more."""
    week = arrived.within("7d")
    return week.where(arrivals.delay >= 15).count() / week.count()


@fm.feature
def carrier_cancelled_share_7d():
    """Of the flights that left or were given up last week, the share given up."""
    lost = cancelled.within("7d").count()
    return lost / (lost + departed.within("7d").count())
