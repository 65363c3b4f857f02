"""What the two clients send, and what they make of the answers. No I/O."""

import math
import os
import threading
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
import orjson
import pyarrow as pa

from fulmen.errors import InputError, UnavailableError
from fulmen.platform.facades import Result
from fulmen.serve.addresses import is_loopback
from fulmen.serve.api.dense import Layout, decode_dense, dense_headers
from fulmen.serve.client.attempts import Attempts
from fulmen.serve.client.encoding import JSON, encode_query, encode_rows
from fulmen.serve.client.result import RemoteResult

TOKEN_VARIABLE = "FULMEN_TOKEN"

_MOST_LAYOUTS = 256
# Under the five seconds after which servers close an idle connection, so that a request seldom meets that.
_SECONDS_IDLE = 4
_MOST_CONNECTIONS = 100

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class BatchReport:
    source: str
    #: What the batch added, at its first arrival.
    rows: int
    #: It had arrived before, under the same key, and was not stored again.
    replayed: bool
    #: False if the rows are durable, but the online store has yet to take them.
    served: bool
    #: In the batch, but not declared.
    ignored_columns: list[str]
    #: Declared, but not in the batch, and so stored as null.
    absent_columns: list[str]
    #: Rows left out because their id was stored already, and how many of those differed from the stored row.
    repeated_ids: int
    differing_ids: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Call(Generic[_Value]):
    url: httpx.URL
    headers: dict[str, str]
    body: bytes
    attempts: Attempts
    read: Callable[[httpx.Response], _Value]

    def value_of(self, response: httpx.Response) -> _Value:
        try:
            return self.read(response)
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, StopIteration):
            raise UnavailableError(f"What {self.url} sent is not an answer of a Fulmen server.") from None


class Calls:
    """Thread-safe."""

    def __init__(self, url: str, token: str | None, timeout: float, retries: int) -> None:
        self._base = _checked_url(url)
        self.url = str(self._base).rstrip("/")
        if not isinstance(retries, int) or retries < 0:
            raise InputError(f"retries is a whole number from 0 on, not {retries!r}.")
        self._timeout, self._retries = _checked_seconds(timeout), retries
        token = os.environ.get(TOKEN_VARIABLE) if token is None else token
        self._authorization = {"Authorization": f"Bearer {_header_text(token, 'token')}"} if token else {}
        self._features_url = httpx.URL(f"{self.url}/v1/features")
        self._layouts: dict[object, Layout] = {}
        self._lock = threading.Lock()

    @property
    def options(self) -> dict[str, Any]:
        """For an httpx client."""
        limits = httpx.Limits(
            max_connections=_MOST_CONNECTIONS,
            max_keepalive_connections=_MOST_CONNECTIONS,
            keepalive_expiry=_SECONDS_IDLE,
        )
        # A proxy from the environment cannot reach this machine's loopback.
        return {"headers": self._authorization, "limits": limits, "trust_env": not is_loopback(self._base.host)}

    def get(
        self, request: object, candidates: object, at: object, features: object, model: object, timeout: float | None
    ) -> Call[Result]:
        names = _as_names(features)
        body = encode_query(request, candidates, at, names, model)
        selection = names, str(model)
        known = self._layouts.get(selection)

        def read(response: httpx.Response) -> Result:
            answer = decode_dense(response.content, known)
            if answer.layout is not known:
                self._remember(selection, answer.layout)
            return Result(RemoteResult(answer), response.headers.get("Fulmen-Replica"))

        headers = dense_headers(known) | {"Content-Type": JSON}
        return Call(self._features_url, headers, body, self._attempts(timeout), read)

    def ingest(self, source: object, data: object, idempotency_key: str | None, timeout: float) -> Call[BatchReport]:
        if not (isinstance(source, str) and source.isprintable() and source.strip(".")):
            raise InputError(f"ingest takes the name of a source first, as text, not {source!r:.60}.")
        body, media_type = encode_rows(data)
        # Always a key, since it is what makes another try safe.
        key = uuid.uuid4().hex if idempotency_key is None else _header_text(idempotency_key, "idempotency_key")
        advice = f' The rows may be stored or not: send them again with idempotency_key="{key}", and they count once.'
        url = httpx.URL(f"{self.url}/v1/sources/{quote(source, safe='')}/rows")
        headers = {"Content-Type": media_type, "Idempotency-Key": key}
        return Call(url, headers, body, self._attempts(timeout, advice), _read_report)

    def _attempts(self, timeout: float | None, advice: str = "") -> Attempts:
        return Attempts(
            self.url, self._timeout if timeout is None else _checked_seconds(timeout), self._retries, advice
        )

    def _remember(self, selection: object, layout: Layout) -> None:
        with self._lock:
            self._layouts[selection] = layout
            if len(self._layouts) > _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]


def _read_report(response: httpx.Response) -> BatchReport:
    report = orjson.loads(response.content)
    return BatchReport(**{field.name: report[field.name] for field in fields(BatchReport)})


def _as_names(features: object) -> tuple[str, ...] | None:
    if features is None:
        return None
    names = (features,) if isinstance(features, str) or not isinstance(features, Iterable) else tuple(features)
    if not all(issubclass(kind, str) for kind in set(map(type, names))):
        raise InputError(f"features is a list of names or globs, not {features!r:.200}")
    return names


def _checked_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        parsed = None
    if parsed is None or parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        raise InputError(f'A server\'s URL is as in "http://127.0.0.1:8000", not {url!r}.')
    return parsed


def _checked_seconds(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"timeout is a number of seconds above 0, not {seconds!r}.")
    return seconds


def _header_text(value: object, name: str) -> str:
    """Does not quote the value, which may be a secret."""
    text = value.strip() if isinstance(value, str) else ""
    if not (text and text.isascii() and text.isprintable()):
        raise InputError(f"{name} has to be printable ASCII text, since it is sent in a header.")
    return text
