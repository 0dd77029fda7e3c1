"""The chat page at `/`. Its files hold no secret, so they need no API key; the page asks for one."""

from functools import partial
from importlib.resources import files

from aiohttp import web

_SCRIPTS = ("api", "chat", "images", "markdown", "reply")
_FILES = {
    "/": ("index.html", "text/html"),
    "/static/page.css": ("page.css", "text/css"),
    "/static/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/static/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
PAGE_PATHS = frozenset(_FILES)

# The last two make the browser refuse to parse any string as HTML, whatever the scripts do.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(router: web.UrlDispatcher) -> None:
    for path, (name, content_type) in _FILES.items():
        router.add_get(path, partial(_send, (files("culet.server") / "static" / name).read_bytes(), content_type))


async def _send(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
