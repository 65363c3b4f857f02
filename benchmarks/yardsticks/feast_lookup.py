"""Feast on Redis, looking up precomputed floats: less work than computing them.

usage: PYTHON feast_lookup.py WIDTHS ROWS [--precompute]
WIDTHS is the number of features in each view, as in 5,6,5,6. Prepares to look them all up for ROWS keys. Then, for each
number on standard input, it looks them up so many times and prints the median seconds. PYTHON has feast[redis], in an
environment of its own (it pins pandas 2); redis-server is on PATH.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, ValueType
from feast.types import Float64

SETTINGS = """project: yardstick
registry: registry.db
provider: local
online_store: {type: redis, connection_string: '127.0.0.1:PORT'}
entity_key_serialization_version: 3
"""


def prepare(root, port, widths, row_count, precompute):
    (root / "feature_store.yaml").write_text(SETTINGS.replace("PORT", port))
    entity = Entity(name="entity", join_keys=["id"], value_type=ValueType.INT64)
    views, frames = [], []
    for v, width in enumerate(widths):
        names = [f"f{v}_{i}" for i in range(width)]
        frames.append(
            pd.DataFrame(np.random.rand(row_count, width), columns=names).assign(
                id=range(row_count), ts=datetime.now(UTC)
            )
        )
        frames[v].to_parquet(root / f"v{v}.parquet")
        source = FileSource(name=f"s{v}", path=str(root / f"v{v}.parquet"), timestamp_field="ts")
        schema = [Field(name=name, dtype=Float64) for name in names]
        views.append(FeatureView(name=f"v{v}", entities=[entity], ttl=timedelta(days=9), schema=schema, source=source))
    store = FeatureStore(str(root))
    store.apply([entity, *views, FeatureService(name="all", features=views, precompute_online=precompute)])
    store = FeatureStore(str(root))
    for view, frame in zip(views, frames, strict=True):
        store.write_to_online_store(view.name, frame)
        if precompute and view is views[-1]:
            store.precompute_feature_service("all")
    service, rows = store.get_feature_service("all"), [{"id": n} for n in range(row_count)]
    assert store.get_online_features(service, rows).to_dict()["f0_3"] == frames[0]["f0_3"].tolist()
    return lambda: store.get_online_features(service, rows)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


answers, port = sys.stdout, free_port()
command = ["redis-server", "--port", port, "--bind", "127.0.0.1", "--save", ""]
with (
    redirect_stdout(sys.stderr),
    subprocess.Popen(command, stdout=subprocess.DEVNULL) as server,
    tempfile.TemporaryDirectory() as folder,
):
    try:
        time.sleep(1)
        widths = [int(width) for width in sys.argv[1].split(",")]
        look_up = prepare(Path(folder), port, widths, int(sys.argv[2]), "--precompute" in sys.argv)
        for line in sys.stdin:
            print(statistics.median(timeit.repeat(look_up, number=1, repeat=int(line))), file=answers, flush=True)
    finally:
        server.terminate()
