"""Forks consumers, which die at random moments. It needs its own process: python -m tests.support.killed_consumers DIR.

It prints how many messages had been committed after each death.
"""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from fulmen.jobs import consume
from fulmen.platform.settings import load_settings
from fulmen.platform.stores import Stores
from fulmen.platform.streams.kafka import TopicReader
from fulmen.platform.streams.status import describe_streams
from tests.support.crashes import exit_code, fork

KILLS = 100
BATCH = 10


def run_consumer(stores, after_commit=lambda seconds, stop: None, before_commit=lambda: None):
    (source,) = stores.settings.streams
    stop, commit = threading.Event(), consume.commit

    def watched(*arguments, **keywords):
        before_commit()
        start = time.monotonic()
        committed = commit(*arguments, **keywords)
        after_commit(time.monotonic() - start, stop)
        return committed

    consume.commit = watched
    consume.StreamConsumer(stores, source, stop, until_idle=True).run(waits_for=())
    consume.commit = commit


def warm_up(settings):
    """Loads the kernels, and returns how long a commit takes."""
    times = []

    def note(seconds, stop):
        times.append(seconds)
        if len(times) == 5:
            stop.set()

    run_consumer(Stores(settings), note)
    return min(times)


def doomed(settings, seconds):
    """SIGALRM has no handler, so it ends the process wherever that is, as SIGKILL would."""

    def set_timer():
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, seconds)

    def after_commit(_, stop):
        commits.append(None)
        if len(commits) == 4:
            os.kill(os.getpid(), signal.SIGALRM)

    commits = []
    run_consumer(Stores(settings), after_commit, set_timer)


def main(root):
    settings, chance = load_settings(root), random.Random(0)
    fetch = TopicReader.fetch
    TopicReader.fetch = lambda self, seconds, most=BATCH: fetch(self, seconds, most)
    commit_seconds, kills = warm_up(settings), 0
    while kills < KILLS:
        # Two at once read the same partitions, so each is the other's zombie.
        lives = [chance.uniform(0.0001, 4 * commit_seconds) for _ in range(chance.choice([1, 2]))]
        children = [fork(lambda: doomed(settings, seconds)) for seconds in lives]
        assert [exit_code(child) for child in children] == [-signal.SIGALRM] * len(children)
        kills += len(children)
        print(describe_streams(Stores(settings))[0].messages)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
