"""Reads byte ranges over HTTP. Each thread keeps its connections, which urllib would close."""

import contextlib
import functools
import ssl
import threading
import time
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, Request, build_opener

_IDLE_SECONDS = 5.0  # A firewall may forget an idle connection, and tell neither end.


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _KeptAlive(HTTPHandler, HTTPSHandler):
    """Redirects and the choice of a proxy are still urllib's."""

    def __init__(self) -> None:
        super().__init__(context=_tls())
        self._connections: dict[tuple[Any, ...], HTTPConnection] = {}

    def do_open(self, kind: Any, request: Request, **options: Any) -> HTTPResponse:  # type: ignore[override]
        headers, server = dict(request.header_items()), urlsplit(request.full_url).netloc
        is_tunnel = kind is HTTPSConnection and server != request.host
        login = "Proxy-authorization"
        for_proxy = {login: headers.pop(login)} if is_tunnel and login in headers else {}

        def send(connection: HTTPConnection) -> HTTPResponse:
            connection.request("GET", request.selector, headers=headers)
            response = connection.getresponse()
            response.url, response.msg = request.full_url, response.reason  # type: ignore[assignment]
            return response

        if kept := self._connections.get(key := (kind, request.host, server)):
            with contextlib.suppress(ConnectionError, ssl.SSLError):  # The server has closed it.
                return send(kept)
            kept.close()
        fresh = self._connections[key] = kind(request.host, timeout=request.timeout, **options)
        if is_tunnel:
            fresh.set_tunnel(server, headers=for_proxy)
        return send(fresh)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()


class RangeReader(threading.local):
    _handler: _KeptAlive | None = None
    _used_at = 0.0

    def read(self, url: str, offset: int, nbytes: int, timeout: float) -> tuple[bytearray, str]:
        """The bytes, and the address that redirects led to."""
        if not self._handler:
            self._handler = _KeptAlive()
            self._opener = build_opener(self._handler)
        if time.monotonic() > self._used_at + _IDLE_SECONDS:
            self._handler.close()
        headers = {"Range": f"bytes={offset}-{offset + nbytes - 1}", "User-Agent": "remotedev"}
        data = bytearray(nbytes)
        try:
            with self._opener.open(Request(url, headers=headers), timeout=timeout) as response:
                if response.status != 206:
                    reason = "it serves no ranges"
                    raise HTTPError(url, response.status, reason, response.headers, None)
                if response.readinto(data) != nbytes or response.read(1):
                    raise ConnectionError("the response has another length")
        except BaseException:
            self._handler.close()  # The rest of a response may be unread.
            raise
        self._used_at = time.monotonic()
        return data, response.url
