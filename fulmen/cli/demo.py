"""The steps of `fulmen demo`, apart from the command so that `--help` need not import them."""

import json
import math
import shlex
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from fulmen.errors import FulmenError, NotFoundError
from fulmen.planner.tensors import to_tensors
from fulmen.platform.examples import TRAINING_ROWS, create_project
from fulmen.project import Project
from fulmen.serve.client import Client
from fulmen.serve.server import serving

Values = dict[str, Any]

_FLIGHTS_ASKED = 200
_REPLICAS = 2
_REQUEST_FIELDS = ("tailnum", "carrier", "origin", "dest")
_FLIGHT = "{carrier} from {origin} to {dest}, plane {tailnum}, as of {ts:%Y-%m-%d %H:%M} UTC"
_FLOAT_TOLERANCE = 1e-9
_BROKEN_NAME = "route_best_delay_7d"
_BROKEN_DEFINITION = f'''

@fm.feature
def {_BROKEN_NAME}():
    """Misspelt on purpose."""
    return arrived.within("7d").min("dealy")
'''
_CHANGED_NAME = "route_worst_departure_delay_1d"
_CHANGE = 'departed.within("1d").max("delay")', 'departed.within("1d").max("delay") / 60'
_MODEL = "late"
_TRAINING_PACKAGES = ("sklearn", "skl2onnx", "onnxruntime")
_LATE_MINUTES = 15
#: One flight in so many is trained on, which keeps the step short.
_TRAINING_STEP = 5
#: The model computes in 32 bits.
_SCORE_TOLERANCE = 1e-5

_console = Console(markup=False, highlight=False, soft_wrap=True)


def run_demo(folder: Path, *, keep: bool) -> None:
    if missing := next((name for name in _TRAINING_PACKAGES if find_spec(name) is None), None):
        raise NotFoundError(f"The demo's model needs the package {missing}: pip install 'fulmen[demo]'")
    project = _ingest(folder)
    _release(project, folder)
    rows = pq.read_table(folder / TRAINING_ROWS)
    sample = np.random.default_rng(0).choice(len(rows), _FLIGHTS_ASKED, replace=False)
    flights = rows.take(sample).to_pylist()
    with ExitStack() as running:
        with _step(f"3/8  Serve on a local Ray, with {_REPLICAS} replicas"):
            # The kernels are compiled here once, rather than in each replica at the same time.
            _say("loading the kernels, which the first run has to compile")
            project.engine().warm()
            _say("starting Ray")
            settings = project.settings.model_copy(update={"port": 0, "replicas": _REPLICAS})
            server = running.enter_context(serving(settings))
            http = running.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=60))
            plan = http.get("/v1/plan").json()
            _say(f"{server.url}: each replica merged {plan['nodes_before_merge']} nodes into a plan of {plan['nodes']}")
        as_json, as_arrow = _ask(http, flights)
        features = _backfill(project, rows).select(list(plan["types"]))
        backfilled = features.take(sample).to_pylist()
        with _step("6/8  Compare"):
            _show(flights[0], as_json[0], backfilled[0])
            require_agreement(as_json, backfilled)
            require_agreement(as_arrow, backfilled)
            _say(f"Served and backfilled agree on all {len(flights) * len(as_json[0]):,} values, in both wire forms.")
        _change_live(project, http, flights[0])
        _score(project, server.url, rows, features, sample)
        if keep:
            _console.print(f"\nThe project is in {folder}, until Ctrl-C. Open {server.url}, or try:")
            for route in ("features", f"models/{_MODEL}/predict"):
                _say(f"curl {server.url}/v1/{route} -d {shlex.quote(json.dumps(_query(flights[0])))}")
            with suppress(KeyboardInterrupt):
                server.wait()
    _console.print("\nFor a copy of your own: fulmen init my-flights --example flights")


def _ingest(folder: Path) -> Project:
    with _step("1/8  Ingest New York's flights of 2013 (nycflights13, CC0)"):
        files = create_project(folder, "flights")
        project = Project(folder)
        for source, paths in files.items():
            _say(f"{source}: {project.ingest(source, paths).rows:,} rows")
    return project


def _release(project: Project, folder: Path) -> None:
    with _step("2/8  Release the features, one of them broken on purpose"):
        with (folder / "features" / "route.py").open("a", encoding="utf-8") as file:
            file.write(_BROKEN_DEFINITION)
        report = project.release()
        _say(f"{len(report.released)} released, {len(report.rejected)} rejected:")
        for reason in report.rejected.values():
            _say(reason)
        if list(report.rejected) != [_BROKEN_NAME]:
            raise FulmenError(f"The release should have rejected {_BROKEN_NAME}, and nothing else.")


def _ask(http: httpx.Client, flights: list[Values]) -> tuple[list[Values], list[Values]]:
    title = f"4/8  Ask over HTTP about {len(flights)} flights, each as of an hour before it was due to leave"
    as_json, as_arrow, waits = [], [], []
    with _step(title), Client(str(http.base_url)) as client:
        for flight in flights:
            as_json.append(_as_json(http, flight))
            started = time.perf_counter()
            result = client.get(**_query(flight))
            waits.append(1000 * (time.perf_counter() - started))
            as_arrow.append(result.to_dict())
        _say(f"in JSON, and in Arrow with fm.Client, which took {statistics.median(waits):.1f} ms at the median")
    return as_json, as_arrow


