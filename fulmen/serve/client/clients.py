"""The client, for threads and for asyncio."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Generic, Self, TypeAlias, TypeVar

import httpx
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.masking import masked
from fulmen.platform.facades import Result
from fulmen.serve.client.calls import BatchReport, Call, Calls

_Value = TypeVar("_Value")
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

    def _make(self, call: Call[_Value]) -> _Value:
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

    async def _make(self, call: Call[_Value]) -> _Value:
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
