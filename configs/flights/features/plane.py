"""The aircraft: what it is, and how its last flights out of New York went."""

import fulmen as fm

from sources import arrivals, departures, flight, planes

plane = planes.lookup(tailnum=flight.tailnum)
departed = departures.lookup(tailnum=flight.tailnum)
arrived = arrivals.lookup(tailnum=flight.tailnum)


@fm.feature
def plane_manufacturer():
    """Who built it; null for a plane that is not in the register."""
    return plane.manufacturer


@fm.feature
def plane_seats():
    """How many seats it has."""
    return plane.seats


@fm.feature
def plane_age():
    """Its age in years, in 2013."""
    return 2013 - plane.year


@fm.feature
def plane_departures_7d():
    """How often it left New York in the last week."""
    return departed.within("7d").count()


@fm.feature
def plane_hours_since_departure():
    """Hours since it last left New York."""
    return departed.seconds_since_last() / 3600


@fm.feature
def plane_last_arrival_delay():
    """How late it last arrived, if that was within a day: delays carry over to the next flight."""
    return arrived.within("1d").last("delay")
