"""`fulmen token`."""

from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli.options import AsJson
from fulmen.cli.output import count, say, say_json, say_table

if TYPE_CHECKING:
    from fulmen.platform.registry import Registry
    from fulmen.platform.settings import Settings

token = typer.Typer(name="token", help="Create, list and revoke the HTTP API's bearer tokens.", no_args_is_help=True)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Who holds it. Logs show this in place of the token.")]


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
    from fulmen.platform.tokens import READ, as_setting, create_token, new_token

    scopes = [one.strip() for option in scope or [READ] for one in option.split(",")]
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
    from fulmen.platform.tokens import describe_tokens

    tokens = describe_tokens(*_open(ctx))
    if as_json:
        say_json({"tokens": tokens})
    elif tokens:
        rows = [
            (one["name"], ",".join(one["scopes"]), one["kept_in"], one["created_at"] or "", one["revoked_at"] or "")
            for one in tokens
        ]
        say_table([("name", "scopes", "kept in", "created", "revoked"), *rows])
    else:
        say("There is no token, so whoever reaches a server may read features and send rows.")


@token.command()
def revoke(ctx: typer.Context, name: _Name, as_json: AsJson = False) -> None:
    """Have every replica refuse a token. Servers go on requiring one, even if this was the last."""
    from fulmen.platform.tokens import revoke_token

    revoke_token(*_open(ctx), name)
    if as_json:
        say_json({"revoked": name})
    else:
        say(f"{name} is revoked. Running servers refuse it within a second.")


@token.command()
def forget(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Delete the records of revoked tokens. With no record left, a new server on loopback requires none."""
    from fulmen.platform.tokens import forget_revoked_tokens

    forgotten = forget_revoked_tokens(_open(ctx)[0])
    if as_json:
        say_json({"forgotten": forgotten})
    else:
        say(f"Forgot {count(forgotten, 'revoked token')}.")


def _open(ctx: typer.Context) -> tuple["Registry", "Settings"]:
    from fulmen.platform.settings import load_settings
    from fulmen.platform.stores import Stores

    settings = load_settings(ctx.obj)
    return Stores(settings).registry, settings
