"""Turns a stream of bytes into blocks of whole lines in UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

from fulmen.errors import InputError

FORMATS = "CSV, JSON Lines, Parquet or Arrow"

_START_BYTES = 4096
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNMARKED = {"utf-16-le": re.compile(rb"(?:[^\0]\0){2}"), "utf-16-be": re.compile(rb"(?:\0[^\0]){2}")}
_NUL_IN_FIRST_LINE = re.compile(rb"[^\r\n\0]*\0")
#: Western words have an accent here and there. Those of other scripts are all such bytes.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_WIDE_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_PUNCTUATION = rb"[\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]"
#: In Windows-1252, a word's last letter and the punctuation after it can spell one by chance, as in « été ».
_END_OF_A_WORD = rb"[\xc9\xd3\xdf]%s|[\xe0\xe1\xe8\xe9\xec\xed]%s{2}" % (_PUNCTUATION, _PUNCTUATION)
_SURELY_WIDE = re.compile(rb"(?!%s)(?:%s)" % (_END_OF_A_WORD, _WIDE_CHARACTER.pattern))


class Lines(NamedTuple):
    #: The number of the first.
    first: int
    #: Each has its line end.
    text: bytes


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def read_lines(
    name: str, stream: IO[bytes], encoding: str | None, block_bytes: int, notes: dict[str, None]
) -> Iterator[Lines]:
    """A byte-order mark goes before `encoding`. With neither, the text is all UTF-8 or all Windows-1252."""
    start = stream.read(_START_BYTES)
    encoding = next((known for mark, known in _MARKS.items() if start.startswith(mark)), encoding)
    encoding = encoding or next((known for known, pattern in _UNMARKED.items() if pattern.match(start)), None)
    if encoding is None and _NUL_IN_FIRST_LINE.match(start):
        raise InputError(f"{name} is not text. Save it as {FORMATS}.")
    pieces = (start[at : at + block_bytes] for at in range(0, len(start), block_bytes))
    chunks = chain(pieces, iter(partial(stream.read, block_bytes), b""))
    if encoding is None:
        return _utf8_or_western(name, _whole_lines(chunks, block_bytes), notes)
    return _whole_lines(_decoded(name, chunks, encoding), block_bytes)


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
    decoder = codecs.getincrementaldecoder(encoding)()
    line, is_start = 1, True
    for chunk in chain(chunks, [b""]):
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
            encoded = (text.removeprefix("\ufeff") if is_start else text).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                decoder.setstate(state)
                decoder.errors = "ignore"
                line += decoder.decode(chunk[: max(0, len(chunk) - len(error.object) + error.start)]).count("\n")
            raise InputError(
                f"{name}, line {line}: this is not {encoding.upper()} text. Name its encoding with --encoding."
            ) from None
        line, is_start = line + text.count("\n"), is_start and not text
        yield encoded


def _utf8_or_western(name: str, blocks: Iterable[Lines], notes: dict[str, None]) -> Iterator[Lines]:
    """The first line with a character in UTF-8, and the first with a byte that is not, rule each other out."""
    utf8_line = western_line = 0
    for first, text in blocks:
        if text.isascii():
            yield Lines(first, text)
            continue
        try:
            text.decode()
        except UnicodeDecodeError as error:
            western_line = western_line or first + count_lines(text[: error.start])
        if not utf8_line and (wide := (_SURELY_WIDE if western_line else _WIDE_CHARACTER).search(text)):
            utf8_line = first + count_lines(text[: wide.start()])
        if western_line and utf8_line:
            raise InputError(
                f"{name}, line {western_line}: this is not UTF-8 text, though line {utf8_line} seems to be. "
                "Mend the line, or name the file's encoding with --encoding."
            )
        if western_line:
            if other := _OTHER_SCRIPT.search(text):
                raise InputError(
                    f"{name}, line {first + count_lines(text[: other.start()])}: this is neither UTF-8 nor, by its "
                    "looks, Windows-1252 text. Name its encoding with --encoding, as in cp1251 or shift_jis."
                )
            notes[f"{name} is not UTF-8, and was read as Windows-1252."] = None
            text = text.decode("cp1252").encode()
        yield Lines(first, text)
