"""When a call is tried again, and what it raises once it is not. No I/O, so both clients share it."""

import random
import time
from contextlib import suppress

import httpx
import orjson

from fulmen.errors import AccessError, ConflictError, InputError, NotFoundError, UnavailableError

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_ERRORS = {401: AccessError, 403: AccessError, 404: NotFoundError, 409: ConflictError}
_MOST_CHARACTERS_QUOTED = 300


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
        return f"{response.status_code} {response.reason_phrase}: {response.text[:_MOST_CHARACTERS_QUOTED].strip()}"
