"""An assistant turn, in terms that belong to no API."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder
from xxhash import xxh3_128, xxh3_128_digest

from ..wire.long_strings import LONG, slices
from ..wire.values import (
    REMOVE,
    UNREADABLE,
    Object,
    encode,
    encode_sorted,
    ends_in_half_a_pair,
    parse,
    unmask,
    view,
    with_pairs_joined,
)
from .ids import long_id

SUMMARY = "summary of the input"
"""The name of a field that the vendor reads in place of all that came before it."""

_NO_ARGUMENTS = xxh3_128_digest(b"{}")
_PLAIN_FORMS = {
    "\u2013": "-",
    "\u2014": "--",
    "\u2018": "'",
    "\u2019": "'",
    "\u201c": '"',
    "\u201d": '"',
    "\u2026": "...",
}
_TYPOGRAPHY = re.compile("|".join(_PLAIN_FORMS))
_EXACT_INTEGERS = 2**53
_ONE_DIGIT = bytes.maketrans(b"123456789", b"0" * 9)


def _double(number: Any) -> float:
    """One spelling for each double, which is all that a JavaScript client keeps of a number."""
    value = float(number)
    return int(value) if value.is_integer() and abs(value) <= _EXACT_INTEGERS else value


_ARGUMENTS: Decoder[Any] = Decoder(float_hook=_double)


class Call(Struct, frozen=True, array_like=True, gc=False):
    id: str
    name: str
    arguments: bytes
    """A digest that is the same for every spelling of the same arguments."""


class Field(Struct, frozen=True, array_like=True, gc=False):
    """One piece of vendor state."""

    name: str
    value: Any
    call: int | None = None
    """The position of the call that holds it. None: it belongs to the whole turn."""
    chained: bool = False
    """The vendor checks these across turns, and allows no gaps."""
    layout: tuple[str, ...] = ()
    """For a list of blocks, where each stands among the turn's other blocks. See `block_order.py`."""
    notes: Any = None
    """Whatever else its dialect needs to put it back."""
    also: Any = None
    """A second form of the value that the vendor issued too."""

    @property
    def slot(self) -> tuple[str, int | None]:
        return self.name, self.call


class Turn(Struct, frozen=True, gc=False):
    calls: tuple[Call, ...]
    text: bytes
    """A digest of its text."""
    fields: tuple[Field, ...]
    format_1: "Turn | None" = None
    """The calls and text that the keys of store format 1 are made of, if those are others."""

    def in_format_1(self) -> "Turn":
        return self.format_1 or self


class Text:
    """Text that arrives in pieces. Unless it `is_kept`, only its digest stays."""

    __slots__ = ("_format_1_hash", "_hash", "_is_kept", "kept", "pieces")

    def __init__(self, pieces: Iterable[str] = (), *, is_kept: bool = False) -> None:
        self.pieces = list(pieces)
        self.kept: list[str] = []
        self._is_kept = is_kept
        self._hash = xxh3_128()
        self._format_1_hash: xxh3_128 | None = None

    def fold(self) -> None:
        """Let go of the pieces, unless the next one is to complete the last."""
        if self.pieces and not ends_in_half_a_pair(self.pieces[-1]):
            self.digest()

    def digest(self) -> bytes:
        if self.pieces:
            is_long = sum(map(len, self.pieces)) > LONG  # then no copy is made of it all
            for text in chain.from_iterable(map(slices, self.pieces)) if is_long else ["".join(self.pieces)]:
                self._update(text)
            self.kept += self.pieces if self._is_kept else ()
            self.pieces.clear()
        return self._hash.digest()

    def _update(self, text: str) -> None:
        # Clients trim and rejoin text, so white space does not count. Some also make its punctuation ASCII.
        text = with_pairs_joined("".join(text.split()))
        plain = text if text.isascii() else _TYPOGRAPHY.sub(lambda found: _PLAIN_FORMS[found[0]], text)
        if self._format_1_hash or plain != text:
            self._format_1_hash = self._format_1_hash or self._hash.copy()
            self._format_1_hash.update(text.encode())
        self._hash.update(plain.encode())

    def format_1_digest(self) -> bytes | None:
        """If that is another."""
        return self._format_1_hash.digest() if self._format_1_hash else None


