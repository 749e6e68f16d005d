"""The relay's HTTP client: aiohttp, set up to add nothing, remember nothing and send nothing twice."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from yarl import URL

from ...asgi import Headers
from .connection import Connection, WriteTimeout
from .forward_proxy import forward_proxy_for

FAILURES = (aiohttp.ClientError, HttpProcessingError)
"""What a call or its reply's body raises when the upstream is at fault."""
_MAX_HEADER_BYTES, _MAX_HEADERS = 100 * 1024, 1000


def describe_failure(error: Exception) -> str:
    """Never aiohttp's own message, which can quote a header, or the URL with its `?key=`."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"ConnectError: {error.certificate_error}"
        case aiohttp.ClientConnectorError():
            return f"ConnectError: {error.os_error}"
        case aiohttp.ClientHttpProxyError():
            return f"ProxyError: {error.status}"
        case aiohttp.ConnectionTimeoutError():
            return "ConnectTimeout"
        case WriteTimeout():
            return "WriteTimeout"
        case TimeoutError():
            return "ReadTimeout"
        case OSError():
            return "ReadError"
    return "RemoteProtocolError"


class Upstream:
    def __init__(self, url: httpx.URL, timeout: float) -> None:
        """`timeout` is for each silence, and not for the whole call."""
        self.address = url.netloc.decode()
        self._scheme, self._prefix = url.scheme, url.raw_path.decode().rstrip("/")
        self._timeout = aiohttp.ClientTimeout(connect=min(10, timeout), sock_read=timeout)
        self._tls = httpx.create_ssl_context()  # trusts SSL_CERT_FILE, or SSL_CERT_DIR, or else certifi's roots
        self._tls.set_alpn_protocols(["http/1.1"])
        self._proxy = forward_proxy_for(url)
        self._session: aiohttp.ClientSession | None = None

    async def send(
        self, method: str, path: bytes, query: bytes, headers: Headers, body: bytes | AsyncIterator[bytes]
    ) -> aiohttp.ClientResponse:
        self._session = self._session or self._new_session()
        url = URL.build(
            scheme=self._scheme,
            authority=self.address,
            path=self._prefix + path.decode(),
            query_string=query.decode(),
            encoded=True,
        )
        text_headers, tunnel_headers = [(name.decode(), _as_text(value)) for name, value in headers], None
        if self._proxy and self._scheme == "https":
            tunnel_headers = self._proxy.headers
        elif self._proxy:
            text_headers += self._proxy.headers.items()
        return await self._session.request(
            method, url, headers=text_headers, data=body or None, proxy_headers=tunnel_headers, allow_redirects=False
        )

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        """Needs the running event loop."""
        connector = aiohttp.TCPConnector(
            ssl=self._tls,
            limit=0,
            keepalive_timeout=5,  # a call is lost if it meets a connection that the upstream is just closing
            resolver=aiohttp.ThreadedResolver(),  # the system's, even if aiodns is installed
            use_dns_cache=False,
        )
        session = aiohttp.ClientSession(
            connector=connector,
            request_class=_Request,
            timeout=self._timeout,
            proxy=self._proxy.url if self._proxy else None,
            cookie_jar=aiohttp.DummyCookieJar(),  # one caller's cookies are no other's
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADERS,
        )
        # aiohttp has no public setting for these two.
        connector._factory = partial(Connection, loop=asyncio.get_running_loop())  # type: ignore[assignment]
        session._retry_connection = False  # or it sends a GET, PUT or DELETE again when the upstream hangs up
        return session


def _as_text(value: bytes) -> str:
    """aiohttp writes headers in UTF-8 only. A value that is not UTF-8 is Latin-1 by HTTP's old rule."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


class _Request(aiohttp.ClientRequest):
    GET_METHODS = aiohttp.ClientRequest.GET_METHODS | {"DELETE"}  # these get no `Content-Length: 0`
