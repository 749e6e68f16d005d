"""Read JSON in any valid spelling, and edit it without respelling the values that stay."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Json = bytes | Raw
Object = dict[str, Any]
Path = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

# What reading someone else's JSON raises when it is not JSON, or not of the shape that its API documents.
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
BOM = b"\xef\xbb\xbf"
REMOVE: Any = object()
IN_STRING = rb'(?:[^"\\\n]++|\\.)*+'
"""A pattern for what stands between a string's quotes."""

# msgspec refuses a lone surrogate escape, so its `\u` is swapped for this text while we hold the value.
# The text is computed, so that a conversation which quotes this file does not contain it.
_MASK = b"~" + sha256(b"lone surrogate").hexdigest()[:24].encode()
_HIGH, _LOW = rb"[dD][89abAB]..", rb"[dD][c-fC-F]"
_LONE_SURROGATE = re.compile(rb"\\u(?:(?=%s(?!\\u%s))|(?=%s)(?<!\\u%s\\u))" % (_HIGH, _LOW, _LOW, _HIGH))
_MASKED_HIGH = _MASK.decode() + "([dD][89abAB][0-9a-fA-F]{2})"
_MASKED_PAIR = re.compile(_MASKED_HIGH + _MASK.decode() + "([dD][c-fC-F][0-9a-fA-F]{2})")
_ENDS_IN_MASKED_HIGH = re.compile(_MASKED_HIGH + r"\Z")
_ESCAPED_ASCII = re.compile(rb"\\(?:u00[0-7]|/)").search
_FEW = 16


def decoder(shape: type[T]) -> msgspec.json.Decoder[T]:
    """A decoder that leaves untyped floats as they were spelled, so that `1.10` and `1e400` survive."""
    return msgspec.json.Decoder(shape, float_hook=Raw)


_ANY: msgspec.json.Decoder[Any] = decoder(object)
_MEMBERS = decoder(dict[str, Raw])
_ELEMENTS = decoder(list[Raw])
_UNPARSED = decoder(Raw)
encode = msgspec.json.Encoder(decimal_format="number").encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode


def mask(text: bytes) -> bytes:
    """Make valid JSON acceptable to msgspec. `unmask` undoes it, all but the byte order mark."""
    text = text.removeprefix(BOM)
    if b"\0" in text:
        return text
    # NUL, which JSON cannot hold, stands in for an escaped backslash.
    return _LONE_SURROGATE.sub(_MASK, text.replace(b"\\\\", b"\0")).replace(b"\0", b"\\\\")


def unmask(text: bytes) -> bytes:
    return text.replace(_MASK, b"\\u")


def ends_in_half_a_pair(text: str) -> bool:
    """JavaScript can cut a string between the two surrogates that spell an emoji."""
    return _ENDS_IN_MASKED_HIGH.search(text, len(text) - len(_MASK) - 4) is not None


def with_pairs_joined(text: str) -> str:
    """For text that was put together from pieces, which may have had half a pair each."""
    return _MASKED_PAIR.sub(lambda pair: bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"), text)


def view(text: Json, shape: msgspec.json.Decoder[T]) -> T:
    try:
        return shape.decode(text)
    except msgspec.DecodeError:
        return shape.decode(mask(bytes(text)))


def parse(text: Json) -> Any:
    return view(text, _ANY)


def members(text: Json) -> dict[str, Raw]:
    return view(text, _MEMBERS)


def elements(text: Json) -> list[Raw]:
    return view(text, _ELEMENTS)


def first_byte(value: Json) -> bytes:
    """It tells a value's type."""
    return bytes(memoryview(value)[:1])


def is_object(text: bytes) -> bool:
    """Whether the text is one whole JSON object, with nothing before it."""
    if text[:1] != b"{" or text[-1:] not in b"} \t\r\n":
        return False
    try:
        view(text, _UNPARSED)
    except UNREADABLE:
        return False
    return True


def dump(value: Any) -> bytes:
    """Encode a value that is about to leave the process."""
    return unmask(encode(value))


@dataclass(frozen=True, slots=True)
class Inside:
    """Edits to make within a member, in place of a new value for it."""

    edits: Mapping[Any, Any]


def splice(text: Json, edits: Mapping[Any, Any]) -> bytes:
    """Edit an object by key or an array by index. Each edit is a new value, `REMOVE` or `Inside`."""
    if not edits:
        return bytes(text)
    is_array = isinstance(next(iter(edits)), int)
    parts: dict[Any, Any] = dict(enumerate(elements(text))) if is_array else members(text)
    if parts and not is_array and parts.keys().isdisjoint(edits) and REMOVE not in edits.values():
        return bytes(text).rstrip()[:-1] + b"," + dump(edits)[1:]
    for key, edit in edits.items():
        if edit is REMOVE:
            parts.pop(key, None)
        else:
            parts[key] = Raw(splice(parts[key], edit.edits)) if isinstance(edit, Inside) else edit
    return dump(list(parts.values()) if is_array else parts)


def renamed(text: bytes, names: Sequence[tuple[str, str]]) -> bytes | None:
    """With a new value for each old one, which the text is known to hold. None unless it is sure where each stands.

    It is faster than a splice, and keeps the white space too.
    """
    if len(names) > _FEW or _ESCAPED_ASCII(text):
        return None
    for old, new in names:
        if not (old and old.isascii() and text.count(spelled := encode(old)) == 1):
            return None
        text = text.replace(spelled, encode(new))
    return text


def splice_at(text: Json, values: Mapping[Path, Any]) -> bytes:
    """Put each value, or `REMOVE`, at its path."""
    edits: dict[Any, Any] = {}
    for (*steps, last), value in values.items():
        inner: Any = edits
        for step in steps:
            inner = inner.setdefault(step, Inside({})).edits
        inner[last] = value
    return splice(text, edits)
