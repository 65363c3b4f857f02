"""A server's log: one record to a line, as text or as JSON, with secrets masked."""

import json
import logging
import sys
from logging.handlers import RotatingFileHandler

from fulmen.masking import masked
from fulmen.platform.settings import Settings
from fulmen.platform.utc_text import epoch_text

_HANDLER = "fulmen.serve"
_BYTES_IN_A_FILE = 50 << 20
_OLD_FILES = 3
_LINE_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r"})


class Lines(logging.Formatter):
    """Adds what a record was given as `extra={"fields": {...}}`."""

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
        # Escaped, so that a caller's text cannot pass for a line of its own.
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
            handlers.append(RotatingFileHandler(path, "a", _BYTES_IN_A_FILE, _OLD_FILES, "utf-8"))
        except OSError as error:
            failure = error
    for handler in handlers:
        handler.name = _HANDLER
        handler.setFormatter(Lines(replica, as_json=settings.json_logs))
        logger.addHandler(handler)
    logging.getLogger("fulmen.http").setLevel(logging.INFO)
    if failure is not None:
        logger.warning("The log goes to stderr alone: %s", failure)
