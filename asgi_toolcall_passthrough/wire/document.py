"""A request body, viewed as one long array and a few settings. The array's entries stay bytes."""

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from .values import BOM, elements, splice_at, unmask

Span = tuple[int, int]

_GAP = re.compile(rb"[\s,]*").match
_MARKER = b'"%s"' % secrets.token_hex(16).encode()
_MARKER_ENTRY = Raw(_MARKER)


class Extent(Struct, frozen=True, gc=False):
    """Some entries that follow each other. It counts from the document's *base*, the first entry that can be edited.

    What stands before the base may change from one request to the next, and an extent stays true.
    """

    start: int
    stop: int
    span: Span
    """The same in bytes."""


class Patches(Struct, eq=False):
    """Replacements for extents, in order, held so that applying them needs no loop in Python."""

    extents: list[Extent] = field(default_factory=list)
    gaps: list[slice] = field(default_factory=list)
    texts: list[bytes] = field(default_factory=list)
    end: int = 0

    def add(self, extent: Extent, text: bytes) -> None:
        """`text` is entries with commas between them, or empty."""
        self.extents.append(extent)
        self.gaps.append(slice(self.end, extent.span[0]))
        self.texts.append(text)
        self.end = extent.span[1]

    def copy(self) -> "Patches":
        return Patches(self.extents.copy(), self.gaps.copy(), self.texts.copy(), self.end)


class Document:
    """`decode` gives a struct whose `entries` is the array that `keys` lead to, or one value in its place.

    `text` is the body, or the body after `mask`. Offsets are into that.
    """

    __slots__ = ("_decode", "_entries", "_keys", "_last_edit", "base", "base_offset", "body", "text", "view")

    def __init__(self, body: bytes, text: bytes, decode: Callable[[bytes], Any], keys: tuple[str, ...]) -> None:
        self.body, self.text, self._decode, self._keys = body, text, decode, keys
        self.view: Any = None
        """The settings, once the entries have been read, all of them or with `around`."""
        self.base = 0
        self.base_offset: int | None = None
        """Where that entry starts in `text`, if that is known."""
        self._entries: list[Raw] | None = None
        self._last_edit: tuple[Patches, bytes] | None = None

    @property
    def entries(self) -> list[Raw]:
        if self._entries is None:
            self.view = self._decode(self.text)
            entries = self.view.entries
            self._entries = entries if isinstance(entries, list) else [Raw(msgspec.json.encode(entries))]
        return self._entries

    def around(self, start: int, stop: int) -> tuple[list[Raw], list[Raw]] | None:
        """The entries before and after a run of them, which is not read. None if no run of the array stands there."""
        text = memoryview(self.text)
        try:
            # The same bytes may stand elsewhere in the body. Only in the right place does the marker become an entry.
            view = self._decode(b"".join((text[:start], _MARKER, text[stop:])))
            at = view.entries.index(_MARKER_ENTRY)
        except (ValueError, TypeError, KeyError):
            return None
        self.view = self.view or view
        return view.entries[:at], view.entries[at + 1 :]

    def spans_after(self, offset: int, entries: Iterable[Raw], base_offset: int = 0) -> list[Span]:
        """Where entries stand that follow each other from this offset."""
        spans, text = [], self.text
        for entry in entries:
            start = gap.end() if (gap := _GAP(text, offset)) else offset
            offset = start + len(entry)
            spans.append((start - base_offset, offset - base_offset))
        return spans

    def locate(self, base: int) -> list[Span]:
        """Set the base, and find the spans of the entries from there on, which msgspec does not tell."""
        self.base, text, entries = base, self.text, self.entries
        if len(entries) - base > 1:  # a first request has nothing to edit, or next to nothing
            # A short needle: searching prepares all of it, and the first entry can be megabytes.
            start = text.find(memoryview(entries[0])[:256], max(0, text.find(b'"%s"' % self._keys[-1].encode())))
            spans = self.spans_after(start, entries)
            fits = start >= 0 and all(map(text.startswith, entries, [start for start, _ in spans]))
            # A copy of the first entry elsewhere in the body can mislead the search.
            if fits and self.around(start, spans[-1][1]) == ([], []):
                offset = self.base_offset = spans[base][0]
                return [(start - offset, stop - offset) for start, stop in spans[base:]]
        return [(0, 0)] * (len(entries) - base)

    def entries_in(self, extent: Extent) -> list[Raw]:
        if self.base_offset is None:
            return self.entries[self.base + extent.start : self.base + extent.stop]
        text = self.text[self.base_offset + extent.span[0] : self.base_offset + extent.span[1]]
        return [Raw(text)] if extent.stop - extent.start == 1 else elements(b"[%s]" % text)

    def patched(self, patches: Patches) -> bytes:
        if not patches.texts:
            return self.body
        last = self._last_edit  # behind a transparent proxy, both edges often make the same edit
        if not (last and last[0].texts == patches.texts and last[0].extents == patches.extents):
            last = self._last_edit = patches, self._spliced(patches)
        return last[1]

    def _spliced(self, patches: Patches) -> bytes:
        if self.base_offset is None or not all(patches.texts):
            return self._rewritten(patches)
        text = memoryview(self.text)[self.base_offset :]
        pieces: list[Any] = [None] * (2 * len(patches.texts) + 2)
        pieces[0], pieces[-1] = memoryview(self.text)[: self.base_offset], text[patches.end :]
        pieces[1:-1:2], pieces[2:-1:2] = map(text.__getitem__, patches.gaps), patches.texts
        edited = b"".join(pieces)
        return edited if self.text is self.body else (BOM if self.body.startswith(BOM) else b"") + unmask(edited)

    def _rewritten(self, patches: Patches) -> bytes:
        """Slower than splicing bytes, but it needs no spans and can take entries out."""
        entries: list[Any] = list(self.entries)
        for extent, text in zip(reversed(patches.extents), reversed(patches.texts), strict=True):
            entries[self.base + extent.start : self.base + extent.stop] = [text] if text else []
        return splice_at(self.text, {self._keys: Raw(b"[%s]" % b",".join(entries))})
