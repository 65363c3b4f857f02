"""Follows a page as its reader would, in the current folder.

`fulmen` runs in this process. `fulmen serve` runs as far as it would start Ray, and then gets a server in a thread, on
a free port of loopback. That server's address takes the place of the manual's, and an example may name no other.
"""

import doctest
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import fulmen as fm
from fulmen.cli import main
from tests.support.api import served

_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")
_HOST_IN_URL = re.compile(r"://([^/\s\"']*)")
_CAPTURED = re.compile(r"export (\w+)=\$\((.*)\)")
_STRICT_CURL = 'curl() { command curl --disable --silent --show-error --fail-with-body --noproxy "*" "$@"; }\n'
_PARSERS = {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load}


class Reader:
    def __init__(self, monkeypatch, leaving):
        self.names = {"fm": fm, "__name__": "manual"}
        #: Whether a definition file has been saved since the last release.
        self.has_drafts = False
        self.monkeypatch, self.leaving = monkeypatch, leaving
        self._address = None
        monkeypatch.setattr("fulmen.serve.server.serving", self._serving)
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def follow(self, block):
        if block.not_run:
            return
        if block.file:
            Path(block.file).parent.mkdir(exist_ok=True)
            Path(block.file).write_text(block.text, encoding="utf-8")
            self.has_drafts |= block.language == "python"
        elif block.language == "python":
            self._run_python(block)
        elif block.language == "pycon":
            self._run_session(block)
        elif block.language in ("sh", "console"):
            for command, shown in block.commands():
                printed = self.run(command)
                assert not shown or _matches(self._pointed(shown), printed), f"{block.place}: it printed\n{printed}"
        elif block.language in _PARSERS:
            assert _PARSERS[block.language](block.text)
        else:
            assert block.language in ("text", "promql"), f"{block.place} does not name a language that is known here"

    def run(self, command):
        """What one shell command prints. It has to succeed, unless it says `# exits with 1`."""
        if captured := _CAPTURED.match(command):
            self.monkeypatch.setenv(captured[1], self._in_process(main, shlex.split(captured[2]))[1].strip())
            return ""
        command = self._pointed(command)
        words = shlex.split(command, comments=True)
        assert words[0] not in ("curl", "python") or self._address in command, f"Name the server in: {command}"
        status, printed = 0, ""
        match words:
            case ["fulmen", *arguments]:
                status, out, err = self._in_process(main, words)
                printed = err + out
                self.has_drafts &= arguments != ["release"]
            case ["python", script, *_]:
                status, printed, _ = self._in_process(lambda: runpy.run_path(script, run_name="__main__"), words[1:])
            case ["cd", folder]:
                self.monkeypatch.chdir(folder)
            case ["export", assignment]:
                self.monkeypatch.setenv(*assignment.split("=", 1))
            case ["cat" | "curl" | "mkdir", *_]:
                ended = subprocess.run(["bash", "-c", _STRICT_CURL + command], capture_output=True, text=True)
                status, printed = ended.returncode, ended.stderr + ended.stdout
            case _:
                pytest.fail(f"Teach the reader this command, or mark its block as not run: {command}")
        assert status == ("# exits with 1" in command), f"{command}\n{printed}"
        return printed

    def serve(self, settings):
        server = self.leaving.enter_context(served(SimpleNamespace(settings=settings)))
        self._address = server.url.removeprefix("http://")
        return server

    @contextmanager
    def _serving(self, settings):
        yield SimpleNamespace(url=self.serve(settings).url, wait=lambda: None)

    def _pointed(self, text):
        assert self._address or not _ADDRESS.search(text), f"No server is running for: {text}"
        text = _ADDRESS.sub(self._address or "", text)
        assert set(_HOST_IN_URL.findall(text)) <= {self._address}, f"This names a host that is not the test's: {text}"
        return text

    def _in_process(self, function, arguments):
        self.monkeypatch.setattr(sys, "argv", arguments)
        status = 0
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            try:
                function()
            except SystemExit as ending:
                status = ending.code or 0
        return status, out.getvalue(), err.getvalue()

    def _run_python(self, block):
        before = set(self.names)
        exec(compile(self._pointed(block.text), block.place, "exec"), self.names)
        for name in sorted(set(self.names) - before):
            if name.startswith("test_"):
                self.names[name]()

    def _run_session(self, block):
        session = doctest.DocTestParser().get_doctest(self._pointed(block.text), self.names, block.place, None, 0)
        runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
        outcome = runner.run(session, out=report.append, clear_globs=False)
        assert outcome.attempted
        assert not outcome.failed, "".join(report)
        self.names = session.globs


def _matches(shown, printed):
    """A page may break a line anywhere, and `...` stands for any text."""
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(pattern, "".join(printed.split())) is not None


def forget_settings(monkeypatch):
    """A developer's own variables could point an example at real stores."""
    for name in [name for name in os.environ if name.startswith("FULMEN_")]:
        monkeypatch.delenv(name)
