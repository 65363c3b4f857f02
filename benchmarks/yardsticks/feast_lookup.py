"""Feast on Redis, looking up precomputed floats: less work than computing them.

usage: PYTHON feast_lookup.py VIEWS ROWS [--precompute]
Prepares to look up VIEWS x 200 features for ROWS keys. Then, for each line on standard input, it looks them up once and
prints "done". PYTHON has feast[redis], in an environment of its own (it pins pandas 2); redis-server is on PATH.
"""

import socket
import subprocess
import sys
import tempfile
import time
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


def prepare(root, port, view_count, row_count, precompute):
    (root / "feature_store.yaml").write_text(SETTINGS.replace("PORT", port))
    entity = Entity(name="entity", join_keys=["id"], value_type=ValueType.INT64)
    views, frames = [], []
    for v in range(view_count):
        names = [f"f{v}_{i}" for i in range(200)]
        frames.append(
            pd.DataFrame(np.random.rand(row_count, 200), columns=names).assign(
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
    assert store.get_online_features(service, rows).to_dict()["f0_5"] == frames[0]["f0_5"].tolist()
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
        look_up = prepare(Path(folder), port, int(sys.argv[1]), int(sys.argv[2]), "--precompute" in sys.argv)
        for _ in sys.stdin:
            look_up()
            print("done", file=answers, flush=True)
    finally:
        server.terminate()
