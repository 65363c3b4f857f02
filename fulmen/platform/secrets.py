"""Keeping the secrets in URLs out of logs. Errors and the repr of settings hide them by themselves."""

import logging

from fulmen.masking import masked

__all__ = ["MaskingFormatter", "masked"]


class MaskingFormatter(logging.Formatter):
    """Masks the whole line, since a driver's own exception in a traceback may quote a URL."""

    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))
