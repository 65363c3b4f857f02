"""The example projects: their definitions come from `configs/`, their data is prepared here."""

import shutil
from importlib import import_module
from pathlib import Path

from fulmen.errors import InputError, NotFoundError, StorageError, suggestion

EXAMPLES = ("flights", "ads", "fraud")
#: In every example, the rows to backfill: what was predicted, and when (`ts`).
TRAINING_ROWS = Path("data/training_rows.parquet")


def create_project(directory: Path, example: str) -> dict[str, list[Path]]:
    """Writes the example's settings, code and data into `directory`. Returns each source's data files."""
    if example not in EXAMPLES:
        raise NotFoundError(f'There is no example "{example}".{suggestion(example, EXAMPLES)}')
    template = _templates() / example
    copied = [template / "fulmen.toml", *template.glob("*.py")]
    for name in (*(file.name for file in copied), "features", "data"):
        if (directory / name).exists():
            raise InputError(f"{directory / name} already exists. Choose a new folder for the example.")
    sources, training_rows = import_module(f"{__name__}.{example}").tables()
    files = {name: directory / "data" / f"{name}.parquet" for name in sources}
    try:
        (directory / "data").mkdir(parents=True)
        (directory / "features").mkdir()
        for file in (*copied, *template.glob("features/*.py")):
            # Contents only: an installed package may be read-only, and the copy is there to be edited.
            shutil.copyfile(file, directory / file.relative_to(template))
        for name, table in sources.items():
            table.to_parquet(files[name], index=False)
        training_rows.to_parquet(directory / TRAINING_ROWS, index=False)
    except OSError as error:
        raise StorageError(f"Cannot write the example to {directory}: {error.strerror or error}") from None
    return {name: [file] for name, file in files.items()}


def _templates() -> Path:
    here = Path(__file__).parent
    in_wheel = here / "configs"
    return in_wheel if in_wheel.is_dir() else here.parents[2] / "configs"
