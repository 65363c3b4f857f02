"""Where a server's log goes, and the form of its lines."""

import json
import logging
import sys
from logging.handlers import RotatingFileHandler

from fulmen.masking import masked
from fulmen.operators.types import epoch_text
from fulmen.platform.settings import Settings

_HANDLER = "fulmen.serve"
_LOG_FILE_BYTES = 50 << 20
_OLD_LOG_FILES = 3
_LINE_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r"})


class LogFormatter(logging.Formatter):
    """Writes a record as one line of text or JSON, with secrets masked. It includes `extra={"fields": {...}}`."""

    def __init__(self, replica: str, *, as_json: bool) -> None:
        super().__init__()
        self._replica, self._as_json = replica, as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": epoch_text(record.created, "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "replica": self._replica,
            "message": masked(record.getMessage()),
        }
        given = getattr(record, "fields", {})
        fields = {name: masked(value) if isinstance(value, str) else value for name, value in given.items()}
        trace = masked(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            return json.dumps(head | fields | ({"exception": trace} if trace else {}), default=str)
        # Line breaks are escaped, so that a caller's text cannot forge a line of the log.
        words = [str(part).translate(_LINE_BREAKS) for part in head.values()]
        line = " ".join([*words, *(f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())])
        return f"{line}\n{trace}" if trace else line


def start_logging(settings: Settings, replica: str, *, to_file: bool) -> None:
    """Sends this process's "fulmen" loggers to stderr and, with `to_file`, to `data_dir` if this node has it."""
    logger = logging.getLogger("fulmen")
    for handler in [handler for handler in logger.handlers if handler.name == _HANDLER]:
        logger.removeHandler(handler)
        handler.close()
    # Ray Serve replaces sys.stderr with a logger of its own, which would drop or rewrite these lines.
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.__stderr__)]
    failure = None
    if to_file and settings.data_dir.is_dir():
        path = settings.data_dir / "logs" / f"fulmen-{replica}.log"
        try:
            path.parent.mkdir(exist_ok=True)
            handlers.append(RotatingFileHandler(path, "a", _LOG_FILE_BYTES, _OLD_LOG_FILES, "utf-8"))
        except OSError as error:
            failure = error
    for handler in handlers:
        handler.name = _HANDLER
        handler.setFormatter(LogFormatter(replica, as_json=settings.json_logs))
        logger.addHandler(handler)
    logging.getLogger("fulmen.http").setLevel(logging.INFO)
    if failure is not None:
        logger.warning("The log goes to stderr alone: %s", failure)
