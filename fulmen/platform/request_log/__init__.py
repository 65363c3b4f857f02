"""A sample of the requests that replicas answered, with their answers, as Parquet."""

from fulmen.platform.request_log.erasure import erase
from fulmen.platform.request_log.files import RequestLog
from fulmen.platform.request_log.records import Logged, Served, Session

__all__ = ["Logged", "RequestLog", "Served", "Session", "erase"]
