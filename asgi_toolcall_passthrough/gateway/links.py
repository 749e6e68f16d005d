"""The URLs in a conversation: which may be fetched, and which an answer cites."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..dialects.base import Dialect, Role
from ..dialects.field_values import strings
from ..wire.values import UNREADABLE

_URL = re.compile(r"https?://[^\s<>\"`\\]{1,2048}", re.IGNORECASE)
_MAY_END_A_URL = re.compile(r"[)\]',]|[^\x00-\x7f\w]")
_ORIGIN = re.compile(r"[^/]*//[^/?]*")
_LINK = re.compile(
    r"\[[^\[\]\n]{0,500}\]\(<?(https?://(?:[^\s()<>]|\([^\s()]{0,200}\)){1,2048}+)>?(?: \"[^\"\n]{0,500}\")?\)"
)


def canonical(url: str) -> str:
    """One spelling for the forms of a URL that a model takes for the same."""
    url = unquote(url.strip().partition("#")[0]).removesuffix("/")
    return _ORIGIN.sub(lambda origin: origin[0].lower(), url, count=1)


def urls_in(text: str) -> Iterator[str]:
    """Each in its canonical form. Prose does not say where a URL ends, so each place where it might counts."""
    for match in _URL.finditer(text.replace("\\/", "/").replace("](", "] (")):
        url = match[0]
        for end in [*(found.start() for found in _MAY_END_A_URL.finditer(url)), len(url)][:8]:
            yield canonical(url[:end])
            yield canonical(url[:end].rstrip(".:;!?*_"))


class KnownUrls:
    """Takes a conversation in order. A URL that the model made up could carry data out, so it never becomes known."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._made_up: set[str] = set()

    def add_trusted(self, text: str) -> None:
        """What a user wrote, or what a search or a fetch found."""
        self._known.update(urls_in(text))

    def add_models(self, text: str) -> None:
        self._made_up.update(urls_in(text))

    def add_result(self, text: str) -> None:
        """Any other tool may just repeat its input."""
        self._known.update(url for url in urls_in(text) if url not in self._made_up)

    def __contains__(self, url: str) -> bool:
        return canonical(url) in self._known


class Source(NamedTuple):
    url: str
    title: str


def citations(text: str, sources: Mapping[str, Source]) -> list[dict[str, object]]:
    """One for each Markdown link to a source. `sources` are by canonical URL, and offsets count code points."""
    return [
        {"url": source.url, "title": source.title, "start_index": link.start(), "end_index": link.end()}
        for link in _LINK.finditer(text)
        if (source := sources.get(canonical(link[1])))
    ]


def urls_known_from(dialect: Dialect, entries: Iterable[Any]) -> KnownUrls:
    known = KnownUrls()
    for entry in entries:
        with suppress(*UNREADABLE):  # judging a malformed entry is the vendor's job
            role, content = dialect.read_entry(entry)
            if role is Role.ASSISTANT:
                known.add_models("\n".join(text for _, text in strings(content)))
            elif role is not Role.SYSTEM:
                (known.add_trusted if role is Role.USER else known.add_result)(b"\n".join(content).decode())
    return known
