"""Headless Chromium, for the console's tests and its benchmark."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import PATIENCE

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """Skips the test if the program is missing, unless REQUIRE_SERVERS=1."""
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        advice = "The console's tests need chromium on the PATH. On Debian: apt-get install chromium."
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip)(advice)
    expect.set_options(timeout=PATIENCE * 200)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=PATIENCE * 1000)
        try:
            yield browser
        finally:
            browser.close()
