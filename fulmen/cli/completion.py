"""The names that the shell completes. They come from the registry, so no definition runs and no plan is built."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from fulmen.errors import FulmenError

if TYPE_CHECKING:
    from fulmen.platform.registry import Reading


def features(ctx: typer.Context, incomplete: str) -> list[str]:
    """The last of a list with commas, too."""
    earlier, comma, last = incomplete.rpartition(",")
    return [earlier + comma + name for name in _starting(ctx, last, lambda registry: _live(registry, "feature"))]


def models(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: _live(registry, "model"))


def features_and_models(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: [*_live(registry, "feature"), *_live(registry, "model")])


def sources(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: registry.sources())


def _live(registry: "Reading", kind: str) -> Iterable[str]:
    from fulmen.platform.registry import ItemKind

    return registry.live_versions(ItemKind(kind))


def _starting(ctx: typer.Context, start: str, names: Callable[["Reading"], Iterable[str]]) -> list[str]:
    from fulmen.platform.settings import load_settings
    from fulmen.platform.stores import Stores

    try:
        with Stores(load_settings(Path(ctx.find_root().params.get("project") or "."))).registry.read() as registry:
            return sorted(name for name in names(registry) if name.startswith(start))
    except FulmenError:
        # A message would land in the middle of the line that is being typed. The command itself will give it.
        return []
