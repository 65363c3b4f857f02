"""Starts a Ray that stays on this machine.

Ray reads its switches from the environment as it is imported, so this runs in a `supervised` process that has not
imported Ray yet.
"""

import logging
import os
import secrets
import site
from pathlib import Path

import psutil

_VITAL_PROCESSES = ("gcs_server", "raylet")


def start_local_ray(folder: Path) -> list[psutil.Process]:
    """Starts a head node with all its files in `folder`, connects, and returns the processes that it cannot lose."""
    real_home = str(Path.home())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(local_environment(folder))
    import ray

    # Not `ray start`: a head started that way posts to Ray's usage server even when usage reports are off.
    ray.init(
        address="local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        runtime_env={"env_vars": {"HOME": real_home}},
        _temp_dir=str(folder),
    )
    os.environ["HOME"] = real_home
    return [child for child in psutil.Process().children() if child.name() in _VITAL_PROCESSES]


def local_environment(folder: Path) -> dict[str, str]:
    """The variables that keep a Ray on this machine. Writes the files that they name."""
    # Ray asks cloud metadata addresses which cloud it is on, unless this file is in its home.
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = folder / "token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Despite its name, this is the switch that binds Ray to loopback on every system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would start a worker for each core, which no job with variables of its own can use.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # Else replicas give way to every other program on the machine.
        "RAY_worker_niceness": "0",
    }
