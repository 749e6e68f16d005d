"""Reading a web page as a gateway tool."""

import socket
import ssl
import zlib
from collections.abc import Iterable, Sequence
from copy import copy
from datetime import UTC, datetime
from functools import cache
from importlib.util import find_spec
from ipaddress import ip_network
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
import httpx

from .addresses import is_permitted
from .links import Source
from .run import current_run
from .search import Domains
from .tools import Tool, ToolError

_SCHEMA = {
    "type": "object",
    "properties": {"url": {"type": "string", "description": "The page's full URL."}},
    "required": ["url"],
}
_DESCRIPTION = (
    "Read a web page as Markdown. The URL must be one that the user or a tool gave. Cite it as a Markdown link."
)
_HEADERS = {
    "accept": "text/html, text/*;q=0.9, */*;q=0.1",
    "accept-encoding": "gzip",
    "user-agent": "asgi-toolcall-passthrough",
}
_LONGEST_URL = 2048
_MAX_REDIRECTS = 5
_HTML = ("text/html", "application/xhtml+xml")


class Page(NamedTuple):
    url: str
    title: str
    text: str
    retrieved_at: str = ""


def describe_page(page: Page) -> str:
    return "\n".join(filter(None, (page.title, page.url))) + f"\n\n{page.text}"


class WebFetch(Tool):
    """The tool `web_fetch`. No error repeats a URL: in a later turn, that would pass for one that a tool gave."""

    def __init__(
        self,
        *,
        name: str = "web_fetch",
        allowed_domains: Sequence[str] = (),
        blocked_domains: Sequence[str] = (),
        allowed_networks: Iterable[str] = (),
        timeout: float = 30,
        max_bytes: int = 10 * 1024 * 1024,
        max_characters: int = 200_000,
    ) -> None:
        if find_spec("html_to_markdown") is None:
            raise ImportError("WebFetch needs this package's `fetch` extra")
        for option, value in (("timeout", timeout), ("max_bytes", max_bytes), ("max_characters", max_characters)):
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"{option} must be a number above 0")
        try:
            self._networks = [ip_network(network) for network in allowed_networks]
        except ValueError:
            raise ValueError("allowed_networks must be a list of networks, such as 10.1.0.0/16") from None
        self._domains = [Domains.of(allowed_domains, blocked_domains)]
        self._timeout, self._max_bytes, self._max_characters = timeout, int(max_bytes), int(max_characters)
        super().__init__(name, _DESCRIPTION, _SCHEMA, self._fetch)

    def within(self, domains: Domains, max_characters: int | None = None) -> "WebFetch":
        narrowed = copy(self)
        narrowed._domains, narrowed.run = [domains, *self._domains], narrowed._fetch
        narrowed._max_characters = min(self._max_characters, max_characters or self._max_characters)
        return narrowed

    def sources(self, result: Any) -> list[Source]:
        return [Source(result.url, result.title)]

    def describe_result(self, result: Any) -> str:
        return describe_page(result)

    async def _fetch(self, url: str) -> Page:
        if len(url) > _LONGEST_URL:
            raise ToolError("The URL is too long.", "url_too_long")
        if (run := current_run()) and url not in run.known_urls():
            raise ToolError(
                "Only a URL from the user or from a tool's result can be fetched.", "url_not_in_prior_context"
            )
        try:
            with anyio.fail_after(self._timeout):
                response, final, body = await self._follow(httpx.URL(url.strip()))
        except httpx.InvalidURL:
            raise ToolError("That is not a URL.", "invalid_tool_input") from None
        except (httpx.HTTPError, OSError, UnicodeError, zlib.error) as error:
            raise ToolError(f"The page cannot be read ({type(error).__name__}).", "url_not_accessible") from None
        title, text = "", body.decode(response.encoding or "utf-8", errors="replace")
        if _media_type(response) in _HTML:
            title, text = await anyio.to_thread.run_sync(_as_markdown, text, str(final), abandon_on_cancel=True)
        return Page(url, title, text[: self._max_characters], datetime.now(UTC).isoformat(timespec="seconds"))

    async def _follow(self, url: httpx.URL) -> tuple[httpx.Response, httpx.URL, bytes]:
        context = await anyio.to_thread.run_sync(_tls_context)
        for _ in range(_MAX_REDIRECTS + 1):
            # A transport alone: a client would add cookies, and a proxy from the environment.
            async with httpx.AsyncHTTPTransport(verify=context) as transport:
                response = await _get(transport, url, await self._checked_addresses(url))
                if not response.has_redirect_location:
                    return response, url, await self._read(response)
            url = url.join(response.headers["location"])
        raise ToolError("The page redirects too often.", "url_not_accessible")

    async def _checked_addresses(self, url: httpx.URL) -> list[str]:
        refusal = ToolError("This gateway does not fetch from that address.", "url_not_allowed")
        if not url.host or url.userinfo or not all(each.permits(str(url)) for each in self._domains):
            raise refusal
        found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
        if not all(is_permitted(address, self._networks) for address in addresses):
            raise refusal
        return addresses

    async def _read(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            code = "too_many_requests" if response.status_code == 429 else "url_not_accessible"
            raise ToolError(f"The server answered with status {response.status_code}.", code)
        kind, coding = _media_type(response), response.headers.get("content-encoding", "identity").lower()
        if not (kind.startswith("text/") or kind.endswith(("json", "xml"))) or coding not in ("identity", "gzip"):
            raise ToolError("The page is neither HTML nor text.", "unsupported_content_type")
        body, unpacker = bytearray(), zlib.decompressobj(wbits=31)
        async for chunk in response.aiter_raw():
            body += unpacker.decompress(chunk, self._max_bytes + 1) if coding == "gzip" else chunk
            if max(len(body), response.num_bytes_downloaded) > self._max_bytes:
                raise ToolError("The page is too large.", "content_too_large")
        return bytes(body)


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


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _media_type(response: httpx.Response) -> str:
    return str(response.headers.get("content-type", "text/plain")).partition(";")[0].strip().lower()


def _as_markdown(html: str, url: str) -> tuple[str, str]:
    """The title and the text. Links are made absolute, since only a URL that has appeared can be fetched next."""
    from html_to_markdown import ConversionOptions, convert

    result = convert(html, ConversionOptions(base_url=url, skip_images=True))
    text = result.content or ""
    if text.startswith("---\n"):  # the page's metadata
        text = text.partition("\n---\n")[2]
    return (result.metadata and result.metadata.document.title) or "", text.strip()
