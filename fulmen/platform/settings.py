"""A project's settings (the defaults, then fulmen.toml, then FULMEN_* variables), and the checks on them."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from fulmen.errors import InputError, StorageError, suggestion
from fulmen.masking import HIDDEN, masked_url
from fulmen.platform.stream_settings import StreamSettings, read_streams

SETTINGS_FILE = "fulmen.toml"
_PREFIX = "FULMEN_"
_TOKEN_HASH = re.compile(r"[\w.-]+:(read|ingest|admin)(\+(read|ingest|admin))*:[0-9a-f]{64}")
#: The setting that moves each store off this machine, and an example of it.
_STORES = {
    "registry_url": ("the registry", "postgresql://USER@HOST/DATABASE"),
    "log_url": ("the event log", "s3://BUCKET/PREFIX"),
    "online_url": ("the online store", "redis://HOST"),
}
ALL_STORES = tuple(_STORES)


class Settings(BaseModel):
    """All that a process needs to find a project's stores and serve them. Make one with `load_settings`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, hide_input_in_errors=True)

    #: The project's folder, absolute.
    root: Path
    #: Holds the registry, the event log and the online store. Absolute once loaded.
    data_dir: Path = Path(".fulmen")
    #: postgresql://USER@HOST/DATABASE, for the registry and the event log's manifest. None: SQLite in `data_dir`.
    registry_url: str | None = Field(None, min_length=1)
    #: s3://BUCKET/PREFIX, or file:///FOLDER on a shared disk, for the event log's files. None: in `data_dir`.
    log_url: str | None = Field(None, min_length=1)
    #: redis://HOST, rediss://HOST or redis+cluster://HOST, for the online store. None: LMDB in `data_dir`.
    online_url: str | None = Field(None, min_length=1)
    #: The seconds that PostgreSQL may take to accept a connection, or stay silent before it is asked for another.
    registry_timeout: float = Field(3, gt=0, le=3600)
    #: The seconds that one request may wait for Redis, over all its lookups.
    online_timeout: float = Field(0.5, gt=0, le=3600)
    #: The seconds that whoever writes to Redis waits for one answer.
    online_write_timeout: float = Field(10, gt=0, le=3600)
    #: Once the online store has lacked an acknowledged batch for this many seconds, its source is not ready.
    max_staleness: float = Field(5, gt=0, allow_inf_nan=False)
    #: The memory for applying rows to the online store, counting the stored rows that they are merged with.
    sync_megabytes: int = Field(1280, ge=1)
    #: How long the event log keeps a file after a merge, a purge or a changed source has replaced it.
    log_grace_seconds: float = Field(86_400, ge=0, allow_inf_nan=False)
    #: By source, the Kafka topic that feeds it.
    streams: dict[str, StreamSettings] = {}
    #: How many processes of a server share out the partitions of the streams. 0 leaves them to `fulmen consume`.
    consumers: int = Field(1, ge=0, le=1024)
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    #: How many replicas serve; or the fewest and the most, written "MIN:MAX", between which they follow the load.
    replicas: int | tuple[int, int] = 1
    #: The CPUs that a replica reserves on a cluster, which is what makes Ray's autoscaler add nodes.
    replica_cpus: float = Field(1, gt=0, le=1024)
    #: The share of one core that autoscaling keeps each replica to.
    target_cpu: float = Field(0.6, gt=0, le=1024)
    #: How long the load has to ask for more replicas, or for fewer, before it gets them.
    upscale_seconds: float = Field(20, ge=1, le=86_400)
    downscale_seconds: float = Field(300, ge=0, le=86_400)
    #: A Ray cluster to join. With none, `fulmen serve` starts a local one.
    ray_address: str | None = Field(None, min_length=1)
    #: http://HEAD:8265. Releases are then validated and rolled out by a job that is sent through Ray's Jobs API.
    ray_dashboard_url: str | None = Field(None, min_length=1)
    #: How long a replica, a queue worker or a writer to Redis that has gone silent keeps its hold.
    lease_seconds: float = Field(10, ge=1, le=3600)
    #: How long each replica serves a new plan before the gate looks again, and the next replica swaps.
    gate_seconds: float = Field(0, ge=0, le=3600)
    #: The share of the gate's requests that a changed feature may fail.
    gate_error_rate: float = Field(0.1, ge=0, le=1)
    #: What a release may add to the time of a request, beyond half as much again.
    gate_latency_ms: float = Field(25, ge=0, allow_inf_nan=False)
    #: The most memory, in each process, for the tiles of long histories.
    cache_megabytes: int = Field(256, ge=0)
    #: The share of its requests that a replica logs, with their answers, for `fulmen verify`.
    request_log_share: float = Field(0.01, ge=0, le=1)
    #: How often it writes them.
    request_log_seconds: float = Field(10, ge=0.05, le=3600)
    #: The oldest logged requests are deleted beyond this size.
    request_log_megabytes: float = Field(1024, gt=0, allow_inf_nan=False)
    #: The memory for a backfill's data, on one machine. None: 2,048, or 256 for each core if that is more.
    backfill_megabytes: float | None = Field(None, ge=0.01, allow_inf_nan=False)
    #: A backfill of more values than this, an event counting as ten, goes to the project's Ray if there is one.
    backfill_local_values: int = Field(500_000_000, ge=0)
    #: A bucket or a shared folder for a backfill's unfinished work. None: under `log_url`, or beside the output.
    scratch_url: str | None = Field(None, min_length=1)
    #: The seconds that one definition file may take to run.
    load_timeout: float = Field(30, gt=0, allow_inf_nan=False)
    #: The models that an engine or server keeps its plan to, each a name or `name@4`. None means everything.
    models: tuple[str, ...] = ()
    #: How many requests are made from stored rows to try a change on. 0 tries none.
    sample_size: int = Field(256, ge=0, le=1_000_000)
    #: The most that one changed feature may add to the plan's cost, as `fulmen explain` counts it.
    cost_budget: int = Field(2_000_000, ge=0)
    #: The seconds that one call of a model's check may take.
    check_timeout: float = Field(600, gt=0, allow_inf_nan=False)
    #: The seconds that one call of a UDF may take on a small batch.
    udf_timeout: float = Field(2, gt=0, le=3600)
    #: The most processes that run UDFs for one replica.
    udf_workers: int = Field(4, ge=1)
    #: Tokens beside those in the registry, each NAME:SCOPES:SHA256 as `fulmen token create --for-settings` prints it.
    token_hashes: tuple[str, ...] = ()
    #: Lets a server that has no token answer on a host that is not loopback.
    insecure: bool = False
    #: The largest body of a request, and the most that gzip may unpack to.
    max_body_megabytes: int = Field(32, ge=1)
    #: How deep the lists and objects of a JSON body may stand in one another.
    max_nesting: int = Field(32, ge=4, le=200)
    max_candidates: int = Field(20_000, ge=1)
    #: The most memory that the values of a JSON body may take, as estimated before it is parsed.
    max_parsed_megabytes: int = Field(192, ge=1)
    #: The most values in an answer: features times candidates.
    max_values: int = Field(20_000_000, ge=1)
    #: The most memory that the values of one answer may take, with their lists, text and vectors.
    max_answer_megabytes: int = Field(256, ge=1)
    #: The most work that one request may cause, counted in values of events.
    max_request_work: int = Field(200_000_000, ge=1)
    #: The most rows in one batch over HTTP.
    max_rows: int = Field(1_000_000, ge=1)
    #: The most requests, and the most of their bodies, raw and parsed, that one replica holds before it answers 503.
    max_pending_requests: int = Field(512, ge=1)
    max_pending_megabytes: int = Field(256, ge=1)
    #: The most nodes in the graph of one feature.
    max_feature_nodes: int = Field(100_000, ge=1)
    #: The most changes that may wait in the release queue. Rollbacks and retirements are always taken.
    max_queued_changes: int = Field(200_000, ge=1)
    #: The largest ONNX file of a model, with its external data. The format itself holds no more than 2 GB.
    max_model_megabytes: int = Field(256, ge=1, le=2000)
    #: The seconds that a client may take over a request's headers, or stay silent in its body.
    receive_timeout: float = Field(10, gt=0, le=3600)
    #: The seconds that a request may take, from its first byte to its answer.
    request_timeout: float = Field(30, gt=0, le=3600)
    #: The same, for a batch of rows.
    ingest_timeout: float = Field(120, gt=0, le=3600)
    #: A server logs JSON objects, one to a line, instead of text.
    json_logs: bool = False
    #: A server logs every request, and not only those that it fails.
    access_log: bool = False

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would take it for the number 1 or 0."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this setting is no switch")
        return value

    @field_validator("models", "token_hashes", mode="before")
    @classmethod
    def _split_at_commas(cls, value: object) -> object:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("token_hashes")
    @classmethod
    def _check_token_hashes(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(_TOKEN_HASH.fullmatch, entries)):
            raise ValueError("each is NAME:SCOPES:SHA256, as `fulmen token create --for-settings` prints it")
        return entries

    @field_validator("replicas", mode="before")
    @classmethod
    def _read_replicas(cls, value: object) -> object:
        return read_replicas(value)

    @field_validator("streams", mode="before")
    @classmethod
    def _read_streams(cls, value: object) -> object:
        return read_streams(value)

    @field_validator("ray_address")
    @classmethod
    def _refuse_url(cls, address: str | None) -> str | None:
        if address is not None and "://" in address:
            raise ValueError("it is HOST:PORT or auto, for a command on a node. From elsewhere, set ray_dashboard_url")
        return address

    @field_validator("ray_dashboard_url")
    @classmethod
    def _require_http(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError("it has to start with http:// or https://")
        return url

    @property
    def replica_range(self) -> tuple[int, int]:
        return (self.replicas, self.replicas) if isinstance(self.replicas, int) else self.replicas

    @field_validator("data_dir", mode="before")
    @classmethod
    def _refuse_blank(cls, path: object) -> object:
        if isinstance(path, str) and not path.strip():
            raise ValueError('it has to name a folder. Leave it out for ".fulmen", or write "." for the project itself')
        return path

    @field_validator("data_dir")
    @classmethod
    def _under_root(cls, path: Path, info: ValidationInfo) -> Path:
        root: Path = info.data["root"]
        return root / os.path.expanduser(path)  # noqa: PTH111  (Path.expanduser raises on an unknown user)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        return ((name, _shown(name, value)) for name, value in super().__repr_args__())


_NAMES = [name for name in Settings.model_fields if name != "root"]


def _shown(name: str | None, value: object) -> object:
    if name == "token_hashes" and value:
        # A token itself is easily put where its hash belongs.
        return HIDDEN
    return masked_url(value) if isinstance(value, str) and str(name).endswith(("_url", "_address")) else value


def read_replicas(value: object) -> int | tuple[int, int]:
    """A number, "MIN:MAX" or a pair. Raises ValueError."""
    parts = [str(part).strip() for part in (value if isinstance(value, list | tuple) else str(value).split(":"))]
    if len(parts) not in (1, 2) or not all(part.isascii() and part.isdecimal() and len(part) < 7 for part in parts):
        raise ValueError("it has to be a whole number, or MIN:MAX as in 2:8")
    fewest, most = int(parts[0]), int(parts[-1])
    if not 1 <= fewest <= most:
        raise ValueError("there has to be at least one, and MIN cannot be above MAX")
    return fewest if fewest == most else (fewest, most)


def load_settings(root: Path, given: Mapping[str, Any] | None = None) -> Settings:
    """The settings of the project in `root`. What is `given` stands above the file and below the variables."""
    root = root.resolve()
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Create a project there with `fulmen init`.")
    from_file = _read_file(root / SETTINGS_FILE)
    given = dict(given or {})
    if unknown := sorted(given.keys() - _NAMES):
        raise InputError(f'There is no setting "{unknown[0]}".{suggestion(unknown[0], _NAMES)}')
    from_environment = _read_environment()
    try:
        return Settings(root=root, **(from_file | given | from_environment))
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            name = str(fault["loc"][0])
            place = name if name in given else f"{root / SETTINGS_FILE}: {name}"
            place = _PREFIX + name.upper() if name in from_environment else place
            # The options of a stream may hold secrets.
            shown = "used" if name == "streams" else repr(_shown(name, fault["input"]))
            cause = fault["msg"].removeprefix("Value error, ")
            faults.append(f"{place} cannot be {shown}: {cause}{'' if cause.endswith('?') else '.'}")
        raise InputError("\n".join(faults)) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    for name in values:
        if name not in _NAMES:
            raise InputError(f'{path}: there is no setting "{name}".{suggestion(name, _NAMES)}')
    return values


def _read_environment() -> dict[str, Any]:
    values = {}
    for variable, value in os.environ.items():
        # Kubernetes sets FULMEN_PORT=tcp://..., FULMEN_SERVICE_HOST and more, for any service that is named fulmen.
        if not variable.startswith(_PREFIX) or not value or (variable == "FULMEN_PORT" and "://" in value):
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name in _NAMES:
            values[name] = value
        # Only a near miss is refused: others use the prefix too.
        elif meant := difflib.get_close_matches(name, _NAMES, n=1, cutoff=0.75):
            raise InputError(f"There is no setting {variable}. Did you mean {_PREFIX}{meant[0].upper()}?")
    return values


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
    return in_folder(settings, Path.cwd())


def in_folder(settings: Settings, root: Path) -> Settings:
    return settings.model_copy(update={"root": root, "data_dir": root / ".fulmen"})


def require_extra(module: str, extra: str, name: str, kind: str = "The setting") -> None:
    if find_spec(module) is None:
        raise StorageError(f"{kind} {name} needs the package {module}: pip install 'fulmen[{extra}]'")


def check_url(url: str, setting: str, schemes: Sequence[str]) -> None:
    """Refuses a malformed URL before a driver reads it, since a driver's errors may quote its password."""
    scheme, _, rest = url.partition("://")
    if scheme not in schemes:
        starts = ", ".join(f"{name}://" for name in schemes)
        raise bad_url(url, setting, f"it has to start with one of {starts}")
    # A driver would take the rest of such a password for the host, and print it.
    if any(mark in rest.rpartition("@")[0] for mark in "@/?#"):
        raise bad_url(url, setting, "write @ / ? # in a user name or password as %40 %2F %3F %23")


def bad_url(url: str, setting: str, cause: str) -> InputError:
    return InputError(f"The setting {setting} cannot be {masked_url(url)} ({cause}).")
