"""Download one page, from checked addresses only. No error repeats a URL."""

import socket
import ssl
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import anyio
import anyio.to_thread
import httpx

from .addresses import Network, is_permitted
from .tools import ToolError

_HEADERS = {
    "accept": "text/html, text/*;q=0.9, */*;q=0.1",
    "accept-encoding": "gzip",
    "user-agent": "asgi-toolcall-passthrough",
}
_MAX_REDIRECTS = 5
_TEXT_ENDINGS = ("javascript", "json", "xml", "yaml")


class Rules(NamedTuple):
    permits_url: Callable[[str], bool]
    allowed_networks: Sequence[Network]
    timeout: float
    max_bytes: int


class Download(NamedTuple):
    url: str
    """After redirects."""
    media_type: str
    text: str


async def download(url: str, rules: Rules) -> Download:
    try:
        with anyio.fail_after(rules.timeout):
            return await _follow(httpx.URL(url), rules)
    except httpx.InvalidURL:
        raise ToolError("That is not a URL.", "invalid_tool_input") from None
    except (httpx.HTTPError, OSError, UnicodeError, zlib.error) as error:
        raise ToolError(f"The page cannot be read ({type(error).__name__}).", "url_not_accessible") from None


async def _follow(url: httpx.URL, rules: Rules) -> Download:
    context = await anyio.to_thread.run_sync(_tls_context)
    for _ in range(_MAX_REDIRECTS + 1):
        # A transport alone: a client would add cookies, and a proxy from the environment.
        async with httpx.AsyncHTTPTransport(verify=context) as transport:
            response = await _get(transport, url, await _checked_addresses(url, rules))
            if not response.has_redirect_location:
                return await _read(str(url), response, rules.max_bytes)
        url = url.join(response.headers["location"])
    raise ToolError("The page redirects too often.", "url_not_accessible")


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _checked_addresses(url: httpx.URL, rules: Rules) -> list[str]:
    refusal = ToolError("This gateway does not fetch from that address.", "url_not_allowed")
    if not url.host or url.userinfo or not rules.permits_url(str(url)):
        raise refusal
    found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
    if not all(is_permitted(address, rules.allowed_networks) for address in addresses):
        raise refusal
    return addresses


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str]) -> httpx.Response:
    """Connect to an address that was checked: a second look-up of the name could give another."""
    headers, extensions = _HEADERS | {"host": url.netloc.decode()}, {"sni_hostname": url.raw_host.decode()}
    request = httpx.Request("GET", url.copy_with(host=addresses[0]), headers=headers, extensions=extensions)
    try:
        return await transport.handle_async_request(request)
    except httpx.ConnectError:
        if not addresses[1:]:
            raise
        return await _get(transport, url, addresses[1:])


async def _read(url: str, response: httpx.Response, max_bytes: int) -> Download:
    if not response.is_success:
        code = "too_many_requests" if response.status_code == 429 else "url_not_accessible"
        raise ToolError(f"The server answered with status {response.status_code}.", code)
    kind = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    coding = response.headers.get("content-encoding", "identity").lower()
    if not (kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS)) or coding not in ("identity", "gzip"):
        raise ToolError("The page is neither HTML nor text.", "unsupported_content_type")
    body, unpacker = bytearray(), zlib.decompressobj(wbits=31)
    async for chunk in response.aiter_raw():
        body += unpacker.decompress(chunk, max_bytes + 1) if coding == "gzip" else chunk
        if max(len(body), response.num_bytes_downloaded) > max_bytes:
            raise ToolError("The page is too large.", "content_too_large")
    if coding == "gzip" and (unpacker.unused_data or not unpacker.eof):
        raise ToolError("The page did not come as one whole.", "url_not_accessible")
    return Download(url, kind, body.decode(response.encoding or "utf-8", errors="replace"))
