"""`fulmen get`."""

import json
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated

import typer

from fulmen.cli.options import AsJson, Features, Model, open_project, split_features
from fulmen.cli.output import say, say_json, say_table, some, working
from fulmen.errors import InputError
from fulmen.platform.utc_text import utc_text


def get(
    ctx: typer.Context,
    fields: Annotated[list[str] | None, typer.Argument(metavar="FIELD=VALUE", help="The request.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="An ISO time; UTC if no zone. Default: now.")] = None,
    features: Features = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Answer one request, with no server."""
    request = read_fields(fields or [])
    with working("Computing"):
        result = open_project(ctx).engine().get(request, at=at, features=split_features(features), model=model)
    values = _with_json_keys(result.to_dict())
    if as_json:
        say_json({"plan": result.plan, "at": result.at, "features": values, "errors": result.errors})
        return
    if not values:
        say("No feature is live. Run `fulmen release` first.")
    errors = result.errors
    say_table((name, "not ready" if name in errors else _value_text(value)) for name, value in values.items())
    _describe_errors(errors)


def read_fields(fields: list[str]) -> dict[str, str]:
    """The values stay text: the engine reads each by its field's declared type."""
    request: dict[str, str] = {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not (name and equals):
            raise InputError(f'"{field}" is not FIELD=VALUE, as in user_id=7.')
        if name in request:
            raise InputError(f'The field "{name}" is given twice.')
        request[name] = value
    return request


def _with_json_keys(values: dict[str, object]) -> dict[str, object]:
    """Spells the datetime keys of maps, for which the json module has no hook."""

    def fit(value: object) -> object:
        if isinstance(value, dict):
            return {utc_text(key) if isinstance(key, datetime) else key: count for key, count in value.items()}
        return [fit(item) for item in value] if isinstance(value, list) else value

    return {name: fit(value) for name, value in values.items()}


def _value_text(value: object) -> str:
    if isinstance(value, datetime):
        return utc_text(value)
    return json.dumps(value, ensure_ascii=False, default=utc_text)


def _describe_errors(errors: Mapping[str, str]) -> None:
    by_cause: dict[str, list[str]] = defaultdict(list)
    for name, cause in errors.items():
        by_cause[cause].append(name)
    for cause, names in by_cause.items():
        say(f"\nNot ready: {some(names)}", "yellow")
        say(f"  {cause}")
