"""A request body, viewed as one long array and a few settings. The array's entries stay bytes."""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from .values import BOM, decoder, elements, members, splice_at, unmask

Span = tuple[int, int]
Edit = tuple[int, int, bytes]
"""A span, and what is to stand there instead."""

_SPACE = b" \t\r\n"
_SEPARATOR = re.compile(rb"[\s,]*").match
_COMMA = re.compile(rb"\s*,").match
_SLICE_BYTES = 1_000_000
_ENTRIES = decoder(list[Raw])
_MARKER = b'"%s"' % secrets.token_hex(16).encode()
_MARKER_ENTRY = Raw(_MARKER)


class Document:
    """`decode` gives a struct whose `entries` is the array that `keys` lead to, or one value in its place.

    `text` is the body, perhaps after `mask`. Offsets are into that. A *run* is the span of some entries that follow
    each other, with the comma before them if there is one.
    """

    __slots__ = ("_decode", "_entries", "_keys", "_last_edit", "_shortest", "body", "start", "text", "view")

    def __init__(self, body: bytes, text: bytes, decode: Callable[[bytes], Any], keys: tuple[str, ...]) -> None:
        self.body, self.text, self._decode, self._keys = body, text, decode, keys
        self.view: Any = None
        """The settings, once the entries have been read, all of them or with `read_around`."""
        self.start = 0
        """Of the first entry, once `locate` or `read_around` has found it."""
        self._entries: list[Raw] | None = None
        self._shortest = text
        """The text, or the same with markers in place of entries."""
        self._last_edit: tuple[Sequence[Sequence[Edit]], bytes] | None = None

    @property
    def entries(self) -> list[Raw]:
        if self._entries is None and len(self.text) > 2 * _SLICE_BYTES:
            self._entries = self._entries_in_slices()
        if self._entries is None:
            self.view = self._decode(self.text)
            entries = self.view.entries
            self._entries = entries if isinstance(entries, list) else [Raw(msgspec.json.encode(entries))]
        return self._entries

    def _entries_in_slices(self) -> list[Raw] | None:
        """No other thread runs during a call of msgspec, so keep the calls short. None if we cannot tell where to cut.

        We cut where an object starts as the first entry does. If that is inside an entry, the slice does not parse.
        """
        text, entries = self.text, []
        first = re.search(rb'"%s"\s*:\s*\[\s*(\{\s*"\w+")' % self._keys[-1].encode(), text)
        if first is None:
            return None
        start, size = first.start(1), _SLICE_BYTES
        while (cut := text.find(first[1], start + size)) >= 0:
            try:
                entries += _ENTRIES.decode(b"[%s]" % text[start:cut].rstrip(_SPACE).removesuffix(b","))
                start, size = cut, _SLICE_BYTES
            except ValueError:
                size = (cut - start) * 3 // 2
        if not entries:
            return None
        groups = self.read_around([(first.start(1), text.rindex(b"}", 0, start) + 1)])
        return [*groups[0], *entries, *groups[1]] if groups else None

    def read_around(self, runs: Sequence[Span]) -> list[list[Raw]] | None:
        """The entries before, between and after some runs, which are not read. None if those are not of the array.

        It sets `start` and `view`, whose own `entries` then has a marker in place of each run.
        """
        text, end = memoryview(self.text), 0
        pieces: list[Any] = []
        for start, stop in runs:
            pieces += [text[end:start], b"," + _MARKER if _COMMA(self.text, start) else _MARKER]
            end = stop
        try:
            # The same bytes may stand elsewhere in the body. Only in the right place does the marker become an entry.
            view = self._decode(shortened := b"".join([*pieces, text[end:]]))
            groups, first = [], 0
            for _ in runs:
                marker = view.entries.index(_MARKER_ENTRY, first)
                groups.append(view.entries[first:marker])
                first = marker + 1
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        self.view, self.start = self.view or view, self._start_of(groups[0], runs[0][0])
        self._shortest = shortened
        return [*groups, view.entries[first:]]

    def settings(self) -> dict[str, Raw]:
        """The body's members, but for the one that holds the array."""
        return {key: value for key, value in members(self._shortest).items() if key != self._keys[0]}

    def _start_of(self, entries: Sequence[Raw], end: int) -> int:
        """Where entries start that end at this offset."""
        for entry in reversed(entries):
            while self.text[end - 1] in _SPACE + b",":
                end -= 1
            end -= len(entry)
        return end

    def ends_of(self, entries: Iterable[Raw], offset: int) -> list[int]:
        """Where each of some entries ends, if their run starts at this offset."""
        ends, text = [], self.text
        for entry in entries:
            offset = (separator.end() if (separator := _SEPARATOR(text, offset)) else offset) + len(entry)
            ends.append(offset)
        return ends

    def locate(self) -> list[int]:
        """Set `start`, and return where each entry ends. msgspec tells neither."""
        text, entries = self.text, self.entries
        if not entries:
            return []
        # A short needle: searching prepares all of it, and the first entry can be megabytes.
        start = text.find(memoryview(entries[0])[:256], max(0, text.find(b'"%s"' % self._keys[-1].encode())))
        ends = self.ends_of(entries, start)
        starts = [end - len(entry) for end, entry in zip(ends, entries, strict=True)]
        if (
            start >= 0
            and all(map(text.startswith, entries, starts))
            and self.read_around([(start, ends[-1])]) == [[], []]
        ):
            return ends
        # A copy of the first entry has misled the search, or there is no array. So write one, in a known place.
        before, after = splice_at(text, {self._keys: [_MARKER_ENTRY]}).split(_MARKER)
        self.text, self.start = b"".join((before, b",".join(entries), after)), len(before)
        return self.ends_of(entries, self.start)

    def entries_in(self, start: int, stop: int) -> list[Raw]:
        """Those of a run."""
        return elements(b"[%s]" % self.text[start:stop].lstrip(_SPACE + b","))

    def edited(self, offsets: Iterable[int], edits: Sequence[Sequence[Edit]]) -> bytes:
        """Each group of edits counts from its offset, and all are in order. With none, this is the very same body."""
        if not any(edits):
            return self.body
        last = self._last_edit  # behind a transparent proxy, both edges often make the same edits
        if not (last and last[0] == edits):
            last = self._last_edit = edits, self._spliced(offsets, edits)
        return last[1]

    def _spliced(self, offsets: Iterable[int], edits: Sequence[Sequence[Edit]]) -> bytes:
        text, end = memoryview(self.text), 0
        pieces: list[Any] = []
        for offset, group in zip(offsets, edits, strict=False):
            for start, stop, new in group:
                pieces += text[end : offset + start], new
                end = offset + stop
        pieces.append(text[end:])
        if len(pieces[0]) == self.start and not pieces[1]:  # the first entry has gone, and so must the next one's comma
            pieces[1:] = [b"".join(pieces[1:]).lstrip(_SPACE + b",")]
        edited = b"".join(pieces)
        return edited if self.text is self.body else (BOM if self.body.startswith(BOM) else b"") + unmask(edited)


def without_spans(text: bytes, spans: Iterable[Span]) -> bytes:
    pieces, end = [], 0
    for start, stop in spans:
        pieces.append(text[end:start])
        end = stop
    return b"".join(pieces) + text[end:]
