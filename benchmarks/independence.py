"""Features compiled alone and merged at start-up, against the same features compiled as one graph."""

import time

import numpy as np

from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import request
from fulmen.operators.node import in_order
from fulmen.planner.plan import Plan
from fulmen.platform.engine import Engine
from fulmen.platform.stores import Stores

MERGED, TOGETHER, ALONE = "CPU time, merged from 20,000 configs", "CPU time, one graph", "CPU time, every feature alone"


def _node_ids(plan):
    return {node.id for node in in_order(config.output for config in plan.configs.values())}


def _getter(engines):
    def get(number):
        fields, at = request(number)
        return [engine.get(fields, at=at).to_numpy() for engine in engines]

    return get


def run(workload):
    store = Stores(workload.project.settings).online
    merged = workload.engine
    # Straight from authoring: these graphs were never cut into configs.
    together = Engine(Plan(workload.declared), store)
    assert _node_ids(merged.plan) == _node_ids(together.plan)
    show("nodes in the configs", f"{merged.plan.nodes_before_merge:,}")
    show("nodes merged, the very same as in one graph", f"{merged.plan.node_count:,}")

    alone = [Engine(Plan({name: config}), store) for name, config in merged.plan.configs.items()]
    contenders = {MERGED: _getter([merged]), TOGETHER: _getter([together]), ALONE: _getter(alone)}
    for get in contenders.values():
        workload.check(1, merged.plan.names, np.hstack(get(1))[0])
    slow = {ALONE: contenders.pop(ALONE)}
    seconds = side_by_side(contenders, 100, 100, time.thread_time) | side_by_side(slow, 1, 3, time.thread_time)
    show_times(seconds)
    show_target("merged against one graph", seconds[MERGED] / seconds[TOGETHER], at_most=1.05)
    show("alone against merged", f"{seconds[ALONE] / seconds[MERGED]:,.0f}x")
