"""The page and its files. They hold nothing of the project, and so need no token."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response

from fulmen.errors import NotFoundError

_FOLDER = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors")),
    # With these the browser refuses to read any text as markup, whatever a script asks.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # A browser asks each time, so an upgrade never leaves it with old and new modules mixed.
    "Cache-Control": "no-cache",
}


def file_routes() -> APIRouter:
    """The files are read here, once, so no path from a request reaches the disk."""
    router = APIRouter()
    contents = {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    tags = {name: f'"{hashlib.sha256(content).hexdigest()[:16]}"' for name, content in contents.items()}

    @router.get("/console/{name}")
    async def file(name: str, request: Request) -> Response:
        if name not in contents:
            raise NotFoundError("The console has no such file. Its page is at /.")
        headers = _HEADERS | {"ETag": tags[name]}
        if request.headers.get("If-None-Match") == tags[name]:
            return Response(status_code=304, headers=headers)
        return Response(contents[name], headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])

    @router.get("/")
    async def page(request: Request) -> Response:
        return await file("index.html", request)

    return router
