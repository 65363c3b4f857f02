"""The airport of departure: its weather, its queue and its clock."""

import fulmen as fm

from sources import departures, flight, weather

observed = weather.lookup(origin=flight.origin)
# A station sometimes misses an hour. A report older than this says little, so the features are null instead.
recent = observed.within("3h")


@fm.feature
def weather_wind_speed():
    """In miles an hour."""
    return recent.last("wind_speed")


@fm.feature
def weather_visibility():
    """In miles."""
    return recent.last("visib")


@fm.feature
def weather_freezing():
    """Whether planes may need de-icing."""
    return recent.last("temp") <= 32


@fm.feature
def weather_precipitation_6h():
    """Inches of rain and snow in the last six hours."""
    return observed.within("6h").sum("precip")


@fm.feature
def airport_departure_delay_1h():
    """The mean delay of the flights that left in the last hour."""
    return departures.lookup(origin=flight.origin).within("1h").mean("delay")


@fm.feature
def airport_hour():
    """The hour on New York's clocks: delays build up through the day."""
    return fm.now().dt.hour(tz="America/New_York")
