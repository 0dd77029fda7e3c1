"""Who may call: holders of an API key, and web pages from this machine or from an allowed origin.

Any page that the user visits can make the browser send a request to this server. The `Origin` header gives such a page
away. With DNS rebinding the page's own name comes to point at 127.0.0.1, and then only the `Host` header does.
"""

import hmac
import ipaddress
import itertools
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from culet.server.config import ServerConfig
from culet.server.page import PAGE_PATHS

# Which of the server's API keys a request gave. Absent if the server has no keys or the route needs none.
API_KEY_INDEX = web.RequestKey("api_key_index", int)

_OPEN_PATHS = PAGE_PATHS | {"/health", "/ping"}
_METRICS_PATHS = {"/metrics", "/load"}
_PREFLIGHT_LIFETIME_SECONDS = 600
_LOCAL_NAMES = {"localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback", "host.docker.internal"}
_PRIVATE_SUFFIXES = (".local", ".lan", ".home", ".home.arpa", ".internal", ".localdomain")  # No public DNS has them.
# Sent by the chat page. Another origin could send it only after a preflight, which that origin would not pass.
_PAGE_HEADER = "X-Culet-Page"


class Access:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._open_paths = _OPEN_PATHS | _METRICS_PATHS if config.public_metrics else _OPEN_PATHS
        self._allowed_headers = {"accept", "content-type", *(name.lower() for name in config.allowed_headers)}
        self._allowed_origins = {origin.lower().rstrip("/") for origin in config.allowed_origins}
        self._allowed_hosts = set(map(_host_name, (config.host, *config.allowed_hosts)))
        # On a network or behind a Unix socket, the names that clients use are unknown unless the operator lists them.
        self._knows_names = bool(config.allowed_hosts) or (not config.uds and _is_loopback(config.host))

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if not self._is_allowed_host(host, origin):
            raise web.HTTPForbidden(
                text=f"This server does not answer to the Host {host[:200]!a}. "
                """Add the name to its --allowed-hosts, as in '["llm.example.com"]'."""
            )
        if origin is not None and not (self._is_allowed_origin(origin) or _is_same_origin(request)):
            raise web.HTTPForbidden(
                text=f"Pages from the Origin {origin[:200]!a} may not call this server. "
                """Add it to the server's --allowed-origins, as in '["https://app.example.com"]'."""
            )
        # A CORS preflight carries no API key.
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            return self._answer_preflight(request)
        if (keys := self._config.api_keys) and request.path not in self._open_paths:
            request[API_KEY_INDEX] = _authenticate(request, keys)
        return await handler(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Runs as any response is about to be sent, so streams and errors get them too."""
        config, origin = self._config, request.headers.get("Origin")
        if origin is None or not self._is_allowed_origin(origin):
            return
        # Browsers reject a wildcard origin when credentials are allowed.
        is_open_to_all = "*" in config.allowed_origins and not config.allow_credentials
        response.headers["Access-Control-Allow-Origin"] = "*" if is_open_to_all else origin
        response.headers.add("Vary", "Origin")
        if config.allow_credentials:
            response.headers["Access-Control-Allow-Credentials"] = "true"

    def _answer_preflight(self, request: web.Request) -> web.Response:
        method, methods = request.headers["Access-Control-Request-Method"], self._config.allowed_methods
        headers = request.headers.get("Access-Control-Request-Headers", "")
        names = {name.strip().lower() for name in headers.split(",")} - {""}
        for flag, is_allowed in (
            ("methods", method.isascii() and ("*" in methods or method in map(str.upper, methods))),
            ("headers", headers.isascii() and ("*" in self._allowed_headers or names <= self._allowed_headers)),
        ):
            if not is_allowed:
                raise web.HTTPBadRequest(text=f"The server's --allowed-{flag} does not permit this request.")
        return web.Response(
            headers={
                "Access-Control-Allow-Methods": method,
                "Access-Control-Allow-Headers": headers,
                "Access-Control-Max-Age": str(_PREFLIGHT_LIFETIME_SECONDS),
            }
        )

    def _is_allowed_origin(self, origin: str) -> bool:
        is_listed = not self._allowed_origins.isdisjoint({"*", origin.lower()})
        return origin.isascii() and (is_listed or _is_local(_host_name(origin)))

    def _is_allowed_host(self, host: str, origin: str | None) -> bool:
        name = _host_name(host)
        if not self._allowed_hosts.isdisjoint({"*", name}) or _is_local(name) or _address(name):  # Only names rebind.
            return True
        if self._knows_names:
            return False
        # A page that has rebound its name holds neither a key nor this server's certificate, and its name is public.
        is_plain_page = origin is not None and origin.startswith("http://") and not self._is_allowed_origin(origin)
        is_public = "." in name and not name.endswith(_PRIVATE_SUFFIXES)
        return bool(self._config.api_keys) or not (is_plain_page and is_public)


def _is_same_origin(request: web.Request) -> bool:
    """A reverse proxy may rewrite `Host`, and browsers send `Sec-Fetch-Site` only to HTTPS and localhost."""
    headers = request.headers
    is_own_host = headers["Origin"].partition("://")[2] == headers.get("Host")
    return is_own_host or headers.get("Sec-Fetch-Site") == "same-origin" or _PAGE_HEADER in headers


def _host_name(text: str) -> str:
    """Of an origin or a `Host` header, in lower case and without the port. Malformed text is returned as it is."""
    with suppress(ValueError):
        return (urlsplit(text if "://" in text else f"//{text}").hostname or text).removesuffix(".")
    return text


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_local(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name in _LOCAL_NAMES or name.endswith(".localhost")


def _is_loopback(listen_host: str) -> bool:
    with suppress(OSError, UnicodeError):  # Listening will fail too, and say why.
        return all(_is_local(str(address[0])) for *_, address in socket.getaddrinfo(listen_host, None))
    return True


def _authenticate(request: web.Request, keys: tuple[str, ...]) -> int:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offers = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    for offer, (index, key) in itertools.product(offers, enumerate(keys)):
        if hmac.compare_digest(_as_bytes(offer), _as_bytes(key)):
            return index
    raise web.HTTPUnauthorized(text="Send the server's API key as 'Authorization: Bearer KEY' or as x-api-key.")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
