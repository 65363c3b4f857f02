"""Load on `/v1/features`: each connection sends its next request as soon as it has an answer."""

import selectors
import socket
import time
from contextlib import ExitStack
from itertools import count

MAX_REQUESTS = 200_000
CHECKED_EVERY = 500


class _Connection:
    """The least that speaks HTTP to this server, so that the client takes little of the machine."""

    def __init__(self, address, headers):
        self.socket = socket.create_connection(address, timeout=60)
        self._head = "POST /v1/features HTTP/1.1\r\nHost: localhost\r\n" + "".join(
            f"{name}: {value}\r\n" for name, value in headers.items()
        )
        self._buffer = bytearray(1 << 20)

    def send(self, number, body):
        self.number, self.sent, self._filled, self._end = number, time.perf_counter(), 0, None
        self.socket.sendall(f"{self._head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def receive(self):
        """The body, once it is whole."""
        received = self.socket.recv_into(memoryview(self._buffer)[self._filled :])
        assert received, "The server closed a connection."
        self._filled += received
        if self._end is None and (blank := self._buffer.find(b"\r\n\r\n", 0, self._filled)) >= 0:
            head = self._buffer[:blank].lower()
            assert head.startswith(b"http/1.1 200"), self._buffer[: self._filled]
            self._start = blank + 4
            self._end = self._start + int(head.partition(b"content-length:")[2].split()[0])
        return memoryview(self._buffer)[self._start : self._end] if self._filled == self._end else None


def press(address, headers, body, connections, seconds):
    """The seconds that each request took, and some of the answers by their number. `body` takes that number."""
    times, kept, numbers = [], {}, count()
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())
        for _ in range(connections):
            connection = _Connection(address, headers)
            waiting.register(stack.enter_context(connection.socket), selectors.EVENT_READ, connection)
            connection.send(number := next(numbers), body(number))
        deadline = time.perf_counter() + seconds
        while waiting.get_map():
            ready = waiting.select(60)
            assert ready, "The server stopped answering."
            for key, _ in ready:
                if (answer := (connection := key.data).receive()) is None:
                    continue
                times.append((now := time.perf_counter()) - connection.sent)
                if connection.number % CHECKED_EVERY == 0:
                    kept[connection.number] = bytes(answer)
                if now < deadline and len(times) < MAX_REQUESTS:
                    connection.send(number := next(numbers), body(number))
                else:
                    waiting.unregister(key.fileobj)
    return times, kept
