"""The URLs in a conversation: which may be fetched, and which an answer cites."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..dialects.base import Dialect, Role
from ..dialects.field_values import strings
from ..wire.values import UNREADABLE

_URL = re.compile(r"https?://(?:(?![,;]https?:)[^\s<>\"`\\|\x00-\x1f]){1,2048}", re.IGNORECASE)
_MAY_END_A_URL = re.compile(r"[)\]}',;]|[^\x00-\x7f\w]|(?<=[\x00-\x7f])[^\x00-\x7f]")
_ENDINGS_TRIED = 8
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\([/_])|(&)amp;")
_ORIGIN = re.compile(r"[^/]*//[^/?]*")
_LINK_TEXT = r"\[(?:[^\[\]\n]|\[[^\[\]\n]{0,100}\]){0,500}+\]"
_LINK_TARGET = r"https?://(?:[^\s()<>]|\([^\s()]{0,200}\)){1,2048}+"
_LINK = re.compile(rf'{_LINK_TEXT}\(<?({_LINK_TARGET})>?(?: "[^"\n]{{0,500}}")?\)')


def canonical(url: str) -> str:
    """One spelling for the forms of a URL that a model takes for the same."""
    url = unquote(url.strip().partition("#")[0]).replace("/?", "?", 1).removesuffix("/")
    return _ORIGIN.sub(lambda origin: origin[0].lower(), url, count=1)


def _urls_in(text: str) -> dict[str, str]:
    """By their canonical forms. Prose does not say where a URL ends, so each place where it might counts."""
    text = _ESCAPE.sub(lambda found: found[2] or found[3] or chr(int(found[1], 16)), text)  # of JSON, Markdown, HTML
    urls = {}
    for whole in _URL.findall(text.replace("](", "] (")):
        ends = [found.start() for found in _MAY_END_A_URL.finditer(whole)]
        for end in {*ends[:_ENDINGS_TRIED], *ends[-_ENDINGS_TRIED:], len(whole)}:
            for url in (whole[:end], whole[:end].rstrip(".:!?*_~")):
                urls[canonical(url)] = url.partition("#")[0]
    return urls


class KnownUrls:
    """Takes a conversation in order. A URL that the model made up could carry data out, so it never becomes known."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self._made_up: set[str] = set()

    def add_trusted(self, text: str) -> None:
        """What a user wrote, or what a search or a fetch found."""
        self._known |= _urls_in(text)

    def add_models(self, text: str) -> None:
        self._made_up.update(_urls_in(text))

    def add_result(self, text: str) -> None:
        """Any other tool may just repeat its input."""
        self._known |= {key: url for key, url in _urls_in(text).items() if key not in self._made_up}

    def spelling_of(self, url: str) -> str | None:
        """The URL as the conversation has it, if it does."""
        return self._known.get(canonical(url))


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
