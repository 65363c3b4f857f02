"""Models' ONNX files, stored by their SHA-256. Versions with the same weights share one.

A file stays for as long as a version or a queued change names it.
"""

import hashlib
from collections.abc import Iterable

from sqlalchemy import Connection, delete, func, insert, select

from fulmen.errors import StorageError
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.registry.schema import model_files, queued_configs, versions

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

    def delete_unnamed(self, candidates: Iterable[str]) -> None:
        """Looks for each SHA-256 in the text of the configs, so that a damaged one keeps its file too."""
        for sha256 in candidates:
            stored = select(versions.c.name).where(
                versions.c.kind == ItemKind.MODEL, versions.c.config.contains(sha256)
            )
            queued = select(queued_configs.c.change).where(queued_configs.c.config.contains(sha256))
            is_unnamed = ~stored.exists(), ~queued.exists()
            self._connection.execute(delete(model_files).where(model_files.c.sha256 == sha256, *is_unnamed))
