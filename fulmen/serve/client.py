"""The Python client of the HTTP API, for threads and for asyncio. It loads neither Ray, Numba nor FastAPI.

`Client` and `AsyncClient` differ only in how they wait. Their base class builds each `_Call`: what to send, when to try
again, and how to read the answer.
"""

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
from dataclasses import dataclass, fields
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, Self, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
import orjson
import pyarrow as pa
from cachetools import LRUCache
from numpy.typing import NDArray

from fulmen.errors import AccessError, ConflictError, InputError, NotFoundError, NotReadyError, UnavailableError
from fulmen.masking import masked
from fulmen.operators.types import SECOND, DType
from fulmen.planner.requests import Rows, Times, naming_request, split_requests
from fulmen.planner.result import CANDIDATES_PREFIX, Places, Result, Results, not_a_number
from fulmen.platform.runtime.network import is_loopback
from fulmen.serve.encoding import (
    ARROW_STREAM,
    BatchReport,
    DenseAnswer,
    DenseBatchAnswer,
    Layout,
    decode_dense,
    decode_dense_batch,
    decode_scores,
    dense_headers,
)

TOKEN_VARIABLE = "FULMEN_TOKEN"

# The time-outs are longer than a server's default deadlines, so that its more helpful errors arrive first.
_GET_SECONDS = 35
_INGEST_SECONDS = 150
_RETRIES = 3
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 2
_RETRIED_STATUSES = (408, 429, 502, 503, 504)
_ERRORS = {401: AccessError, 403: AccessError, 404: NotFoundError, 409: ConflictError}
_MAX_QUOTED_CHARACTERS = 300
_MAX_LAYOUTS = 256
# Servers close a connection that has been idle for five seconds, so the client drops it just before that.
_CONNECTION_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=4)
_JSON = "application/json"
# Times go through `_jsonable`, which handles pandas' NaT, and offsets that are not whole minutes.
_JSON_OPTIONS = orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_NON_STR_KEYS

_Value = TypeVar("_Value")
_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)
_Answer = TypeVar("_Answer", DenseAnswer, DenseBatchAnswer)


class RemoteResult(Result):
    """A server's answer, in the same forms as the engine's `RunResult`."""

    def __init__(self, answer: DenseAnswer, replica: str | None = None) -> None:
        self._answer, self.replica, self.candidate_count = answer, replica, answer.candidates
        #: The same for all results with these names and types.
        self.layout: str = answer.layout.id
        self._shape = 1 if answer.candidates is None else answer.candidates, len(answer.layout.types)

    @property
    def plan(self) -> str:
        return self._answer.plan

    @property
    def at(self) -> datetime:
        return self._answer.at

    @property
    def errors(self) -> dict[str, str]:
        return self._answer.errors

    @property
    def names(self) -> list[str]:
        return list(self._answer.layout.types)

    @property
    def ready(self) -> NDArray[np.bool_]:
        ready, layout = np.ones(self._shape, np.bool_), self._answer.layout
        if self.errors:
            ready[:] = ~np.fromiter(map(self.errors.__contains__, layout.types), np.bool_)
        for name, bits in self._answer.ready_bits.items():
            places = layout.places[name]
            cells = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(ready) * len(places))
            ready[:, places] = cells.reshape(len(ready), len(places))
        return ready

    def to_dict(self) -> dict[str, Any]:
        return self._answer.to_dict()

    def to_numpy(self) -> NDArray[np.float64]:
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
        rows, arrays = self._shape[0], [None] * self._shape[1]
        for _, places, values in self._lists():
            by_row = np.arange(len(values)).reshape(-1, len(places))
            by_feature = values.take(np.broadcast_to(by_row, (rows, len(places))).ravel("F"))
            for number, place in enumerate(places.tolist()):
                arrays[place] = by_feature.slice(number * rows, rows)
        return pa.Table.from_arrays(arrays, names=self.names)

    def to_dense(self) -> pa.RecordBatch:
        """The batch as the server sent it: one fixed-size list for each type, in the order of `names`."""
        return self._answer.lists.replace_schema_metadata()

    def _lists(self) -> Iterator[tuple[str, NDArray[np.intp], pa.Array]]:
        for name, places in self._answer.layout.places.items():
            yield name, places, self._answer.values(name)

    def _dense_form(self) -> tuple[pa.RecordBatch, Places]:
        return self.to_dense(), self._answer.layout.places


class RemoteResults(Results):
    """A server's answer to many requests."""

    def __init__(self, answer: DenseBatchAnswer, replica: str | None = None) -> None:
        super().__init__([request["candidates"] for request in answer.requests])
        self._answer, self._replica = answer, replica

    def result(self, number: int) -> RemoteResult:
        return RemoteResult(self._answer.answer(number), self._replica)

    def _stack(self, owners: NDArray[np.int64]) -> RemoteResult:
        return RemoteResult(self._answer.stacked(owners))

    @cached_property
    def errors(self) -> dict[int, dict[str, str]]:
        return {number: request["errors"] for number, request in enumerate(self._answer.requests) if request["errors"]}


