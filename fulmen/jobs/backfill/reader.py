from fulmen.platform.memory_store import LogReader

__all__ = ["LogReader"]
