"""One request for 20,000 features over 1,000 events, store read included."""

from benchmarks.feast_runner import feast_modes
from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import request
from benchmarks.yardsticks.ads_limit import limit_for

ROUNDS, CALLS = 20, 500
FULMEN, LIMIT = "engine.get(...).to_numpy()", "the hand-written limit"


def run(workload):
    engine, limit = workload.engine, limit_for(workload.events, 0)
    requests = [request(number) for number in range(ROUNDS * CALLS)]

    def get(number):
        fields, at = requests[number]
        return engine.get(fields, at=at).to_numpy()

    for number in range(0, len(requests), CALLS):
        workload.check(number, engine.plan.names, get(number)[0])
    with feast_modes([200] * 100, rows=1) as feast:
        seconds = side_by_side({FULMEN: get, LIMIT: lambda _: limit()} | feast, ROUNDS, CALLS, slow=feast)
    show_times(seconds)
    show_target("against the limit", seconds[FULMEN] / seconds[LIMIT], at_most=4)
    if feast:
        show("as fast as Feast's faster mode", f"{min(map(seconds.get, feast)) / seconds[FULMEN]:,.0f}x")
