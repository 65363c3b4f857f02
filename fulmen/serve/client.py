"""The Python client of the HTTP API, for threads and for asyncio. It loads neither Ray nor Numba."""

import asyncio
import base64
import math
import os
import random
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Generic, Self, TypeAlias, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import AccessError, ConflictError, InputError, NotFoundError, UnavailableError
from fulmen.masking import masked
from fulmen.operators.types import SECOND, DType
from fulmen.planner.printing import CANDIDATES_PREFIX, as_html, as_text, not_a_number
from fulmen.platform.facades import Result
from fulmen.serve.addresses import is_loopback
from fulmen.serve.encoding import ARROW_STREAM, DenseAnswer, Layout, decode_dense, dense_headers

# When a call is tried again, and what it raises once it is not. No I/O, so both clients share it.

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_ERRORS = {401: AccessError, 403: AccessError, 404: NotFoundError, 409: ConflictError}
_MAX_CHARACTERS_QUOTED = 300


class Attempts:
    """For one call, which has to be safe to repeat."""

    def __init__(self, url: str, seconds: float, retries: int, advice: str = "") -> None:
        self._url, self._retries, self._advice = url, retries, advice
        self._deadline = time.monotonic() + seconds
        self._failures = 0

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def pause_after(self, outcome: httpx.Response | Exception) -> float:
        """The seconds to wait after a failure. Raises if another try is of no use, or there is no time for one."""
        asked_for = 0.0
        if isinstance(outcome, Exception):
            is_late = isinstance(outcome, httpx.TimeoutException | TimeoutError)
            cause = "it timed out" if is_late else str(outcome) or type(outcome).__name__
        elif outcome.status_code in _PASSING_STATUSES or _is_from_a_proxy(outcome):
            cause = f"{outcome.status_code}: {_detail(outcome)}"
            with suppress(ValueError):
                asked_for = int(outcome.headers.get("Retry-After", 0))
        elif outcome.is_client_error:
            raise _ERRORS.get(outcome.status_code, InputError)(_detail(outcome))
        else:
            raise UnavailableError(_detail(outcome) + self._advice)
        # At random, so that the callers that one overload refused do not all come back together.
        pause = max(asked_for, min(_FIRST_PAUSE * 4**self._failures, _LONGEST_PAUSE)) * random.uniform(1, 1.5)
        self._failures += 1
        if self._failures > self._retries or pause >= self.seconds_left:
            tries = "1 try" if self._failures == 1 else f"{self._failures} tries"
            raise UnavailableError(
                f"{self._url} did not answer in {tries}: {cause.rstrip('.')}.{self._advice}"
            ) from None
        return pause


def _is_from_a_proxy(response: httpx.Response) -> bool:
    """Serve's proxies answer with 500 where others use 502, 503 or 504. A replica names itself in its own answers."""
    return response.status_code == httpx.codes.INTERNAL_SERVER_ERROR and "Fulmen-Replica" not in response.headers


def _detail(response: httpx.Response) -> str:
    try:
        return str(orjson.loads(response.content)["detail"])
    except (ValueError, KeyError, TypeError):
        # A proxy's page.
        return f"{response.status_code} {response.reason_phrase}: {response.text[:_MAX_CHARACTERS_QUOTED].strip()}"


# A caller's Python values as the bodies of requests.

JSON = "application/json"

# Times go through `_plain`, which knows pandas' missing time and offsets that are no whole minutes.
_OPTIONS = orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_NON_STR_KEYS


def encode_query(
    request: object, candidates: object, at: object, features: Sequence[str] | None, model: object
) -> bytes:
    if not isinstance(request, Mapping):
        raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
    # The server would take these for "left out", and answer with every feature, or as of now.
    for name, value in (("model", model), ("at", at)):
        if isinstance(value, str) and not value:
            raise InputError(f"{name} is empty. Give it a value, or leave it out.")
    # NaT and NaN are sent as null, which would mean now.
    if at is not None and _to_json(at) == b"null":
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    if hasattr(candidates, "__arrow_c_stream__"):
        candidates = _table(candidates).to_pylist()
    query = {"request": request, "candidates": candidates, "at": at, "features": features, "model": model}
    return _to_json(query | {"keep_empty": True})


def encode_rows(data: object) -> tuple[bytes, str]:
    """The body and its media type."""
    if hasattr(data, "__arrow_c_stream__"):
        table, sink = _table(data), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes(), ARROW_STREAM
    if isinstance(data, list | tuple) and not any(isinstance(row, str | os.PathLike) for row in data):
        return _to_json(data), JSON
    raise InputError(
        f"A client sends a list of dicts, an Arrow table or a DataFrame, not a {type(data).__name__}. "
        "Load files with `fulmen ingest`."
    )


