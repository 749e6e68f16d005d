"""Reading a web page as a gateway tool."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from datetime import UTC, datetime
from importlib.util import find_spec
from ipaddress import ip_network
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from ..kinds import AMOUNT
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
_LONGEST_URL = 2048
_METADATA = re.compile(r"\A---\n(?:.+\n)+?---\n")
_CUT = "\n[The page was cut here: it is too long.]"
_HTML = ("text/html", "application/xhtml+xml")


class Page(NamedTuple):
    url: str
    title: str
    text: str
    retrieved_at: str = ""


def describe_page(page: Page) -> str:
    return "\n".join(filter(None, (page.title, page.url))) + f"\n\n{page.text}"


class WebFetch(Tool):
    """The tool `web_fetch`. The operator's domain lists hold as well as any that a request brings."""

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
            AMOUNT.check(option, value)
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
        from .download import Rules, download  # an app that does not fetch need not import httpx

        if len(url) > _LONGEST_URL:
            raise ToolError("The URL is too long.", "url_too_long")
        # Nothing of the model's own spelling goes out, or comes back as if a tool had found it.
        known = run.known_urls().spelling_of(url) if (run := current_run()) else url
        if not known:
            raise ToolError(
                "Only a URL from the user or from a tool's result can be fetched.", "url_not_in_prior_context"
            )
        page = await download(known, Rules(self._permits, self._networks, self._timeout, self._max_bytes))
        title, text = "", page.text
        if page.media_type in _HTML:
            title, text = await anyio.to_thread.run_sync(_as_markdown, text, page.url, abandon_on_cancel=True)
        if len(text) > self._max_characters:
            text = text[: self._max_characters] + _CUT
        return Page(known, title, text, datetime.now(UTC).isoformat(timespec="seconds"))

    def _permits(self, url: str) -> bool:
        return all(each.permits(url) for each in self._domains)


def _as_markdown(html: str, url: str) -> tuple[str, str]:
    """The title and the text. Links are made absolute, since only a URL that has appeared can be fetched next."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    keeps_forms = PreprocessingOptions(remove_forms=False)  # some frameworks put the whole page in one
    result = convert(
        html.replace("\0", ""), ConversionOptions(base_url=url, skip_images=True, preprocessing=keeps_forms)
    )
    title = (result.metadata and result.metadata.document.title) or ""
    return title, _METADATA.sub("", result.content or "").strip()
