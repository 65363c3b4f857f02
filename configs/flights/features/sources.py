"""What is known about New York's flights of 2013, and from when. The data is nycflights13 (CC0).

Each row carries the time at which it became known, not the time in the timetable. A flight due at 9:00 that left
at 11:00 tells a request at 10:00 nothing.
"""

import fulmen as fm

FLIGHT = {"tailnum": str, "carrier": str, "origin": str, "dest": str}
ROUTE = ("origin", "dest")

# The flight that is being asked about.
flight = fm.request(FLIGHT)

# Delays are in minutes, and negative when early.
departures = fm.events(
    "departures",
    {**FLIGHT, "delay": int},
    time="departed_at",
    keys=["tailnum", "carrier", "origin", ROUTE],
)
arrivals = fm.events(
    "arrivals",
    {**FLIGHT, "delay": int},
    time="arrived_at",
    keys=["tailnum", "carrier", ROUTE],
)

# The data does not say when a flight was cancelled, so it counts once it is a day overdue.
cancellations = fm.events("cancellations", FLIGHT, time="known_at", keys=["carrier"])

# One row an hour at each airport, known once that hour is over.
weather = fm.events(
    "weather",
    {"origin": str, "temp": float, "wind_speed": float, "precip": float, "visib": float},
    time="known_at",
    keys=["origin"],
)

planes = fm.table("planes", {"tailnum": str, "year": int, "manufacturer": str, "seats": int}, key="tailnum")