def _known_type(list_name: str) -> DType:
    spelling = list_name.removeprefix(CANDIDATES_PREFIX)
    try:
        return DType(spelling)
    except ValueError:
        raise InputError(
            f'The type "{spelling}" is newer than this client. Use to_dict() or to_arrow(), or upgrade Fulmen.'
        ) from None


@dataclass
class _Call(Generic[_Value]):
    """One request with its retries. It has to be safe to repeat."""

    url: httpx.URL
    headers: dict[str, str]
    body: bytes
    read: Callable[[httpx.Response], _Value]
    #: On the monotonic clock.
    deadline: float
    retries: int
    #: The server's URL, and a sentence to end with, for the error if the call fails.
    server: str
    advice: str = ""
    failures: int = 0

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)

    def value_of(self, response: httpx.Response) -> _Value:
        try:
            return self.read(response)
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, StopIteration):
            raise UnavailableError(f"What {self.url} sent is not an answer of a Fulmen server.") from None

    def pause_after(self, outcome: httpx.Response | Exception) -> float:
        """The seconds to wait after a failure. Raises if another try is of no use, or there is no time for one."""
        retry_after = 0.0
        if isinstance(outcome, Exception):
            is_late = isinstance(outcome, httpx.TimeoutException | TimeoutError)
            cause = "it timed out" if is_late else str(outcome) or type(outcome).__name__
        elif _is_not_ready(outcome):
            raise NotReadyError(_detail(outcome))
        elif outcome.status_code in _RETRIED_STATUSES or _is_from_a_proxy(outcome):
            cause = f"{outcome.status_code}: {_detail(outcome)}"
            with suppress(ValueError):
                retry_after = int(outcome.headers.get("Retry-After", 0))
        elif outcome.is_client_error:
            raise _ERRORS.get(outcome.status_code, InputError)(_detail(outcome))
        else:
            raise UnavailableError(_detail(outcome) + self.advice)
        backoff = min(_FIRST_PAUSE_SECONDS * 4**self.failures, _MAX_PAUSE_SECONDS)
        # The jitter keeps the callers that one overload refused from all coming back together.
        pause = max(retry_after, backoff) * random.uniform(1, 1.5)
        self.failures += 1
        if self.failures > self.retries or pause >= self.seconds_left:
            tries = "1 try" if self.failures == 1 else f"{self.failures} tries"
            raise UnavailableError(
                f"{self.server} did not answer in {tries}: {cause.rstrip('.')}.{self.advice}"
            ) from None
        return pause


