"""What changes when a project's work runs on other machines than the one that holds its folder."""

from collections.abc import Sequence
from pathlib import Path

from fulmen.errors import InputError
from fulmen.platform.settings import Settings

#: The setting that moves each store off this machine, and an example of it.
_STORES = {
    "registry_url": ("the registry", "postgresql://USER@HOST/DATABASE"),
    "log_url": ("the event log", "s3://BUCKET/PREFIX"),
    "online_url": ("the online store", "redis://HOST"),
}
ALL_STORES = tuple(_STORES)


def embedded(settings: Settings, needed: Sequence[str] = ALL_STORES) -> list[str]:
    """Those among the stores' settings that are not set."""
    return [name for name in needed if getattr(settings, name) is None]


def require_shared(settings: Settings, because: str, needed: Sequence[str] = ALL_STORES) -> None:
    if missing := embedded(settings, needed):
        advice = "".join(f"\n  for {_STORES[name][0]}, set {name} to {_STORES[name][1]}" for name in missing)
        raise InputError(f"{because}, and a store that is embedded in {settings.data_dir} cannot be shared:{advice}")


def on_this_node(settings: Settings) -> Settings:
    """Where the project's folder is missing, the working folder stands in for it. Embedded stores have no stand-in."""
    if settings.registry_url is None or settings.root.is_dir():
        return settings
    return in_working_folder(settings)


def in_working_folder(settings: Settings) -> Settings:
    return settings.model_copy(update={"root": Path.cwd(), "data_dir": Path.cwd() / ".fulmen"})
