"""The route, which is looked up by two columns at once."""

import fulmen as fm

from sources import arrivals, departures, flight

departed = departures.lookup(origin=flight.origin, dest=flight.dest)
arrived = arrivals.lookup(origin=flight.origin, dest=flight.dest)

for window in ("1d", "7d", "30d"):
    fm.feature(lambda: arrived.within(window).mean("delay"), name=f"route_arrival_delay_{window}")


@fm.feature
def route_arrival_delay_std_30d():
    """How unpredictable the route has been over the last month."""
    return arrived.within("30d").std("delay")


@fm.feature
def route_worst_departure_delay_1d():
    """The longest delay of any flight that left in the last day."""
    return departed.within("1d").max("delay")


@fm.feature
def route_carriers_7d():
    """How many airlines flew it last week."""
    return departed.within("7d").n_unique("carrier")
