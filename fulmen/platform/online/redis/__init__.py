"""The online store in Redis or Valkey, alone or as a cluster. Importing it needs the extra "redis"."""

from fulmen.platform.online.redis.store import RedisStore

__all__ = ["RedisStore"]