def make_turn(calls: Sequence[Call], text: Text | Iterable[str], fields: Sequence[Field]) -> Turn:
    text = text if isinstance(text, Text) else Text(text)
    digest, former = text.digest(), text.format_1_digest()
    return Turn(tuple(calls), digest, tuple(fields), Turn(tuple(calls), former, ()) if former else None)


def make_call(call_id: Any, name: Any, arguments: Any) -> Call:
    if not isinstance(name, str):
        raise TypeError("a tool call needs a name")
    return Call(call_id if isinstance(call_id, str) else "", name, _digest_arguments(arguments))


def _digest_arguments(arguments: Any) -> bytes:
    text = unmask(arguments.encode() if isinstance(arguments, str) else encode(arguments)).strip()
    if text in (b"", b"null"):
        return _NO_ARGUMENTS
    try:
        spelled = encode_sorted(view(text, _ARGUMENTS))
        if b"0" * 16 in spelled.translate(_ONE_DIGIT):  # msgspec has no hook for integers
            spelled = encode_sorted(json.loads(spelled, parse_int=_double))
    except (ValueError, RecursionError):
        spelled = text
    return xxh3_128_digest(spelled)


def parsed_arguments(arguments: str) -> Any:
    """Text that is no JSON stays text."""
    try:
        return parse(unmask(arguments.encode()))
    except UNREADABLE:
        return arguments


def content_pieces(content: Any) -> list[bytes]:
    """What a message says, whether as a string or as parts, without the cache markers that clients move."""
    if isinstance(content, str):
        return [content.encode()]
    if isinstance(content, list):
        return [piece for part in content for piece in content_pieces(part)]
    if isinstance(content, dict):
        if isinstance(content.get("text"), str):
            return [content["text"].encode()]
        content = {key: value for key, value in content.items() if value is not None and key != "cache_control"}
    return [] if content is None else [encode_sorted(content)]


def content_text(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    parts = content if isinstance(content, list) else ()
    return [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]


def fields_beyond(known: Sequence[Field], fields: Sequence[Field]) -> list[Field]:
    """Those of `fields` that are not among the `known`. A reply can have thousands of calls, each with a field."""
    by_call: dict[int | None, list[Field]] = {}
    for each in known:
        by_call.setdefault(each.call, []).append(each)
    return [each for each in fields if each not in by_call.get(each.call, ())]


def field_edits(old: Sequence[Field], new: Sequence[Field]) -> dict[int | None, Object]:
    """The keys to set and to remove, for the turn (None) and for each call."""
    edits: dict[int | None, Object] = {}
    for gone in fields_beyond(new, old):
        edits.setdefault(gone.call, {})[gone.name] = REMOVE
    for added in fields_beyond(old, new):
        edits.setdefault(added.call, {})[added.name] = added.value
    return edits


def pair_calls(these: Sequence[Call], those: Sequence[Call]) -> dict[int, int]:
    """Map positions in `these` to the same calls in `those`, whose ids, names or arguments may have been rewritten."""
    if these == those or (len(these) == len(those) == 1 and these[0].name == those[0].name):
        return {position: position for position in range(len(these))}
    identities: list[Callable[[Call], object]] = [
        lambda call: call,
        lambda call: long_id(call.id, call.name) or object(),
        lambda call: (call.name.lower(), call.arguments),
        lambda call: (call.name, call.id or object()),
    ]
    if len(these) == len(those):
        identities.append(lambda call: call.name.lower())
    pairs: dict[int, int] = {}
    free = dict(enumerate(those))
    for identity in identities:
        waiting: dict[object, list[int]] = {}
        for position in reversed(free):
            waiting.setdefault(identity(free[position]), []).append(position)
        for position, call in enumerate(these):
            if position not in pairs and (found := waiting.get(identity(call))):
                pairs[position] = found.pop()
                del free[pairs[position]]
    return pairs
