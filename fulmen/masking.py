"""Hiding secrets in text that is shown. It stands below `errors`, so that no error can carry one."""

import logging
import re

HIDDEN = "***"
#: Starts every bearer token, so that one can be told wherever it strays.
TOKEN_PREFIX = "fulmen_"

_TOKEN = re.compile(TOKEN_PREFIX + "[0-9a-f]{64}")
_URL = re.compile(r"://\S+")
_LONGEST_SCHEME = len("rediss+sentinel")
_PORT_AND_PATH = re.compile(r"\d{1,5}/")
_SECRET_NAME = r"[\w.-]{0,40}(?:pass|pwd|secret|token|key|signature|sig|credential|auth)[\w.-]{0,40}"
_QUERY_VALUE = re.compile(rf"[?&;]{_SECRET_NAME}=([^&]+?)(?=[\"'),.:]{{0,3}}$|&)", re.IGNORECASE)
# As in libpq's "host=db password='two words'".
_KEYWORD_VALUE = re.compile(r"((?<![?&;\w])(?:ssl)?password=)(?:'[^']*'|\S+)")


def masked(text: str) -> str:
    """`text`, with the passwords and the secret query values of all URLs in it hidden, and bearer tokens too."""
    text = _TOKEN.sub(TOKEN_PREFIX + HIDDEN, text)
    if "://" in text:
        text = _URL.sub(lambda url: _mask(text[max(url.start() - _LONGEST_SCHEME, 0) : url.start()], url[0]), text)
    return _KEYWORD_VALUE.sub(rf"\1{HIDDEN}", text) if "password=" in text else text


def masked_url(url: str) -> str:
    """For text that is meant as one URL. It may be malformed: without a scheme, or with a space in its password."""
    scheme, separator, rest = url.partition("://")
    # With a ":" before it, the "://" is part of a password.
    if separator and ":" not in scheme:
        return masked(scheme + _mask(scheme, separator + rest))
    return masked(_mask("", "://" + url).removeprefix("://"))


class MaskingFormatter(logging.Formatter):
    """Masks the whole line, since a driver's own exception in a traceback may quote a URL."""

    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def _mask(scheme: str, rest: str) -> str:
    """`rest` starts with "://". Where it can be read in two ways, what is secret in either is hidden."""
    spans = [value.span(1) for value in _QUERY_VALUE.finditer(rest)]
    # Up to the last "@", because people leave an "@", "/" or "?" in a password unescaped.
    start, end = rest.find(":", 1) + 1, rest.rfind("@")
    if 0 < start < end and "/" not in rest[3:start]:
        is_port = scheme.lower().endswith(("http", "https")) and _PORT_AND_PATH.match(rest, start)
        if not is_port:
            spans.append((start, end))
    elif end > 0 and scheme.lower().removesuffix("+cluster").removesuffix("+sentinel").endswith(("redis", "rediss")):
        # To redis-cli, a lone word before the "@" is the password.
        spans.append((len("://"), end))
    pieces, shown_from = [], 0
    for start, end in sorted(spans):
        if start > shown_from:
            pieces += [rest[shown_from:start], HIDDEN]
        shown_from = max(shown_from, end)
    return "".join(pieces) + rest[shown_from:]
