"""Callers that take turns with their own lists of 2,000 features, drawn at random from ads-20k."""

import numpy as np

from benchmarks.measure import show_target, show_times, side_by_side
from benchmarks.workload import request
from fulmen.planner.plan import Plan
from fulmen.platform.engine import Engine

FEW, MANY, FEATURES = 30, 50, 2000
ROUNDS = 10
#: A multiple of both counts, so that every list is asked for equally often.
CALLS = 150


def _caller(workload, count):
    """Has a plan of its own, so that the two sides share no programs."""
    engine, rng = Engine(Plan(workload.engine.plan.configs), workload.engine.store), np.random.default_rng(count)
    lists = [rng.choice(engine.plan.names, FEATURES, replace=False).tolist() for _ in range(count)]

    def get(number):
        fields, at = request(number)
        return engine.get(fields, at=at, features=lists[number % count]).to_numpy()[0]

    for number in range(CALLS * ROUNDS, CALLS * ROUNDS + count):
        workload.check(number, lists[number % count], get(number))
    return get


def run(workload):
    few, many = (f"{count} lists of {FEATURES:,} features in turn" for count in (FEW, MANY))
    seconds = side_by_side({few: _caller(workload, FEW), many: _caller(workload, MANY)}, ROUNDS, CALLS)
    show_times(seconds)
    show_target(f"{MANY} lists against {FEW}", seconds[many] / seconds[few], at_most=1.2)
