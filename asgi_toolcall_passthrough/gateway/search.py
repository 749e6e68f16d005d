"""Web search as a gateway tool, over any backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from .links import Source
from .tools import Tool, ToolError

_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search for."}},
    "required": ["query"],
}
_SNIPPET_CHARACTERS = 4000


class Hit(NamedTuple):
    title: str
    url: str
    snippet: str
    age: str | None = None


def _host(name: str) -> str:
    return name.lower().rstrip(".").encode("idna").decode()


@dataclass(frozen=True)
class Domains:
    """A domain covers its subdomains, and a path after it is a prefix in which `*` stands for anything."""

    allowed: tuple[tuple[str, str], ...] = ()
    blocked: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, allowed: Any, blocked: Any) -> "Domains":
        return cls(_rules("allowed_domains", allowed), _rules("blocked_domains", blocked))

    def permits(self, url: str) -> bool:
        try:
            parts = urlsplit(url.replace("\\", "/"))  # as browsers read it
            host, path = _host(parts.hostname or ""), unquote(parts.path) or "/"
        except ValueError:
            return False

        def covers(rule: tuple[str, str]) -> bool:
            return f".{host}".endswith(f".{rule[0]}") and fnmatchcase(path, f"{rule[1]}*")

        is_allowed = not self.allowed or any(map(covers, self.allowed))
        return parts.scheme in ("http", "https") and is_allowed and not any(map(covers, self.blocked))


def _rules(name: str, domains: Any) -> tuple[tuple[str, str], ...]:
    problem = ValueError(f"{name} must be a list of domains, such as example.com or example.com/blog")
    if not isinstance(domains or [], list | tuple):
        raise problem
    rules = []
    for domain in domains or ():
        try:
            parts = urlsplit("//" + domain.strip().rpartition("://")[2].removeprefix("*."))
            host = _host((parts.hostname or "").lstrip("."))
        except (AttributeError, ValueError):
            raise problem from None
        if not host.replace("-", "").replace(".", "").replace("_", "").isalnum():
            raise problem
        rules.append((host, unquote(parts.path).replace("[", "[[]")))
    return tuple(rules)


class SearchBackend(ABC):
    filters_domains = False
    """It passes domain lists on to its service. Results are checked against them either way."""

    @abstractmethod
    async def search(self, query: str, count: int, domains: Domains) -> Iterable[Hit]:
        """Raise `ToolError` for a failure."""


class WebSearch(Tool):
    """The tool `web_search`. The operator's domain lists hold as well as any that a request brings."""

    def __init__(
        self,
        backend: SearchBackend,
        *,
        name: str = "web_search",
        max_results: int = 10,
        allowed_domains: Sequence[str] = (),
        blocked_domains: Sequence[str] = (),
    ) -> None:
        if not isinstance(backend, SearchBackend):
            raise ValueError("backend must be a search backend, such as SearXNG(url)")
        if not isinstance(max_results, int) or not 0 < max_results <= 20:
            raise ValueError("max_results must be from 1 to 20")
        self._backend, self._max_results = backend, max_results
        self._domains = [Domains.of(allowed_domains, blocked_domains)]
        super().__init__(
            name,
            "Search the web. Returns titles, URLs and excerpts. Cite one as a Markdown link.",
            _SCHEMA,
            self._search,
        )

    def within(self, domains: Domains) -> "WebSearch":
        narrowed = copy(self)
        narrowed._domains, narrowed.run = [domains, *self._domains], narrowed._search
        return narrowed

    async def _search(self, query: str) -> list[Hit]:
        if not query.strip():
            raise ToolError("The query is empty.", "invalid_tool_input")
        allowed = next((each.allowed for each in self._domains if each.allowed), ())
        domains = Domains(allowed, tuple(rule for each in self._domains for rule in each.blocked))
        hits = await self._permitted(query, domains)
        if allowed and not hits and not self._backend.filters_domains:
            sites = " OR ".join(f"site:{host}" for host, _ in allowed[:5])
            hits = await self._permitted(f"{query} {sites}", domains)
        return [hit._replace(snippet=hit.snippet[:_SNIPPET_CHARACTERS]) for hit in hits[: self._max_results]]

    async def _permitted(self, query: str, domains: Domains) -> list[Hit]:
        count = 20 if domains.allowed or domains.blocked else self._max_results
        hits = await self._backend.search(query, count, domains)
        return [hit for hit in hits if all(each.permits(hit.url) for each in self._domains)]

    def sources(self, result: Any) -> list[Source]:
        return [Source(hit.url, hit.title) for hit in result]

    def describe_result(self, result: Any) -> str:
        return describe_hits(result)


def describe_hits(hits: Iterable[Hit]) -> str:
    described = [
        "\n".join(filter(None, (f"{number}. {hit.title}", hit.url, hit.age, hit.snippet)))
        for number, hit in enumerate(hits, 1)
    ]
    return "\n\n".join(described) or "No results."
