"""The online store: the event log's rows, grouped by lookup key, in LMDB."""

from fulmen.platform.online.layout import ONLINE_FORMAT
from fulmen.platform.online.store import OnlineStore

__all__ = ["ONLINE_FORMAT", "OnlineStore"]
