"""The folders that backfills work in. Each has a lock, so that one whose owner was killed can be told and removed."""

from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from filelock import FileLock

#: Within `data_dir`.
SCRATCH_FOLDER = "scratch"


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("*"):
        if folder.is_dir():
            with suppress(OSError), FileLock(folder.with_suffix(".lock"), blocking=False):
                remove_folder(folder)


def remove_folder(folder: Path) -> None:
    rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
