"""Which Ray to use: finding that of a running server, or starting one that stays on this machine.

Ray reads its switches from the environment as it is imported, so a Ray is started or joined in a `supervised`
process that has not imported it yet.
"""

import fcntl
import json
import logging
import os
import secrets
import site
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fulmen.errors import StorageError
from fulmen.platform.runtime.process import ProcessContext
from fulmen.platform.settings import Settings

if TYPE_CHECKING:
    import psutil

_VITAL_PROCESSES = ("gcs_server", "raylet")

#: In `data_dir`. It holds a private file for each running server, which says how to join its Ray.
_SERVERS_FOLDER = "servers"


@dataclass(frozen=True)
class RayAccess:
    """How to join a running Ray."""

    address: str
    #: The variables with which to join it. They name the token's file, and may hold the token.
    environment: dict[str, str] = field(repr=False)

    def variables(self) -> dict[str, str]:
        """What a process has to have before it imports Ray. Under `uv run`, Ray would upload the working folder."""
        return {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", **self.environment}


def find_ray(settings: Settings) -> RayAccess | None:
    """The Ray of the project's server on this machine, or else the one that its settings name."""
    if access := ray_of_server(settings):
        return access
    return None if settings.ray_address is None else RayAccess(settings.ray_address, {})


def ray_of_server(settings: Settings) -> RayAccess | None:
    """Only of a server in this Python environment: another may hold another Fulmen, or lack what tasks import."""
    for path in sorted((settings.data_dir / _SERVERS_FOLDER).glob("*.json")):
        with suppress(OSError, ValueError, KeyError):
            if path.stat().st_uid == os.getuid() and _is_locked(path):
                record = json.loads(path.read_bytes())
                if record["python"] == sys.prefix:
                    return RayAccess(record["address"], record["environment"])
    return None


@contextmanager
def sharing_ray(settings: Settings, access: RayAccess) -> Iterator[None]:
    """Lets this user's commands find a server's Ray, for the length of the block.

    The server locks its file. So one that a killed server left, or that was copied with the project, is ignored.
    """
    folder = settings.data_dir / _SERVERS_FOLDER
    path = folder / f"{uuid.uuid4().hex[:12]}.json"
    with ExitStack() as leaving:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for other in folder.glob("*.json"):
                with suppress(OSError):
                    if other.stat().st_size and not _is_locked(other):
                        other.unlink()
            file = leaving.enter_context(open(path, "x", opener=partial(os.open, mode=0o600)))
            leaving.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump(asdict(access) | {"python": sys.prefix}, file)
            file.flush()
        except OSError as error:
            raise StorageError(f"The server cannot leave its record in {folder}: {error}") from None
        yield


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@dataclass(frozen=True)
class TaskOptions:
    #: Names the job and its tasks in Ray's dashboard, and in errors: "backfill" or "release".
    kind: str
    #: A task that reserves a CPU makes the autoscaler add nodes while it waits. One that does not starts at once.
    reserves_cpu: bool = False
    #: For tasks that need this machine's files.
    on_this_node: bool = False
    #: For tasks on this node that run users' code, which expects the variables and the folder of its command.
    context: ProcessContext | None = None


def start_local_ray(folder: Path) -> "list[psutil.Process]":
    """Starts a head node with all its files in `folder`, connects, and returns the processes that it cannot lose."""
    real_home = str(Path.home())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(local_environment(folder))
    import psutil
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
