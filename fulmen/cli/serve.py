"""`fulmen serve`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from fulmen.errors import InputError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        from fulmen.platform.descriptions import describe_model
        from fulmen.platform.settings import load_settings
        from fulmen.platform.stores import Stores
        from fulmen.serve.api.access import refuse_open_host
        from fulmen.serve.server import serve_without_ray, serving

        count = None if replicas is None else _read_replicas(replicas)
        options = {"host": host, "port": port, "replicas": count, "models": tuple(model) if model else None}
        options["insecure"] = insecure or None
        given = {name: value for name, value in options.items() if value is not None}
        settings = load_settings(ctx.obj).model_copy(update=given)
        # Read here so that a wrong folder, a damaged registry or an unknown model is reported before Ray starts.
        stores = Stores(settings)
        refuse_open_host(settings)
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
