"""The optional packages that a back end needs."""

from importlib.util import find_spec

from fulmen.errors import StorageError


def require_extra(module: str, extra: str, setting: str) -> None:
    if find_spec(module) is None:
        raise StorageError(f"The setting {setting} needs the package {module}: pip install 'fulmen[{extra}]'")
