"""Rows that arrive as the bytes of a request. Nobody vouches for them, so a small body must not become a large one."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fulmen.errors import InputError
from fulmen.operators.types import Kind
from fulmen.platform.ingest.arrow_rows import ARROW_FILE, ARROW_STREAM, DAMAGE
from fulmen.platform.ingest.csv_rows import read_csv
from fulmen.platform.ingest.files import GZIP
from fulmen.platform.ingest.json_rows import read_json
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.rows import Input, RawRows, Wanted
from fulmen.platform.ingest.text import Lines, read_lines
from fulmen.platform.ingest.untrusted_arrow import Allowance, read_untrusted

_NAME = "the body"
_TEXT_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Body:
    content: bytes
    #: As in a Content-Type header.
    media_type: str
    #: How large the content may become once it is decompressed and decoded.
    most_bytes: int = 256 * 2**20


def read_body(body: Body, wanted: Wanted, encoding: str | None) -> Input:
    content = unpacked(body)
    form = _form_of(content, body.media_type)
    allowance = Allowance(body.most_bytes)
    notes: dict[str, None] = {}
    found: Iterable[RawRows]
    if form == "arrow":
        try:
            found = [read_untrusted(_NAME, content, wanted, allowance)]
        except DAMAGE as error:
            raise InputError(f"{_NAME} is not readable as Arrow: {error}") from error
    elif form == "csv":
        found = read_csv(_NAME, lambda: _lines(content, encoding), wanted, ReadOptions(), notes, is_whole=False)
    else:
        lines = _lines(content, encoding)
        found = read_json(_NAME, lines, Wanted(wanted.types, block_bytes=_TEXT_BLOCK_BYTES))
    # Even `{}` takes a cell in every declared column.
    row_bytes = sum(8 * (dtype.width if dtype.kind is Kind.VECTOR else 1) for dtype in wanted.types.values())
    blocks = []
    for block in found:
        allowance.spend(block.count * row_bytes)
        blocks.append(block)
        if block.broken:
            break
    return Input(_NAME, blocks.__iter__, notes, "request")


def _lines(content: bytes, encoding: str | None) -> Iterator[Lines]:
    return read_lines(_NAME, io.BytesIO(content), encoding, _TEXT_BLOCK_BYTES)


def is_json(body: Body) -> bool:
    """Of one that is not compressed."""
    return _form_of(body.content, body.media_type) == "json"


def _form_of(content: bytes, content_type: str) -> str:
    media_type = content_type.partition(";")[0].strip().lower()
    if content and ("arrow" in media_type or content.startswith((ARROW_FILE, ARROW_STREAM))):
        return "arrow"
    return "csv" if media_type in ("text/csv", "text/tab-separated-values") else "json"


def unpacked(body: Body) -> bytes:
    if not body.content.startswith(GZIP):
        return body.content
    try:
        with gzip.open(io.BytesIO(body.content)) as packed:
            content = packed.read(body.most_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{_NAME} is not readable as gzip: {error}") from error
    Allowance(body.most_bytes).spend(len(content))
    return content
