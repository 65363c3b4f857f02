"""Finding a project's definition files. A file is named by its path in the project: "features/ctr.py"."""

import os
from pathlib import Path

from fulmen.errors import InputError

FOLDER = "features"


def definition_files(root: Path) -> list[str]:
    """Every features/**/*.py, sorted. Links are followed; hidden files, as editors leave them, are not definitions."""
    if not (root / FOLDER).is_dir():
        return []
    files = []
    visited = set()
    for folder, subfolders, names in os.walk(root / FOLDER, onerror=_refuse, followlinks=True):
        if Path(folder).resolve() in visited:
            subfolders.clear()
            continue
        visited.add(Path(folder).resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        inside = Path(folder).relative_to(root).as_posix()
        files += [f"{inside}/{name}" for name in names if name.endswith(".py") and not name.startswith(".")]
    return sorted(files)


def file_text(root: Path, file: str) -> str:
    """The text of a file, for searching and comparing. One that cannot be read is reported when it is run."""
    try:
        return (root / file).read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be read: {error.strerror}.")
