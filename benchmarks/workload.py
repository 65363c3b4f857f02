"""The ads-20k project that the benchmarks share."""

import runpy
import shutil
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np

import fulmen as fm
from benchmarks.yardsticks.ads_limit import NOW, generate, limit_for
from fulmen.operators.types import to_micros
from fulmen.platform.authoring.declarations import FeatureDeclared, collecting

DEFINITIONS = Path(__file__).parent / "yardsticks" / "ads_features.py"
USERS = 2000
EVENTS_PER_USER = 1000


def request(number):
    """The fields and time of a request. No two have the same time, and neighbours have users far apart."""
    return {"user_id": number * 997 % USERS}, NOW + timedelta(milliseconds=17 * number)


class Workload:
    """Each part is made when a benchmark first needs it."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def events(self):
        return generate(USERS, EVENTS_PER_USER)

    @cached_property
    def declared(self):
        """Each feature's graph as authoring built it, in the order of the hand-written pass."""
        with collecting() as declared:
            runpy.run_path(str(DEFINITIONS))
        return {entry.name: entry.config for entry in declared if isinstance(entry, FeatureDeclared)}

    def make_project(self, name, events, **more_files):
        """A project with ads-20k and any further definition files, all released."""
        root = self.folder / name
        (root / "features").mkdir(parents=True)
        shutil.copy(DEFINITIONS, root / "features")
        for file, text in more_files.items():
            (root / "features" / f"{file}.py").write_text(text)
        project = fm.Project(root)
        report = project.release()
        assert len(report.released) >= 20_000
        assert not report.rejected
        project.ingest("ad_events", events)
        return project

    @cached_property
    def project(self):
        return self.make_project("ads-20k", self.events)

    @cached_property
    def engine(self):
        engine = self.project.engine()
        engine.warm()
        return engine

    def check(self, number, names, values):
        """Compares the answer to `request(number)` with the hand-written pass."""
        fields, at = request(number)
        self.compare(self.events, fields["user_id"], at, names, values)

    def compare(self, events, user, at, names, values):
        expected = dict(zip(self.declared, limit_for(events, user, to_micros(at))(), strict=True))
        # The hand-written pass takes variance from a sum of squares, so it is the less accurate side.
        np.testing.assert_allclose(np.array(values, float), [expected[name] for name in names], rtol=1e-7, atol=1e-7)
