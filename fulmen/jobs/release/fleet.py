"""The replicas of a project's running servers."""

from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.registry.views import live_replicas
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores


class ServerFleet:
    def __init__(self, settings: Settings) -> None:
        self._registry = Stores(settings).registry

    def replicas(self) -> list[ReplicaState]:
        return live_replicas(self._registry)
