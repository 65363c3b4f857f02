"""Chunks: the rows of one key in time order, column by column. Stores hold them and plans read them."""

from fulmen.planner.chunks.decode import decode_chunks
from fulmen.planner.chunks.encode import encode_chunks
from fulmen.planner.chunks.layout import MAX_CHUNK_ROWS, SEQUENCE, STATIC_TIME, TIME

__all__ = ["MAX_CHUNK_ROWS", "SEQUENCE", "STATIC_TIME", "TIME", "decode_chunks", "encode_chunks"]