def _change_live(project: Project, http: httpx.Client, flight: Values) -> None:
    def served(moment: str) -> object:
        value = _as_json(http, flight)[_CHANGED_NAME]
        _say(f"{moment}: {_brief(value)}")
        return value

    with _step(f"7/8  Change {_CHANGED_NAME} on the running replicas, and roll it back"):
        file = project.settings.root / "features" / "route.py"
        before = served("in minutes")
        definitions = file.read_text(encoding="utf-8")
        file.write_text(definitions.replace(*_CHANGE), encoding="utf-8")
        project.release(_CHANGED_NAME)
        changed = served("released in hours")
        project.rollback(_CHANGED_NAME)
        file.write_text(definitions, encoding="utf-8")
        if served("rolled back") != before or changed == before:
            raise FulmenError(f"The replicas should have followed the release of {_CHANGED_NAME}, and its rollback.")


def _score(project: Project, url: str, rows: pa.Table, features: pa.Table, sample: NDArray[np.int64]) -> None:
    with _step("8/8  Train a model on the backfill, release it as an ONNX file, and ask the server for scores"):
        numbers = features.select([field.name for field in features.schema if field.type != pa.string()])
        matrix = np.column_stack(list(to_tensors(numbers).values())).astype(np.float32)
        delays = rows["arrival_delay"].to_numpy()
        known = np.setdiff1d(np.flatnonzero(~np.isnan(delays)), sample)[::_TRAINING_STEP]
        model, onnx_file = _train(matrix[known], delays[known] > _LATE_MINUTES)
        root = project.settings.root
        (root / f"{_MODEL}.onnx").write_bytes(onnx_file)
        declaration = f"import fulmen as fm\n\nfm.model({_MODEL!r}, {numbers.column_names}, onnx='{_MODEL}.onnx')\n"
        (root / "features" / "model.py").write_text(declaration, encoding="utf-8")
        if rejected := project.release("features/model.py").rejected:
            raise FulmenError(f"The model should have been released: {rejected[_MODEL]}")
        _say(f"{_MODEL} is live: a logistic regression on {len(known):,} flights by {numbers.num_columns} features")

        flights = rows.take(sample).to_pylist()
        with Client(url) as client:
            scores = [client.predict(**_query(flight), model=_MODEL)["probabilities"][0, 1] for flight in flights]
        if not np.abs(model.predict_proba(matrix[sample])[:, 1] - scores).max() <= _SCORE_TOLERANCE:
            raise FulmenError("The server's scores should have been those of scikit-learn on the backfill.")
        _say(f"The server and scikit-learn agree on all {len(scores)} scores.")
        _say(f"The chance of arriving over {_LATE_MINUTES} minutes late:")
        for number in (int(np.argmin(scores)), int(np.argmax(scores))):
            flight = flights[number]
            delay = flight["arrival_delay"]
            outcome = "it did not arrive" if delay is None else f"its delay was {delay} minutes"
            _say(f"{scores[number]:4.0%}  {_FLIGHT.format(**flight)}; {outcome}")


def _train(features: NDArray[np.float32], is_late: NDArray[np.bool_]) -> tuple[Any, bytes]:
    """The fitted model, and its ONNX file."""
    from skl2onnx import to_onnx
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()).fit(features, is_late.astype(int))
    return model, to_onnx(model, features[:1], options={"zipmap": False}).SerializeToString()


def _as_json(http: httpx.Client, flight: Values) -> Values:
    response = http.post("/v1/features", json=_query(flight))
    if response.is_error:
        raise FulmenError(f"The server answered {response.status_code}: {response.text}")
    return dict(response.json()["features"])


def _query(flight: Values) -> Values:
    return {"request": {name: flight[name] for name in _REQUEST_FIELDS}, "at": flight["ts"].isoformat()}


def _backfill(project: Project, rows: pa.Table) -> pa.Table:
    with _step("5/8  Backfill a training set, through the same plan"):
        table = project.backfill(rows, time="ts")
        _say(f"{len(table):,} flights by {table.num_columns - rows.num_columns} features")
    return table


def require_agreement(served: list[Values], backfilled: list[Values]) -> None:
    differences = [
        f"{name} of flight {number} was served as {answer.get(name)!r} and backfilled as {value!r}"
        for number, (answer, row) in enumerate(zip(served, backfilled, strict=True), start=1)
        for name, value in row.items()
        if name not in answer or not _agree(answer[name], value)
    ]
    if differences:
        raise FulmenError(f"Serving and backfill differ on {len(differences)} values. The first: {differences[0]}.")


def _agree(served: object, backfilled: object) -> bool:
    if isinstance(served, float) and isinstance(backfilled, float):
        return math.isclose(served, backfilled, rel_tol=_FLOAT_TOLERANCE, abs_tol=_FLOAT_TOLERANCE)
    return type(served) is type(backfilled) and served == backfilled


def _show(flight: Values, served: Values, backfilled: Values) -> None:
    _say(f"{_FLIGHT.format(**flight)}:")
    table = Table("", "feature", "served", "backfilled", box=None)
    for name, value in served.items():
        table.add_row(" ", name, _brief(value), _brief(backfilled[name]))
    _console.print(table)


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value)


@contextmanager
def _step(title: str) -> Iterator[None]:
    _console.print(f"\n{title}", style="bold")
    started = time.monotonic()
    with _console.status("working"):
        yield
    _console.print(f"     done in {time.monotonic() - started:.1f} s", style="dim")


def _say(text: str) -> None:
    _console.print(f"     {text}")
