"""500 candidates by 200 ad-side features, 1,000 events an ad, alone and beside the 20,000 user-side features.

Every request has another user, time and order of candidates, and is timed up to its dense form.
"""

import random

import numpy as np

from benchmarks.feast_runner import feast_modes
from benchmarks.measure import show_target, show_times, side_by_side
from benchmarks.workload import request
from benchmarks.yardsticks.ads_limit import ADS, generate

AD_SIDE = """
import fulmen as fm
from ads_features import WINDOWS, ad_events, declare

ad = fm.candidate({"ad_id": int})
for window in WINDOWS:
    declare("ad", ad_events.lookup(ad_id=ad.ad_id), window)
"""
USERS = 500
ROUNDS, CALLS = 20, 10
ADS_ALONE, USER_ALONE, BOTH = "500 candidates x 200 features", "20,000 user-side features", "both in one request"


def run(workload):
    events = generate(USERS, 1000)
    engine = workload.make_project("ranking", events, ad_side=AD_SIDE).engine()
    orders = [random.Random(number).sample(range(ADS), ADS) for number in range(ROUNDS * CALLS)]
    candidates = [[{"ad_id": ad} for ad in order] for order in orders]

    def getter(features, with_candidates):
        def get(number):
            fields, at = request(number)
            user = {"user_id": fields["user_id"] % USERS}
            return engine.get(user, candidates[number] if with_candidates else None, at, features)

        return get

    getters = {ADS_ALONE: getter(["ad_*"], True), USER_ALONE: getter(["any_*", "c*"], False), BOTH: getter(None, True)}
    fields, at = request(1)
    by_ad = events.set_column(0, "user_id", events["ad_id"])
    for get in getters.values():
        result = get(1)
        names, matrix = np.array(result.names), result.to_numpy()
        is_ad = np.char.startswith(names, "ad_")
        workload.compare(events, fields["user_id"] % USERS, at, names[~is_ad], matrix[-1, ~is_ad])
        for row in range(0, len(matrix), 50):
            as_declared = [name.replace("ad_", "any_any_", 1) for name in names[is_ad]]
            workload.compare(by_ad, orders[1][row], at, as_declared, matrix[row, is_ad])

    contenders = {label: lambda number, get=get: get(number).to_dense() for label, get in getters.items()}
    with feast_modes([200], rows=ADS) as feast:
        seconds = side_by_side(contenders | feast, ROUNDS, CALLS, slow=feast)
    show_times(seconds)
    show_target(
        "both against the sum of the two", seconds[BOTH] / (seconds[ADS_ALONE] + seconds[USER_ALONE]), at_most=1.2
    )
    if feast:
        show_target("as fast as Feast's faster mode", min(map(seconds.get, feast)) / seconds[ADS_ALONE], at_least=30)
