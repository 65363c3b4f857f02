"""Turns a stream of bytes into blocks of whole lines in UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

import webencodings

from fulmen.errors import InputError

FORMATS = "CSV, JSON Lines, Parquet or Arrow"

_ADVICE = (
    "Name its encoding with --encoding, as in cp1252, cp1250, shift_jis or utf-16-le, or save it as UTF-8. "
    f"If it is not text, save it as {FORMATS}."
)
_NUL_IN_FIRST_LINE = re.compile(rb"[^\r\n\0]*\0")


class Lines(NamedTuple):
    #: The number of the first.
    first: int
    #: Each has its line end.
    text: bytes


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def read_lines(name: str, stream: IO[bytes], encoding: str | None, block_bytes: int) -> Iterator[Lines]:
    """The text is UTF-8, unless a byte-order mark or else `encoding` says otherwise."""
    chunks = iter(partial(stream.read, block_bytes), b"")
    for lines in _whole_lines(_decoded(name, chunks, encoding or "utf-8"), block_bytes):
        if lines.first == 1 and _NUL_IN_FIRST_LINE.match(lines.text):
            raise InputError(f"{name} has NUL characters in its first line. {_ADVICE}")
        yield lines


def _whole_lines(chunks: Iterable[bytes], block_bytes: int) -> Iterator[Lines]:
    first, size = 1, 0
    pending: list[bytes] = []
    for chunk in chunks:
        size += len(chunk)
        # A carriage return at the very end may be the first half of a line end.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end and size >= block_bytes:
            text = b"".join([*pending, chunk[:end]])
            yield Lines(first, text)
            first, pending, size = first + count_lines(text), [chunk[end:]], len(chunk) - end
        else:
            pending.append(chunk)
    if rest := b"".join(pending):
        yield Lines(first, rest if rest.endswith(b"\n") else rest + b"\n")


def _decoded(name: str, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    line = 1
    for chunk in chain(chunks, [b""]):
        try:
            encoded = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            used = decoder.encoding
            if isinstance(error, UnicodeDecodeError):
                line += used.codec_info.decode(error.object[: error.start], "ignore")[0].count("\n")
            raise InputError(f"{name}, line {line}: this is not {used.name.upper()} text. {_ADVICE}") from None
        line += encoded.count(b"\n")
        yield encoded