def _table(given: Any) -> pa.Table:
    try:
        return pa.table(given)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The table cannot be sent as Arrow: {error}") from None


def _to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, _plain, _OPTIONS)
    except TypeError as error:
        raise InputError(f"A value cannot be sent as JSON: {error}") from None


def _plain(value: object) -> object:
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime) and (offset := value.utcoffset()):
        return (value.replace(tzinfo=None) - offset).isoformat() + "Z"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value.astype("M8[us]"))
    # Through Python's own numbers, so that a float32 is widened as the engine widens it.
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


# A server's answer, in the forms that the engine's result has.


class RemoteResult:
    """The features of one request. It owns its memory: later calls do not change it."""

    def __init__(self, answer: DenseAnswer) -> None:
        self._answer = answer
        #: The ID of the plan that computed it.
        self.plan: str = answer.plan
        self.at: datetime = answer.at
        #: The cause for each feature that is not ready, for one candidate or more.
        self.errors: dict[str, str] = answer.errors
        #: The same for all results with these names and types.
        self.layout: str = answer.layout.id
        #: None if the request had no list of candidates.
        self.candidate_count: int | None = answer.candidates
        self._shape = 1 if answer.candidates is None else answer.candidates, len(answer.layout.types)

    @property
    def names(self) -> list[str]:
        return list(self._answer.layout.types)

    @property
    def ready(self) -> NDArray[np.bool_]:
        """Shaped like `to_numpy()`: false where a value could not be computed. A null that was computed is ready."""
        ready, layout = np.ones(self._shape, np.bool_), self._answer.layout
        if self.errors:
            ready[:] = ~np.fromiter(map(self.errors.__contains__, layout.types), np.bool_)
        for name, bits in self._answer.ready_bits.items():
            places = layout.places[name]
            cells = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(ready) * len(places))
            ready[:, places] = cells.reshape(len(ready), len(places))
        return ready

    def to_dict(self) -> dict[str, Any]:
        """Each feature's value, with None for null, or a list of values where it varies by candidate."""
        return self._answer.to_dict()

    def to_numpy(self) -> NDArray[np.float64]:
        """A row for each candidate, or one row. Null is NaN, and a datetime is seconds since 1970."""
        lists = [(_known_type(name), places, values) for name, places, values in self._lists()]
        if pooled := [(places[0], dtype) for dtype, places, _ in lists if dtype.is_pooled]:
            place, dtype = min(pooled)
            raise not_a_number(self.names[place], dtype)
        matrix = np.empty(self._shape)
        for dtype, places, values in lists:
            plain = values.view(pa.int64()) if dtype is DType.DATETIME else values
            numbers = plain.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, len(places))
            matrix[:, places] = numbers / SECOND if dtype is DType.DATETIME else numbers
        return matrix

    def to_arrow(self) -> pa.Table:
        """A column for each feature, and a row for each candidate or else one row."""
        rows, arrays = self._shape[0], [None] * self._shape[1]
        for _, places, values in self._lists():
            by_row = np.arange(len(values)).reshape(-1, len(places))
            by_feature = values.take(np.broadcast_to(by_row, (rows, len(places))).ravel("F"))
            for number, place in enumerate(places.tolist()):
                arrays[place] = by_feature.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_dense(self) -> pa.RecordBatch:
        """As it came: one fixed-size list for each type, its features in the order of `names`."""
        return self._answer.lists.replace_schema_metadata()

    def _lists(self) -> Iterator[tuple[str, NDArray[np.intp], pa.Array]]:
        for name, places in self._answer.layout.places.items():
            yield name, places, self._answer.values(name)

    def __repr__(self) -> str:
        return as_text(self, self._answer.layout.places)

    def _repr_html_(self) -> str:
        return as_html(self, self._answer.layout.places)


def _known_type(list_name: str) -> DType:
    spelling = list_name.removeprefix(CANDIDATES_PREFIX)
    try:
        return DType(spelling)
    except ValueError:
        raise InputError(
            f'The type "{spelling}" is newer than this client. Use to_dict() or to_arrow(), or upgrade Fulmen.'
        ) from None


# What the two clients send, and what they make of the answers. No I/O.

TOKEN_VARIABLE = "FULMEN_TOKEN"

