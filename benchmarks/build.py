"""Building the plan from configs: parsing, checking IDs, merging and laying out the steps."""

import orjson

from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import DEFINITIONS
from fulmen.planner.plan import build_plan
from fulmen.platform.authoring.declarations import FeatureDeclared, collecting

COPIES = 10


def _configs(copy):
    """ads-20k over actions of its own, so that ten copies have nearly ten times the nodes."""
    source = DEFINITIONS.read_text().replace("action=action", f"action=action + '{copy}'")
    source = source.replace('action="click"', f'action="click{copy}"')
    with collecting() as declared:
        exec(compile(source, str(DEFINITIONS), "exec"), {})
    return {f"{copy}_{entry.name}": entry.config.to_json() for entry in declared if isinstance(entry, FeatureDeclared)}


def _measure(configs, rounds):
    nodes = []

    def parse(_):
        for text in configs.values():
            orjson.loads(text)

    def build(_):
        program = build_plan(configs).select()
        assert len(program.names) == len(configs)
        nodes.append(program.node_count)

    seconds = side_by_side({"parse": parse, "build": build}, rounds, 1)
    show_times(
        {
            f"{len(configs):,} configs: parsing their JSON with orjson": seconds["parse"],
            f"{len(configs):,} configs: building the plan, {nodes[0]:,} nodes": seconds["build"],
        }
    )
    show_target("building against parsing", seconds["build"] / seconds["parse"], at_most=10)
    return seconds["build"]


def run(workload):
    small = _measure({name: config.to_json() for name, config in workload.declared.items()}, rounds=5)
    large = _measure({name: text for copy in range(COPIES) for name, text in _configs(copy).items()}, rounds=3)
    show(f"{COPIES} times the configs", f"{large / small:.1f}x the time")
