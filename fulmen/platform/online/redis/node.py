"""One server: its idle connections, and whether it is down."""

import re
import threading
import time
from collections import deque

from redis import RedisError, exceptions

from fulmen.platform.online.redis.address import Address, Endpoint
from fulmen.platform.online.redis.link import Link

#: Redis checks a user's rights for each command inside a script too.
ACL_RULES = "+@read +@write +@scripting +@connection -@dangerous +info +cluster|slots"

_SECONDS_BETWEEN_PROBES = 0.1
#: Probing ends when nobody has asked for the node for this long.
_SECONDS_OF_INTEREST = 10
#: A node is down only for as long as probes keep saying so. This is the most between two, beside their time-out.
_SECONDS_OF_SLACK = 1


class Node:
    """While it is down, a thread finds out when it is back, so that no request has to wait for that."""

    def __init__(self, address: Address, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._address, self._timeout = address, timeout
        self._idle: deque[Link] = deque()
        self._cause, self._down_until, self._asked_at = "", 0.0, 0.0
        self._probing = threading.Lock()

    def failure(self) -> str | None:
        """Why it is down, if it is."""
        self._asked_at = now = time.monotonic()
        return self._cause if now < self._down_until else None

    def take_idle(self) -> Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def connect(self, deadline: float) -> Link:
        return Link(self._address, self.endpoint, deadline)

    def give_back(self, link: Link) -> None:
        self._idle.append(link)
        self._down_until = 0

    def close_idle(self) -> None:
        while link := self.take_idle():
            link.close()

    def suspect(self, cause: str | None) -> None:
        """With a cause, it counts as down at once. Without, the probe decides."""
        if cause is not None:
            self._mark_down(cause)
        if self._probing.acquire(blocking=False):
            self._asked_at = time.monotonic()
            threading.Thread(target=self._probe, daemon=True).start()

    def describe(self, error: RedisError) -> str:
        host, port = self.endpoint
        return self._address.without_password(f"{host}:{port}: {_explained(error)}").rstrip(".")

    def _mark_down(self, cause: str) -> None:
        self._cause, self._down_until = cause, time.monotonic() + self._timeout + _SECONDS_OF_SLACK
        self.close_idle()

    def _probe(self) -> None:
        try:
            while time.monotonic() < self._asked_at + _SECONDS_OF_INTEREST:
                try:
                    link = self.connect(time.monotonic() + self._timeout)
                    # In place of another, or probes would add connections without end.
                    if replaced := self.take_idle():
                        replaced.close()
                    self.give_back(link)
                    return
                except RedisError as error:
                    self._mark_down(self.describe(error))
                time.sleep(_SECONDS_BETWEEN_PROBES)
        finally:
            self._probing.release()


def _explained(error: RedisError) -> RedisError:
    if isinstance(error, exceptions.AskError) or "non local key" in str(error):
        return RedisError("a slot is moving to another node")
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisError("it is full: raise its maxmemory")
    if isinstance(error, exceptions.NoPermissionError) or re.search(
        "ACL failure|user executing the script", str(error)
    ):
        return RedisError(f"its user lacks a right ({error}). It needs the ACL rules ~PREFIX:* {ACL_RULES}")
    return error
