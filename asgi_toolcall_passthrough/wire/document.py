"""A request body, viewed as one long array and a few settings. The array's entries stay bytes."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from .values import BOM, Json, elements, mask, splice, unmask

_SEPARATOR = re.compile(rb"\s*,\s*")
_MARKER = b'"%s"' % secrets.token_hex(16).encode()


class Document:
    """`shape` decodes to a struct whose `entries` is the array under `key`, or a string in its place."""

    __slots__ = ("_key", "_shape", "_text", "body", "entries", "view")

    def __init__(self, body: bytes, shape: msgspec.json.Decoder[Any], key: str) -> None:
        self.body = self._text = body
        self._shape, self._key = shape, key
        try:
            self.view = shape.decode(body)
        except msgspec.DecodeError:
            self._text = mask(body)
            self.view = shape.decode(self._text)
        entries = self.view.entries
        self.entries: list[Raw] = entries if isinstance(entries, list) else [Raw(msgspec.json.encode(entries))]

    def with_entries(self, entries: Sequence[Json]) -> bytes:
        """The body with other entries in its array, and every other value as it was."""
        if (found := self._locate()) is None:
            return splice(self._text, {self._key: Raw(b"[%s]" % b",".join(entries))})
        head, separator, tail = found
        edited = b"".join((head, separator.join(entries), tail))
        if self._text is self.body:
            return edited
        return (BOM if self.body.startswith(BOM) else b"") + unmask(edited)

    def _locate(self) -> tuple[bytes, bytes, bytes] | None:
        """Find the text around and between the entries, which msgspec does not tell."""
        text, entries = self._text, self.entries
        if not entries:
            return None
        # A short needle: searching prepares all of it, and the first entry can be megabytes.
        start = text.find(memoryview(entries[0])[:256])
        gap = _SEPARATOR.match(text, start + len(entries[0]))
        separator = gap.group() if gap else b","
        joined = separator.join(entries)
        if start < 0 or not text.startswith(joined, start):
            return None
        head, tail = text[:start], text[start + len(joined) :]
        # The same text may stand elsewhere in the body. Only in the right place does the marker become the array.
        try:
            marked = self._shape.decode(head + _MARKER + tail).entries
        except msgspec.DecodeError:
            return None
        return (head, separator, tail) if marked == elements(b"[%s]" % _MARKER) else None