class _BaseClient(Generic[_Http]):
    _http_type: type[_Http]

    def __init__(self, url: str, token: str | None = None, *, timeout: float = _GET_SECONDS, retries: int = _RETRIES):
        parsed = _checked_url(url)
        if not isinstance(retries, int) or retries < 0:
            raise InputError(f"retries is a whole number from 0 on, not {retries!r}.")
        self._url, self._timeout, self._retries = str(parsed).rstrip("/"), _checked_seconds(timeout), retries
        self._features_url = httpx.URL(f"{self._url}/v1/features")
        self._batch_url = httpx.URL(f"{self._url}/v1/features/batch")
        #: The last layout of each selection of features, so that the server need not send its names again.
        self._layouts: LRUCache[object, Layout] = LRUCache(_MAX_LAYOUTS)
        self._layouts_lock = threading.Lock()
        token = os.environ.get(TOKEN_VARIABLE) if token is None else token
        self._http: _Http = self._http_type(
            headers={"Authorization": f"Bearer {_header_text(token, 'token')}"} if token else {},
            limits=_CONNECTION_LIMITS,
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=not is_loopback(parsed.host),
        )

    def _get_call(
        self, request: object, candidates: object, at: object, features: object, model: object, timeout: float | None
    ) -> _Call[Result]:
        names = _as_names(features)
        body = encode_query(request, candidates, at, names, model)
        return self._dense_call(self._features_url, body, (names, str(model)), decode_dense, RemoteResult, timeout)

    def _get_many_call(
        self, requests: object, candidates: object, at: object, features: object, model: object, timeout: float | None
    ) -> _Call[Results]:
        names, entries = _as_names(features), []
        for number, request in enumerate(split_requests(requests, candidates, at)):
            with naming_request(number):
                entries.append(orjson.Fragment(_to_json(_request_entry(*request))))
        body = _to_json({"requests": entries} | _selection(names, model))
        return self._dense_call(self._batch_url, body, (names, str(model)), decode_dense_batch, RemoteResults, timeout)

    def _predict_call(
        self, request: object, candidates: object, at: object, model: object, timeout: float | None
    ) -> _Call[dict[str, NDArray[Any]]]:
        if not (isinstance(model, str) and model.isprintable() and model.strip(".")):
            raise InputError(f'a model is asked for by name, as in model="ranker" or "ranker@4", not by {model!r:.60}')
        url = httpx.URL(f"{self._url}/v1/models/{quote(model, safe='')}/predict")
        headers, body = (
            {"Accept": ARROW_STREAM, "Content-Type": _JSON},
            encode_query(request, candidates, at, None, None),
        )
        return _Call(url, headers, body, _read_scores, self._deadline(timeout), self._retries, self._url)

    def _dense_call(
        self,
        url: httpx.URL,
        body: bytes,
        selection: object,
        decode: Callable[[bytes, Layout | None], _Answer],
        wrap: Callable[[_Answer, str | None], _Value],
        timeout: float | None,
    ) -> _Call[_Value]:
        # The cache compares its key several times, which is slow for thousands of names. A collision is harmless: the
        # server sends the names whenever its layout is not the one that the request gives.
        key = hash(selection)
        with self._layouts_lock:
            known = self._layouts.get(key)

        def read(response: httpx.Response) -> _Value:
            answer = decode(response.content, known)
            if answer.layout is not known:
                with self._layouts_lock:
                    self._layouts[key] = answer.layout
            return wrap(answer, response.headers.get("Fulmen-Replica"))

        headers = dense_headers(known) | {"Content-Type": _JSON}
        return _Call(url, headers, body, read, self._deadline(timeout), self._retries, self._url)

    def _ingest_call(
        self, source: object, data: object, idempotency_key: str | None, timeout: float
    ) -> _Call[BatchReport]:
        if not (isinstance(source, str) and source.isprintable() and source.strip(".")):
            raise InputError(f"ingest takes the name of a source first, as text, not {source!r:.60}.")
        body, media_type = encode_rows(data)
        # Every batch gets a key, since that is what makes a retry safe.
        key = uuid.uuid4().hex if idempotency_key is None else _header_text(idempotency_key, "idempotency_key")
        advice = f' The rows may be stored or not: send them again with idempotency_key="{key}", and they count once.'
        url = httpx.URL(f"{self._url}/v1/sources/{quote(source, safe='')}/rows")
        headers = {"Content-Type": media_type, "Idempotency-Key": key}
        return _Call(url, headers, body, _read_report, self._deadline(timeout), self._retries, self._url, advice)

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else _checked_seconds(timeout))

    def _check_open(self) -> None:
        if self._http.is_closed:
            raise InputError("This client has been closed. Make a new one.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({masked(self._url)!r})"


class Client(_BaseClient[httpx.Client]):
    """A server's features, as an engine gives them. It is thread-safe and keeps its connections: make one and share it.

    `token` defaults to the variable FULMEN_TOKEN. `timeout` is the seconds for one `get`, with all of its `retries`.
    """

    _http_type = httpx.Client

    def get(
        self,
        request: Mapping[str, object],
        candidates: Rows | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Result:
        """A model's features, or some by name, glob or `name@3`, or all, from the rows before `at` (now)."""
        return self._send(self._get_call(request, candidates, at, features, model, timeout))

    def get_many(
        self,
        requests: Rows,
        candidates: Sequence[Rows | None] | None = None,
        at: Times | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Results:
        """As `get`, for a list or a table of requests. `candidates` has an entry for each, and `at` may have."""
        return self._send(self._get_many_call(requests, candidates, at, features, model, timeout))

    def predict(
        self,
        request: Mapping[str, object],
        candidates: Rows | None = None,
        at: datetime | str | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> dict[str, NDArray[Any]]:
        """An array for each output of a model's ONNX file. It raises NotReadyError if a value is not ready."""
        return self._send(self._predict_call(request, candidates, at, model, timeout))

    def ingest(
        self, source: str, data: object, *, idempotency_key: str | None = None, timeout: float = _INGEST_SECONDS
    ) -> BatchReport:
        """Stores all of a list of dicts, an Arrow table or a DataFrame, or none of it. A retry never doubles a row."""
        return self._send(self._ingest_call(source, data, idempotency_key, timeout))

    def _send(self, call: _Call[_Value]) -> _Value:
        self._check_open()
        while True:
            try:
                response = self._http.post(call.url, content=call.body, headers=call.headers, timeout=call.seconds_left)
            except httpx.RequestError as error:
                time.sleep(call.pause_after(error))
                continue
            if response.is_success:
                return call.value_of(response)
            time.sleep(call.pause_after(response))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient[httpx.AsyncClient]):
    """`Client`, for the tasks of one asyncio event loop."""

    _http_type = httpx.AsyncClient

    async def get(
        self,
        request: Mapping[str, object],
        candidates: Rows | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Result:
        """As `Client.get`."""
        return await self._send(self._get_call(request, candidates, at, features, model, timeout))

    async def get_many(
        self,
        requests: Rows,
        candidates: Sequence[Rows | None] | None = None,
        at: Times | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> Results:
        """As `Client.get_many`."""
        return await self._send(self._get_many_call(requests, candidates, at, features, model, timeout))

    async def predict(
        self,
        request: Mapping[str, object],
        candidates: Rows | None = None,
        at: datetime | str | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
    ) -> dict[str, NDArray[Any]]:
        """As `Client.predict`."""
        return await self._send(self._predict_call(request, candidates, at, model, timeout))

    async def ingest(
        self, source: str, data: object, *, idempotency_key: str | None = None, timeout: float = _INGEST_SECONDS
    ) -> BatchReport:
        """As `Client.ingest`."""
        return await self._send(self._ingest_call(source, data, idempotency_key, timeout))

    async def _send(self, call: _Call[_Value]) -> _Value:
        self._check_open()
        while True:
            try:
                async with asyncio.timeout(call.seconds_left):
                    response = await self._http.post(call.url, content=call.body, headers=call.headers, timeout=None)
            except (httpx.RequestError, TimeoutError) as error:
                await asyncio.sleep(call.pause_after(error))
                continue
            if response.is_success:
                return call.value_of(response)
            await asyncio.sleep(call.pause_after(response))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def encode_query(
    request: object, candidates: object, at: object, features: Sequence[str] | None, model: object
) -> bytes:
    return _to_json(_request_entry(request, candidates, at) | _selection(features, model))


def _selection(features: Sequence[str] | None, model: object) -> dict[str, object]:
    _refuse_empty("model", model)
    return {"features": features, "model": model, "keep_empty": True}


def _refuse_empty(name: str, value: object) -> None:
    """The server would take an empty text for "left out", and answer with every feature, or as of now."""
    if isinstance(value, str) and not value:
        raise InputError(f"{name} is empty. Give it a value, or leave it out.")


def _request_entry(request: object, candidates: object, at: object) -> dict[str, object]:
    if not isinstance(request, Mapping):
        raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
    _refuse_empty("at", at)
    # NaT and NaN are sent as null, which would mean now.
    if at is not None and _to_json(at) == b"null":
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    if hasattr(candidates, "__arrow_c_stream__"):
        candidates = _table(candidates).to_pylist()
    return {"request": request, "candidates": candidates, "at": at}


def encode_rows(data: object) -> tuple[bytes, str]:
    """The body and its media type."""
    if hasattr(data, "__arrow_c_stream__"):
        table, sink = _table(data), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes(), ARROW_STREAM
    if isinstance(data, list | tuple) and not any(isinstance(row, str | os.PathLike) for row in data):
        return _to_json(data), _JSON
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
        return orjson.dumps(value, _jsonable, _JSON_OPTIONS)
    except TypeError as error:
        raise InputError(f"A value cannot be sent as JSON: {error}") from None


def _jsonable(value: object) -> object:
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime) and (offset := value.utcoffset()):
        return (value.replace(tzinfo=None) - offset).isoformat() + "Z"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value.astype("M8[us]"))
    # Converting to Python's numbers widens a float32 in the same way as the engine does.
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


def _read_scores(response: httpx.Response) -> dict[str, NDArray[Any]]:
    return decode_scores(response.content)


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
    """The error does not quote the value, which may be a secret."""
    text = value.strip() if isinstance(value, str) else ""
    if not (text and text.isascii() and text.isprintable()):
        raise InputError(f"{name} has to be printable ASCII text, since it is sent in a header.")
    return text


def _is_from_a_proxy(response: httpx.Response) -> bool:
    """Serve's proxies answer with 500 where others use 502, 503 or 504. A replica names itself in its own answers."""
    return response.status_code == httpx.codes.INTERNAL_SERVER_ERROR and "Fulmen-Replica" not in response.headers


def _is_not_ready(response: httpx.Response) -> bool:
    with suppress(ValueError, TypeError):
        return "not_ready" in orjson.loads(response.content)
    return False


def _detail(response: httpx.Response) -> str:
    try:
        return str(orjson.loads(response.content)["detail"])
    except (ValueError, KeyError, TypeError):
        # The answer is not Fulmen's. It may be a proxy's error page.
        return f"{response.status_code} {response.reason_phrase}: {response.text[:_MAX_QUOTED_CHARACTERS].strip()}"
