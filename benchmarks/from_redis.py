"""One request for 20,000 features over 1,000 events, read from Redis on loopback, against Feast on Redis."""

import time
from functools import partial

from benchmarks.feast_runner import feast_modes
from benchmarks.measure import duration, show, show_target, show_times, side_by_side
from benchmarks.workload import request
from fulmen.platform.stores import Stores
from tests.support.backends import MissingServerError, Redis, RedisCluster

ROUNDS, CALLS = 20, 250
REDIS, CLUSTER, LMDB = "Fulmen on Redis", "Fulmen on a Redis Cluster of three", "Fulmen on LMDB"


def engine_on(server, workload):
    """The project's registry and log, and an online store that is built from that log."""
    stores = Stores(workload.project.settings.model_copy(update={"online_url": server.new_url()}))
    with stores.registry.read() as registry:
        sources = registry.sources()
    start = time.perf_counter()
    stores.online.catch_up(stores.log, sources.values())
    seconds = time.perf_counter() - start
    used = sum(node.client.info("memory")["used_memory_dataset"] for node in server.nodes)
    rows = len(workload.events)
    show(f"{type(server).__name__}: {rows:,} rows from the log", f"{duration(seconds)}, {used / rows:.1f} bytes a row")
    engine = stores.engine(previous=workload.engine)
    engine.warm()
    return engine


def run(workload):
    try:
        single, cluster = Redis(), RedisCluster()
    except MissingServerError as error:
        show("Redis", f"not measured: {error}")
        return
    requests = [request(number) for number in range(ROUNDS * CALLS)]

    def get(engine, number):
        fields, at = requests[number]
        return engine.get(fields, at=at).to_numpy()

    with single, cluster:
        engines = {REDIS: engine_on(single, workload), CLUSTER: engine_on(cluster, workload), LMDB: workload.engine}
        for engine in engines.values():
            for number in range(0, len(requests), CALLS):
                workload.check(number, sorted(workload.declared), get(engine, number)[0])
        contenders = {name: partial(get, engine) for name, engine in engines.items()}
        with feast_modes([200] * 100, rows=1) as feast:
            seconds = side_by_side(contenders | feast, ROUNDS, CALLS, slow=feast)
    show_times(seconds)
    if feast:
        faster = min(map(seconds.get, feast))
        show_target("from Redis, as fast as Feast's faster mode", faster / seconds[REDIS], at_least=150)
