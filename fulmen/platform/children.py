"""What a process that Fulmen starts with `python -m` needs."""

import os
import site
from pathlib import Path


def child_environment() -> dict[str, str]:
    """Lets the child import this very Fulmen, even one that is not installed."""
    home = str(Path(__file__).parents[__name__.count(".")])
    if home in site.getsitepackages():
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))}
