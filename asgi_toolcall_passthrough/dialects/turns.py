"""An assistant turn, in terms that belong to no API."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder
from xxhash import xxh3_128, xxh3_128_digest

from ..wire.values import REMOVE, Object, encode, encode_sorted, unmask, view

_NO_ARGUMENTS = xxh3_128_digest(b"{}")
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
    """A digest of its text. Empty if it has calls, since proxies drop the text beside them."""
    fields: tuple[Field, ...]

    @property
    def content(self) -> object:
        """What it says, whatever its ids."""
        return tuple([(call.name, call.arguments) for call in self.calls]) or self.text


class Text:
    """A digest of text that arrives in pieces. Clients trim and rejoin text, so white space does not count."""

    __slots__ = ("_hash", "pieces")

    def __init__(self, pieces: Iterable[str] = ()) -> None:
        self.pieces = list(pieces)
        self._hash = xxh3_128()

    def fold(self) -> bytes:
        """Let go of the pieces, and return the digest so far."""
        self._hash.update("".join("".join(self.pieces).split()).encode())
        self.pieces.clear()
        return self._hash.digest()


def make_turn(calls: Sequence[Call], text: Text | Iterable[str], fields: Sequence[Field]) -> Turn:
    if calls:
        return Turn(tuple(calls), b"", tuple(fields))
    return Turn((), (text if isinstance(text, Text) else Text(text)).fold(), tuple(fields))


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
    return [part["text"] for part in content or () if isinstance(part.get("text"), str)]


def field_edits(old: Sequence[Field], new: Sequence[Field]) -> dict[int | None, Object]:
    """The keys to set and to remove, for the turn (None) and for each call."""
    edits: dict[int | None, Object] = {}
    for gone in old:
        if gone not in new:
            edits.setdefault(gone.call, {})[gone.name] = REMOVE
    for added in new:
        if added not in old:
            edits.setdefault(added.call, {})[added.name] = added.value
    return edits


def pair_calls(these: Sequence[Call], those: Sequence[Call]) -> dict[int, int]:
    """Map positions in `these` to the same calls in `those`, whose ids or arguments may have been rewritten."""
    if these == those:
        return {position: position for position in range(len(these))}
    pairs: dict[int, int] = {}
    free = dict(enumerate(those))
    for identity in (lambda c: c, lambda c: (c.name, c.arguments), lambda c: (c.name, c.id or object())):
        waiting: dict[object, list[int]] = {}
        for position in reversed(free):
            waiting.setdefault(identity(free[position]), []).append(position)
        for position, call in enumerate(these):
            if position not in pairs and (found := waiting.get(identity(call))):
                pairs[position] = found.pop()
                del free[pairs[position]]
    return pairs
