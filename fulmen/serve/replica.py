"""What one serving process holds, under Ray Serve or without it."""

from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.serve.app import create_app
from fulmen.serve.live import Live


class Replica:
    """Built from the settings alone, and warm by the time that it is constructed."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.name = name
        self.stores = Stores(settings)
        # A request reads this once, so that assigning it changes the plan between requests.
        self.live = Live(self.stores.engine())
        self.app = create_app(name, lambda: self.live)
