"""Lists what users may rely on, a line for each thing. `python -m tests.public_surface` records the list."""

import dataclasses
import inspect
import re
import tempfile
import typing
from pathlib import Path

from typer.main import get_command

import fulmen as fm
from fulmen.cli.app import app
from tests.support.api import served

RECORD = Path(__file__).with_suffix(".txt")
_MADE_BY_USERS = ("Project", "Client", "AsyncClient")


def _signature(function):
    """Without annotations, whose spelling may change, and with the names that a `**` argument stands for."""
    signature, parameters = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if packed := _keywords_of(parameter):
            parameters += [inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...) for name in packed]
        elif parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _keywords_of(parameter):
    if not str(parameter.annotation).startswith("Unpack["):
        return []
    from fulmen.jobs.backfill_api import BackfillArguments
    from fulmen.platform.ingest.formats import ReadArguments

    known = {kind.__name__: kind for kind in (BackfillArguments, ReadArguments)}
    return sorted(known[parameter.annotation.removeprefix("Unpack[").removesuffix("]")].__optional_keys__)


def _members(title, kind):
    names = {name for name in dir(kind) if not name.startswith("_")}
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        names |= {name for name in hints if not name.startswith("_")}
        for inner in {one for hint in hints.values() for one in (hint, *typing.get_args(hint))}:
            if dataclasses.is_dataclass(inner):
                yield from _members(f"{title}: {inner.__name__}", inner)
    for name in names:
        member = getattr(kind, name, None)
        yield f"{title}.{name}{_signature(member) if inspect.isfunction(member) else ''}"


def python():
    for name in [*fm.__all__, "__version__"]:
        value = getattr(fm, name)
        if name in _MADE_BY_USERS or inspect.isfunction(value):
            yield f"fm.{name}{_signature(value)}"
        else:
            yield f"fm.{name}"
        if inspect.isclass(value) and value is not fm.Settings and not issubclass(value, Exception):
            yield from _members(f"fm.{name}", value)
    for name in fm.testing.__all__:
        yield f"fm.testing.{name}{_signature(getattr(fm.testing, name))}"
    now, started = fm.now(), fm.when(True)
    yield from _members("fm.Expression.dt", type(now.dt))
    yield from _members("fm.Expression.str", type(now.str))
    yield from _members("fm.when()", type(started))
    yield from (line for line in _members("fm.when().then()", type(started.then(1))) if not _is_inherited(line))
    # What only instances have.
    for made in (fm.Project(), fm.feature(fm.now), fm.udf(python, returns=int)):
        yield from (f"fm.{type(made).__name__}.{name}" for name in vars(made) if not name.startswith("_"))


def _is_inherited(line):
    return hasattr(fm.Expression, line.removeprefix("fm.when().then().").partition("(")[0])


def command_line(title="fulmen", command=None):
    command = command or get_command(app)
    arguments = [one.metavar or one.name.upper() for one in command.params if one.param_type_name == "argument"]
    yield " ".join([title, *arguments])
    for option in command.params:
        if option.param_type_name == "option":
            yield from (f"{title} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for name, below in getattr(command, "commands", {}).items():
        yield from command_line(f"{title} {name}", below)


def http():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "features").mkdir()
        with served(fm.Project(folder)) as server:
            reference, metrics = server.get("/openapi.json").json(), server.get("/metrics").text
            yield from (f"GET {path}" for path in ("/", "/docs", "/openapi.json") if server.get(path).is_success)
    # Those of the process exist only on Linux.
    yield from (f"metric {name}" for name in re.findall(r"# TYPE (fulmen_(?!process_)\w+)", metrics))
    for path, operations in reference["paths"].items():
        yield from (f"{method.upper()} {path} ({one['operationId']})" for method, one in operations.items())
    query = reference["paths"]["/v1/features"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    yield from (f"POST /v1/features: {field}" for field in query["properties"])
    for name, schema in reference["components"]["schemas"].items():
        yield from (f"HTTP body {name}.{field}" for field in schema.get("properties", ()))


def settings():
    yield from (f"setting {name}" for name in fm.Settings.model_fields if name != "root")


def surface():
    return [line for part in (python, command_line, http, settings) for line in sorted(set(part()))]


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
