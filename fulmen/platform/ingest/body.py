"""Rows that arrive as the bytes of a request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Body:
    content: bytes
    #: As in a Content-Type header.
    media_type: str
    #: How large the content may become once it is decompressed and decoded.
    most_bytes: int = 256 * 2**20
