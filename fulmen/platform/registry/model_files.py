"""Models' ONNX files, stored by their SHA-256. Versions with the same weights share one."""

import hashlib

from sqlalchemy import Connection, func, insert, select

from fulmen.errors import StorageError
from fulmen.platform.registry.schema import model_files

_PIECE_BYTES = 256 << 10


class ModelFiles:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def size(self, sha256: str) -> int | None:
        """In bytes. None if there is no such file."""
        query = select(func.sum(func.length(model_files.c.content))).where(model_files.c.sha256 == sha256)
        size = self._connection.scalar(query)
        return None if size is None else int(size)

    def get(self, sha256: str) -> bytes:
        query = select(model_files.c.content).where(model_files.c.sha256 == sha256).order_by(model_files.c.position)
        content = b"".join(self._connection.scalars(query))
        if hashlib.sha256(content).hexdigest() != sha256:
            state = "is damaged" if content else "is missing"
            raise StorageError(f"The ONNX file with the SHA-256 {sha256} {state} in the registry.")
        return content

    def add(self, sha256: str, content: bytes) -> None:
        if self.size(sha256) is None:
            for position, start in enumerate(range(0, len(content), _PIECE_BYTES)):
                piece = content[start : start + _PIECE_BYTES]
                self._connection.execute(
                    insert(model_files), {"sha256": sha256, "position": position, "content": piece}
                )
