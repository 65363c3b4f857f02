"""Runs `fulmen serve` as a user would, and watches what it starts."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

FULMEN = [sys.executable, "-m", "fulmen"]
PATIENCE = 300


def wait_until(condition, pause=0.05):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    def __init__(self, process):
        self.process = process
        self._started = set()
        self._folders = set()

    @cached_property
    def client(self):
        """Waits for the server to say that it is ready."""
        output = ""
        for line in self.process.stdout:
            if ready := re.match(r"Serving at (\S+)", line):
                return httpx.Client(base_url=ready[1], trust_env=False, timeout=PATIENCE)
            output += line
        raise AssertionError(f"The server ended before it was ready:\n{output}")

    def processes(self):
        """The names of the processes below the command, which are remembered for `leftovers`."""
        names = {}
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                self._started.add(process)
                names[process] = process.name()
                if "fulmen.serve.server:drive" in process.cmdline():
                    self._folders.add(Path(process.cmdline()[-1]))
        return names

    def leftovers(self):
        assert self._started
        assert self._folders
        return [*filter(is_alive, self._started), *filter(Path.exists, self._folders)]

    def stop(self, signal):
        self.processes()
        self.process.send_signal(signal)
        return self.process.wait(PATIENCE)


@contextmanager
def fulmen_serve(root, *options, **variables):
    # Whatever keeps Ray on this machine has to come from Fulmen, not from the environment of the tests.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "FULMEN_"))}
    with subprocess.Popen(
        [*FULMEN, "--project", root, "serve", "--port", "0", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment | variables,
    ) as process:
        command = Command(process)
        try:
            yield command
        finally:
            if "client" in vars(command):
                command.client.close()
            process.terminate()