_MAX_LAYOUTS = 256
# Under the five seconds after which servers close an idle connection, so that a request seldom meets that.
_SECONDS_IDLE = 4
_MAX_CONNECTIONS = 100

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
class ClientCall(Generic[_Value]):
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
            max_connections=_MAX_CONNECTIONS,
            max_keepalive_connections=_MAX_CONNECTIONS,
            keepalive_expiry=_SECONDS_IDLE,
        )
        # A proxy from the environment cannot reach this machine's loopback.
        return {"headers": self._authorization, "limits": limits, "trust_env": not is_loopback(self._base.host)}

    def get(
        self, request: object, candidates: object, at: object, features: object, model: object, timeout: float | None
    ) -> ClientCall[Result]:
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
        return ClientCall(self._features_url, headers, body, self._attempts(timeout), read)

    def ingest(
        self, source: object, data: object, idempotency_key: str | None, timeout: float
    ) -> ClientCall[BatchReport]:
        if not (isinstance(source, str) and source.isprintable() and source.strip(".")):
            raise InputError(f"ingest takes the name of a source first, as text, not {source!r:.60}.")
        body, media_type = encode_rows(data)
        # Always a key, since it is what makes another try safe.
        key = uuid.uuid4().hex if idempotency_key is None else _header_text(idempotency_key, "idempotency_key")
        advice = f' The rows may be stored or not: send them again with idempotency_key="{key}", and they count once.'
        url = httpx.URL(f"{self.url}/v1/sources/{quote(source, safe='')}/rows")
        headers = {"Content-Type": media_type, "Idempotency-Key": key}
        return ClientCall(url, headers, body, self._attempts(timeout, advice), _read_report)

    def _attempts(self, timeout: float | None, advice: str = "") -> Attempts:
        return Attempts(
            self.url, self._timeout if timeout is None else _checked_seconds(timeout), self._retries, advice
        )

    def _remember(self, selection: object, layout: Layout) -> None:
        with self._lock:
            self._layouts[selection] = layout
            if len(self._layouts) > _MAX_LAYOUTS:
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


# The client, for threads and for asyncio.

_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)
_Candidates: TypeAlias = Sequence[Mapping[str, object]] | pa.Table

# Longer than a server's own deadlines by default, whose errors say more.
_GET_SECONDS = 35
_INGEST_SECONDS = 150
_RETRIES = 3


class _Connected(Generic[_Http]):
    _http_type: type[_Http]

    def __init__(self, url: str, token: str | None = None, *, timeout: float = _GET_SECONDS, retries: int = _RETRIES):
        self._calls = Calls(url, token, timeout, retries)
        self._http: _Http = self._http_type(**self._calls.options)

    def _refuse_closed(self) -> None:
        if self._http.is_closed:
            raise InputError("This client has been closed. Make a new one.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({masked(self._calls.url)!r})"


class Client(_Connected[httpx.Client]):
    """A server's features, as an engine gives them. It is thread-safe and keeps its connections: make one and share it.

    `token` defaults to the variable FULMEN_TOKEN. `timeout` is the seconds for one `get`, with all of its `retries`.
    """

    _http_type = httpx.Client

    def get(
        self,
        request: Mapping[str, object],
        candidates: _Candidates | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Result:
        """A model's features, or some by name, glob or `name@3`, or all, from the rows before `at` (now)."""
        return self._make(self._calls.get(request, candidates, at, features, model, timeout))

    def ingest(
        self, source: str, data: object, *, idempotency_key: str | None = None, timeout: float = _INGEST_SECONDS
    ) -> BatchReport:
        """Stores all of a list of dicts, an Arrow table or a DataFrame, or none of it. A retry never doubles a row."""
        return self._make(self._calls.ingest(source, data, idempotency_key, timeout))

    def _make(self, call: ClientCall[_Value]) -> _Value:
        self._refuse_closed()
        while True:
            try:
                seconds = call.attempts.seconds_left
                response = self._http.post(call.url, content=call.body, headers=call.headers, timeout=seconds)
            except httpx.RequestError as error:
                time.sleep(call.attempts.pause_after(error))
                continue
            if response.is_success:
                return call.value_of(response)
            time.sleep(call.attempts.pause_after(response))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connected[httpx.AsyncClient]):
    """`Client`, for the tasks of one asyncio event loop."""

    _http_type = httpx.AsyncClient

    async def get(
        self,
        request: Mapping[str, object],
        candidates: _Candidates | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Result:
        """As `Client.get`."""
        return await self._make(self._calls.get(request, candidates, at, features, model, timeout))

    async def ingest(
        self, source: str, data: object, *, idempotency_key: str | None = None, timeout: float = _INGEST_SECONDS
    ) -> BatchReport:
        """As `Client.ingest`."""
        return await self._make(self._calls.ingest(source, data, idempotency_key, timeout))

    async def _make(self, call: ClientCall[_Value]) -> _Value:
        self._refuse_closed()
        while True:
            try:
                async with asyncio.timeout(call.attempts.seconds_left):
                    response = await self._http.post(call.url, content=call.body, headers=call.headers, timeout=None)
            except (httpx.RequestError, TimeoutError) as error:
                await asyncio.sleep(call.attempts.pause_after(error))
                continue
            if response.is_success:
                return call.value_of(response)
            await asyncio.sleep(call.attempts.pause_after(response))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
