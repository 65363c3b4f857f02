"""The parent's handle on one worker process."""

import os
import signal
import socket
import subprocess
import time
import weakref
from contextlib import suppress
from io import FileIO

import pyarrow as pa

from fulmen.operators.udf import Code
from fulmen.planner.arrow import arrow_type
from fulmen.planner.runner import Outcome
from fulmen.platform.children import Child, end_group, start_module
from fulmen.platform.udf.wire import Message, decode, receive, send

#: For the process to start, and for the first imports of one function.
_SECONDS_TO_START = 60
_SECONDS_TO_EXIT = 1


class WorkerLostError(Exception):
    """The worker hung or died, and has been ended. The text follows the UDF's name."""


class Worker:
    """For one thread at a time. The process ends with this object, or with this process however that ends."""

    def __init__(self) -> None:
        self._numbers: dict[Code, int] = {}
        try:
            self._start()
            self._exchange(_SECONDS_TO_START)
        except (OSError, WorkerLostError) as error:
            raise WorkerLostError(f"has no worker process, because starting one failed: {error}") from None

    def _start(self) -> None:
        self._channel, their_channel = socket.socketpair()
        reading, writing = os.pipe()
        their_lifeline, lifeline = FileIO(reading), FileIO(writing, "w")
        with their_channel, their_lifeline:
            descriptors = [their_channel.fileno(), their_lifeline.fileno()]
            self._process = start_module("fulmen.platform.udf.child", descriptors=descriptors)
        self.end = weakref.finalize(self, _end, self._process, os.getpid(), self._channel, lifeline)

    @property
    def is_alive(self) -> bool:
        return self.end.alive and self._process.poll() is None

    def has(self, code: Code) -> bool:
        return code in self._numbers

    def load(self, code: Code) -> None:
        if code not in self._numbers:
            schema = pa.schema({"result": arrow_type(code.returns)}).serialize()
            number = len(self._numbers)
            self._exchange(_SECONDS_TO_START, schema, kind="load", number=number, name=code.name, source=code.source)
            self._numbers[code] = number

    def call(self, code: Code, arguments: pa.Buffer, seconds: float) -> Outcome:
        self.load(code)
        # The search for the rows that raise gets half the time, so that its last try is not taken for a hang.
        answer = self._exchange(seconds, arguments, kind="call", number=self._numbers[code], seconds=seconds / 2)
        values, failures = decode(answer.body)
        return Outcome(values, failures.to_numpy(), [f"the UDF {code.name} {why}" for why in answer.header["causes"]])

    def _exchange(self, seconds: float, body: pa.Buffer | bytes = b"", /, **header: object) -> Message:
        """Sends the message, if there is one, and waits for the answer. Each first import restarts the clock."""
        imports_end = time.monotonic() + _SECONDS_TO_START
        try:
            self._channel.settimeout(seconds)
            if header:
                send(self._channel, body, **header)
            while (answer := receive(self._channel)).header["kind"] == "importing":
                if time.monotonic() > imports_end + seconds:
                    raise TimeoutError
        except TimeoutError:
            self.end()
            raise WorkerLostError(f"timed out: it was cut off at its deadline of {seconds:.3g} s") from None
        except (EOFError, OSError, ValueError, MemoryError, OverflowError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
            self.end()
            raise WorkerLostError(f"crashed its process ({_how_it_ended(self._process.returncode)})") from None
        except BaseException:
            # After Ctrl-C, the answer that is still to come would be taken for that of the next call.
            self.end()
            raise
        return answer


def _how_it_ended(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"


def _end(process: Child, parent: int, *channels: socket.socket | FileIO) -> None:
    # A forked copy of the parent only lets go.
    if os.getpid() == parent and process.returncode is None:
        end_group(process)
    for channel in channels:
        channel.close()
