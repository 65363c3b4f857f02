"""Compiles the kernels that the examples use, so that a new replica or backfill worker only has to load them."""

import tempfile
from pathlib import Path

import fulmen as fm
import pyarrow.parquet as pq
from fulmen.platform.examples import EXAMPLES, TRAINING_ROWS, create_project
from fulmen.serve.ingest import warm_up_writing

warm_up_writing()
for example in EXAMPLES:
    with tempfile.TemporaryDirectory() as folder:
        files = create_project(Path(folder), example)
        project = fm.Project(folder)
        for source, paths in files.items():
            project.ingest(source, paths)
        project.release()
        project.engine().warm()
        project.backfill(pq.read_table(folder / TRAINING_ROWS).slice(0, 100), time="ts")
