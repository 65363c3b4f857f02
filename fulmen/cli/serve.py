"""The commands that run a server or guard one: `serve`, `token` and `demo`."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli.options import AsJson
from fulmen.cli.output import say, say_json, say_table
from fulmen.errors import InputError, counted

if TYPE_CHECKING:
    from fulmen.platform.registry.registry import Registry
    from fulmen.platform.settings import Settings


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

token = typer.Typer(name="token", help="Create, list and revoke the HTTP API's bearer tokens.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Who holds it. Logs show this in place of the token.")]


def serve(
    ctx: typer.Context,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="0 picks a free one.", show_default="8000")] = None,
    replicas: Annotated[
        str | None,
        typer.Option(metavar="N or MIN:MAX", help="How many replicas; a range follows the load.", show_default="1"),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="Serve only this model's features. May be repeated.", show_default="every feature"),
    ] = None,
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Serve from this one process, without Ray.")] = False,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Serve other machines without requiring a token.")
    ] = False,
) -> None:
    """Serve the live features over HTTP, until SIGINT or SIGTERM."""
    if no_ray and replicas not in (None, "1"):
        raise InputError("--no-ray serves from one process, so it cannot have --replicas.")
    if host == "":
        raise InputError("--host is empty. To listen on every interface, give 0.0.0.0.")
    with suppress(KeyboardInterrupt), interruptible():
        from fulmen.platform.registry.views import describe_model
        from fulmen.platform.settings import load_settings, require_extra
        from fulmen.platform.stores import Stores
        from fulmen.serve.middleware import refuse_open_host
        from fulmen.serve.server import serve_without_ray, serving

        count = None if replicas is None else _read_replicas(replicas)
        options = {"host": host, "port": port, "replicas": count, "models": tuple(model) if model else None}
        options["insecure"] = insecure or None
        given = {name: value for name, value in options.items() if value is not None}
        settings = load_settings(ctx.obj).model_copy(update=given)
        # Read here so that a wrong folder, a damaged registry or an unknown model is reported before Ray starts.
        stores = Stores(settings)
        refuse_open_host(settings)
        if settings.streams and settings.consumers:
            require_extra("confluent_kafka", "kafka", "streams")
        with stores.registry.read() as registry:
            if not registry.live_configs():
                typer.echo("No feature is live yet. Release some with `fulmen release`.", err=True)
        for name in settings.models:
            describe_model(stores.registry, name)
        if no_ray:
            serve_without_ray(settings, _announce)
            return
        typer.echo(f"Joining the Ray at {settings.ray_address}" if settings.ray_address else "Starting Ray", err=True)
        with serving(settings) as server:
            _announce(server.url)
            server.wait()


def _read_replicas(text: str) -> int | tuple[int, int]:
    from fulmen.platform.settings import read_replicas

    try:
        return read_replicas(text)
    except ValueError as error:
        raise InputError(f"--replicas cannot be {text!r}: {error}.") from None


def _announce(url: str) -> None:
    typer.echo(f"Serving at {url} (the console; API reference: {url}/docs). Ctrl-C stops it.")


@contextmanager
def interruptible() -> Iterator[None]:
    """The first SIGINT or SIGTERM raises KeyboardInterrupt. Later ones are ignored, so that the clean-up finishes."""

    def interrupt(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@token.command()
def create(
    ctx: typer.Context,
    name: _Name,
    scope: Annotated[
        list[str] | None, typer.Option(help="read, ingest or admin, repeated or with commas.", show_default="read")
    ] = None,
    for_settings: Annotated[
        bool, typer.Option("--for-settings", help="Store nothing, and print an entry for the token_hashes setting.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a new token, this once. From the first token on, the project's servers require one."""
    from fulmen.platform.auth import READ, as_setting, create_token, new_token

    scopes = [word.strip() for option in scope or [READ] for word in option.split(",")]
    if for_settings:
        secret, record = new_token(name, scopes)
        report = {"name": name, "token": secret, "setting": as_setting(record)}
        advice = f"Add this to token_hashes, or to FULMEN_TOKEN_HASHES: {report['setting']}"
    else:
        report = {"name": name, "token": create_token(*_open(ctx), name, scopes)}
        advice = "Keep it now: only its hash is stored. Running servers take it within a second."
    if as_json:
        say_json(report)
        return
    # Alone on stdout, so that a script can capture it.
    say(report["token"])
    typer.echo(advice, err=True)


@token.command("list")
def list_tokens(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Show each token's name and scopes."""
    from fulmen.platform.auth import describe_tokens

    tokens = describe_tokens(*_open(ctx))
    if as_json:
        say_json({"tokens": tokens})
    elif tokens:
        rows = [
            (
                entry["name"],
                ",".join(entry["scopes"]),
                entry["kept_in"],
                entry["created_at"] or "",
                entry["revoked_at"] or "",
            )
            for entry in tokens
        ]
        say_table([("name", "scopes", "kept in", "created", "revoked"), *rows])
    else:
        say("There is no token, so whoever reaches a server may read features and send rows.")


@token.command()
def revoke(ctx: typer.Context, name: _Name, as_json: AsJson = False) -> None:
    """Have every replica refuse a token. Servers go on requiring one, even if this was the last."""
    from fulmen.platform.auth import revoke_token

    revoke_token(*_open(ctx), name)
    if as_json:
        say_json({"revoked": name})
    else:
        say(f"{name} is revoked. Running servers refuse it within a second.")


@token.command()
def forget(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Delete the records of revoked tokens. With no record left, a new server on loopback requires none."""
    from fulmen.platform.auth import forget_revoked_tokens

    forgotten = forget_revoked_tokens(_open(ctx)[0])
    if as_json:
        say_json({"forgotten": forgotten})
    else:
        say(f"Forgot {counted(forgotten, 'revoked token')}.")


def _open(ctx: typer.Context) -> tuple["Registry", "Settings"]:
    from fulmen.platform.settings import load_settings
    from fulmen.platform.stores import Stores

    settings = load_settings(ctx.obj)
    return Stores(settings).registry, settings


def demo(keep: Annotated[bool, typer.Option("--keep", help="Leave it serving, until Ctrl-C.")] = False) -> None:
    """Ingest, release, serve and backfill real flight data, and check that serving and backfill agree."""
    # The user's settings could point the demo at real stores or a real cluster.
    for variable in [name for name in os.environ if name.startswith("FULMEN_")]:
        del os.environ[variable]
    with interruptible(), tempfile.TemporaryDirectory(prefix="fulmen-demo-") as folder:
        from fulmen.cli.demo import run_demo

        run_demo(Path(folder), keep=keep)
