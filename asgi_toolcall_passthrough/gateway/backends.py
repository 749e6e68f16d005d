"""The search services."""

import json
import re
import ssl
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

import anyio.to_thread

from ..wire.values import Object
from .search import Domains, Hit, SearchBackend
from .tools import ToolError

_REPLY_BYTES = 8 * 1024 * 1024


class _ServiceError(ToolError):
    is_loggable = True  # its message holds nothing from the query or the results


@cache
def _tls() -> ssl.SSLContext:
    """Importing httpx and loading the certificates are slow, so this runs once, in a thread."""
    import httpx

    return httpx.create_ssl_context()


def _hits(results: Iterable[Object] | None, *, text: tuple[str, ...], age: tuple[str, ...]) -> list[Hit]:
    def joined(values: Iterable[Any]) -> str:
        pieces = (piece for value in values for piece in (value if isinstance(value, list) else [value]))
        # A service may cut text in the middle of a surrogate pair.
        return "\n".join(str(piece) for piece in pieces if piece).encode(errors="replace").decode()

    return [
        Hit(
            joined([result.get("title") or result["url"]]),
            joined([result["url"]]),
            joined(map(result.get, text)),
            next((joined([result[key]]) for key in age if result.get(key)), None),
        )
        for result in results or ()
        if result.get("url")
    ]


def _domain_lists(domains: Domains) -> Object:
    """Neither service takes both lists, or paths. Those are left to our own check."""
    if domains.allowed:
        return {"include_domains": [host for host, _ in domains.allowed][:300]}
    whole = [host for host, path in domains.blocked if path in ("", "/")]
    return {"exclude_domains": whole[:150]} if whole else {}


class _Service(SearchBackend):
    _hints: ClassVar[dict[int, str]] = {}

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.strip() if isinstance(url, str) else "")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"url of {type(self).__name__} must start with http:// or https://")
        # httpx logs URLs, so a password must not stay in one.
        self._auth = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    async def _fetch(self, method: str, path: str, **options: Any) -> Any:
        tls, name = await anyio.to_thread.run_sync(_tls), type(self).__name__
        import httpx

        body = bytearray()
        try:
            async with (
                httpx.AsyncClient(verify=tls, auth=self._auth, timeout=None, follow_redirects=False) as client,
                client.stream(method, self._url.removesuffix(path) + path, **options) as response,
            ):
                if (status := response.status_code) != 200:
                    code = "too_many_requests" if status in (429, 432, 433) else "unavailable"
                    raise _ServiceError(f"{name} answered {status}.{self._hints.get(status, '')}", code)
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > _REPLY_BYTES:
                        raise _ServiceError(f"{name} sent too large a reply.")
            return json.loads(body)
        except httpx.HTTPError as error:
            raise _ServiceError(f"{name} could not be reached ({type(error).__name__}).") from None
        except ValueError:
            raise _ServiceError(f"{name} did not answer with JSON.") from None


class SearXNG(_Service):
    _hints: ClassVar = {403: " Add json to search.formats in its settings.yml."}

    async def search(self, query: str, count: int, domains: Domains) -> list[Hit]:
        # A word that starts with one of these picks an engine, a language or a redirect. In quotes it is text.
        text = re.sub(r"(?<!\S)[!?:<]\S+|(?<!\S)!(?!\S)", r'"\g<0>"', query)
        reply = await self._fetch("GET", "/search", params={"q": text, "format": "json"})
        if not reply.get("results") and reply.get("unresponsive_engines"):
            raise _ServiceError("SearXNG found nothing, and its engines did not answer.")
        return _hits(reply.get("results"), text=("content",), age=("publishedDate",))


class _KeyedService(_Service):
    _default_url: ClassVar[str]
    _hints: ClassVar = dict.fromkeys((401, 403), " Check its API key.")

    def __init__(self, api_key: str, *, url: str | None = None) -> None:
        if not isinstance(api_key, str) or not re.fullmatch(r"[!-~]+", api_key.strip()):
            raise ValueError(f"api_key of {type(self).__name__} must be a key, without spaces")
        super().__init__(url or self._default_url)
        self._key = api_key.strip()


class Brave(_KeyedService):
    _default_url = "https://api.search.brave.com"

    async def search(self, query: str, count: int, domains: Domains) -> list[Hit]:
        if len(query) > 400 or len(query.split()) > 50:
            raise _ServiceError("The query is too long: use at most 400 characters and 50 words.", "query_too_long")
        headers = {"X-Subscription-Token": self._key, "Accept": "application/json"}
        params = {"q": query, "count": count, "text_decorations": "false"}
        reply = await self._fetch("GET", "/res/v1/web/search", params=params, headers=headers)
        results = (reply.get("web") or {}).get("results")
        return _hits(results, text=("description", "extra_snippets"), age=("page_age", "age"))


class Tavily(_KeyedService):
    _default_url = "https://api.tavily.com"
    filters_domains = True

    async def search(self, query: str, count: int, domains: Domains) -> list[Hit]:
        request = {"query": query, "max_results": count, **_domain_lists(domains)}
        reply = await self._fetch("POST", "/search", json=request, headers={"Authorization": f"Bearer {self._key}"})
        return _hits(reply.get("results"), text=("content",), age=("published_date",))


class YouCom(_KeyedService):
    _default_url = "https://ydc-index.io"
    filters_domains = True

    async def search(self, query: str, count: int, domains: Domains) -> list[Hit]:
        request = {"query": query, "count": count, **_domain_lists(domains)}
        reply = await self._fetch("POST", "/v1/search", json=request, headers={"X-API-Key": self._key})
        sections = reply.get("results") or {}
        results = [*(sections.get("web") or ()), *(sections.get("news") or ())]
        return _hits(results, text=("description", "snippets"), age=("page_age",))
