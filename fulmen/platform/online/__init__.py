"""The online store: the event log's rows, grouped by lookup key, in LMDB or in Redis."""

from fulmen.platform.online.layout import ONLINE_FORMAT
from fulmen.platform.online.protocol import OnlineStore
from fulmen.platform.online.store import LmdbStore

__all__ = ["ONLINE_FORMAT", "LmdbStore", "OnlineStore"]
