"""Real replicas in this process, whose canaries a test decides."""

from fulmen.jobs.release.api import finish
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.stores import Stores
from fulmen.serve.replica import Replica


class ScriptedReplica(Replica):
    """`gate` stands in for the comparison of two plans. It gets the proposed engine and the changed names."""

    def __init__(self, project, gate=lambda engine, changed: None, name="only", **settings):
        self.gate, self.project = gate, project
        #: The changed names of each canary, the requests that they were given, and their rules.
        self.rollouts, self.queries, self.rules = [], [], []
        #: The releases that it has begun to build, None for the committed one. Each is passed to `on_build` first.
        self.builds, self.on_build = [], lambda release: None
        # A long lease, so that none is missed on a busy machine.
        super().__init__(project.settings.model_copy(update={"lease_seconds": 300} | settings), name)

    @property
    def engine(self):
        return self.live.engine

    def finish(self, ticket):
        return finish(Stores(self.project.settings), DaemonThreads(), ticket)

    def _build(self, release):
        self.builds.append(release)
        self.on_build(release)
        return super()._build(release)

    def _judge(self, pending, queries, changed, rules):
        self.rollouts.append(sorted(changed))
        self.queries += queries
        self.rules.append(rules)
        return self.gate(pending.live.engine, changed)
