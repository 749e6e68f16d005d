"""A request body, viewed as one long array and a few settings. The array's entries stay bytes."""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from .values import BOM, Json, splice, unmask

Span = tuple[int, int]

_GAP = re.compile(rb"[\s,]*").match
_MARKER = b'"%s"' % secrets.token_hex(16).encode()
_MARKER_ENTRY = Raw(_MARKER)


class Patches(Struct, eq=False):
    """Replacements for spans, in order, held so that applying them needs no loop in Python."""

    gaps: list[slice] = field(default_factory=list)
    texts: list[bytes] = field(default_factory=list)
    end: int = 0

    def add(self, span: Span, text: bytes) -> None:
        self.gaps.append(slice(self.end, span[0]))
        self.texts.append(text)
        self.end = span[1]

    def copy(self) -> "Patches":
        return Patches(self.gaps.copy(), self.texts.copy(), self.end)


class Document:
    """`shape` decodes to a struct whose `entries` is the array under `key`, or a string in its place.

    `text` is the body, or the body after `mask`. Offsets are into that.
    """

    __slots__ = ("_entries", "_key", "_shape", "body", "text", "view")

    def __init__(self, body: bytes, text: bytes, shape: msgspec.json.Decoder[Any], key: str) -> None:
        self.body, self.text, self._shape, self._key = body, text, shape, key
        self.view: Any = None
        """The settings, once the entries have been read, all of them or with `around`."""
        self._entries: list[Raw] | None = None

    @property
    def entries(self) -> list[Raw]:
        if self._entries is None:
            self.view = self._shape.decode(self.text)
            entries = self.view.entries
            self._entries = entries if isinstance(entries, list) else [Raw(msgspec.json.encode(entries))]
        return self._entries

    def around(self, start: int, stop: int) -> tuple[list[Raw], list[Raw]] | None:
        """The entries before and after a run of them, which is not read. None if no run of the array stands there."""
        text = memoryview(self.text)
        try:
            # The same bytes may stand elsewhere in the body. Only in the right place does the marker become an entry.
            view = self._shape.decode(b"".join((text[:start], _MARKER, text[stop:])))
            at = view.entries.index(_MARKER_ENTRY)
        except (ValueError, TypeError):
            return None
        self.view = self.view or view
        return view.entries[:at], view.entries[at + 1 :]

    def spans_after(self, offset: int, entries: Iterable[Raw]) -> list[Span]:
        """Where entries stand that follow each other from this offset."""
        spans, text = [], self.text
        for entry in entries:
            start = gap.end() if (gap := _GAP(text, offset)) else offset
            offset = start + len(entry)
            spans.append((start, offset))
        return spans

    def locate(self) -> list[Span] | None:
        """Where each entry stands, which msgspec does not tell. None if a copy of the first one misleads us."""
        text, entries = self.text, self.entries
        if not entries:
            return []
        # A short needle: searching prepares all of it, and the first entry can be megabytes.
        start = text.find(memoryview(entries[0])[:256], max(0, text.find(b'"%s"' % self._key.encode())))
        spans = self.spans_after(start, entries)
        fits = start >= 0 and all(map(text.startswith, entries, [start for start, _ in spans]))
        return spans if fits and self.around(start, spans[-1][1]) == ([], []) else None

    def patched(self, offset: int, patches: Patches) -> bytes:
        """The body with the patches, whose spans count from `offset`."""
        text = memoryview(self.text)[offset:]
        pieces: list[Any] = [None] * (2 * len(patches.texts) + 2)
        pieces[0], pieces[-1] = memoryview(self.text)[:offset], text[patches.end :]
        pieces[1:-1:2], pieces[2:-1:2] = map(text.__getitem__, patches.gaps), patches.texts
        edited = b"".join(pieces)
        return edited if self.text is self.body else (BOM if self.body.startswith(BOM) else b"") + unmask(edited)

    def with_entries(self, entries: Sequence[Json]) -> bytes:
        """Slower than `patched`, and needs no spans."""
        return splice(self.text, {self._key: Raw(b"[%s]" % b",".join(entries))})
