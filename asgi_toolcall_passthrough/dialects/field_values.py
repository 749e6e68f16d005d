"""Questions about a field's value: is it signed, is it readable, did it come back as it was issued?"""

import base64
import re
from collections.abc import Container, Iterator, Sequence
from enum import Enum, auto
from typing import Any

from .block_order import OURS, is_misplaced
from .turns import Field

SKIP_VALIDATION = "skip_thought_signature_validator"
SIGNATURE_KEYS = ("thoughtSignature", "thought_signature")

_TEXT_KEYS = frozenset({"reasoning", "reasoning_content", "reasoning_text", "summary", "text", "thinking"})
_BOOKKEEPING = frozenset({"closed", "format", "id", "index", "status", "type"})
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")
_ELLIPSIS = re.compile(r"\.{3,}|…")


class Echo(Enum):
    INTACT = auto()
    DAMAGED = auto()
    PARTIAL = auto()
    """Some of its blocks are intact, and the others are left out on purpose or stand in another turn."""
    OTHER = auto()
    """A value that is neither the recorded one nor a broken copy of it."""


def one_alphabet(text: str) -> str:
    return text.replace("-", "+").replace("_", "/").rstrip("=")


_PLACEHOLDERS = frozenset(
    one_alphabet(form)
    for text in (SKIP_VALIDATION, "context_engineering_is_the_way_to_go", "[REDACTED]")
    for form in (text, base64.b64encode(text.encode()).decode())
)


def strings(value: Any, key: str = "", skip: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """Each non-empty string in a value, with the key that it stands under."""
    if isinstance(value, str):
        if value:
            yield key, value
    elif isinstance(value, dict):
        for name, member in value.items():
            yield from () if name in skip else strings(member, name, skip)
    elif isinstance(value, list):
        for element in value:
            yield from strings(element, key, skip)


def is_placeholder(text: str) -> bool:
    return len(text) < 64 and (one_alphabet(text) in _PLACEHOLDERS or not any(map(str.isalnum, text)))


def is_base64(text: Any) -> bool:
    return isinstance(text, str) and _BASE64.fullmatch(text) is not None


def is_readable(field: Field) -> bool:
    return any(_is_prose(key, text) for key, text in _payload(field))


def tokens(field: Field) -> set[str]:
    """The signatures and ciphertexts in a field, in one spelling."""
    return {
        one_alphabet(text)
        for key, text in _payload(field)
        if len(text) > 3 and not _is_prose(key, text) and not is_placeholder(text)
    }


def thought_signature(field: Field) -> str | None:
    """The Gemini signature in a field, in any of the places where APIs put one."""
    return next((text for key, text in strings(field.value, field.name) if key in SIGNATURE_KEYS), None)


def judge(present: Field, issued: Field, *, certain: bool) -> Echo:
    """Compare an echo with the record. `certain`: no other reply can have had this turn's call id."""
    if _covers(present.value, issued.value) or (issued.also and _covers(present.value, issued.also)):
        return Echo.DAMAGED if is_misplaced(issued.layout, present.layout) else Echo.INTACT
    if (verdict := _judge_blocks(present, issued)) is not None:
        return verdict
    if certain and tokens(issued):
        return Echo.DAMAGED
    wholes = [one_alphabet(text) for _, text in _payload(issued)]
    broken = all(_is_broken_copy(key, text, wholes) for key, text in _payload(present))
    return Echo.DAMAGED if wholes and broken else Echo.OTHER


def _judge_blocks(present: Field, issued: Field) -> Echo | None:
    """For lists of blocks, where a turn can hold less than one reply, or more."""
    if not (isinstance(present.value, list) and isinstance(issued.value, list) and present.value and issued.value):
        return None
    forms = [issued.value, *([issued.also] if issued.also else [])]
    known = [block for block in present.value if any(_covers(block, whole) for form in forms for whole in form)]
    others = [block for block in present.value if block not in known]
    present_length, issued_length = (len([kind for kind in each.layout if kind != OURS]) for each in (present, issued))
    if not others:
        is_allowed = issued.chained or present_length < issued_length
        return Echo.PARTIAL if is_allowed and len(known) < len(issued.value) and _in_order(known, forms) else None
    # Two replies joined: the other blocks are whole ones of their own, and no pieces or broken copies of these.
    wholes = [one_alphabet(text) for _, text in _payload(issued)]
    pieces = [[pair for pair in strings(block, present.name) if pair[0] not in _BOOKKEEPING] for block in others]
    if any(all(_is_broken_copy(key, text, wholes) for key, text in each) for each in pieces if each):
        return None
    if len(known) == len(issued.value):
        return Echo.INTACT
    return Echo.OTHER if issued.layout and present_length > issued_length else None


def _in_order(blocks: Sequence[Any], forms: Sequence[Sequence[Any]]) -> bool:
    remaining = iter(zip(*forms, strict=False))
    return all(any(_covers(block, whole) for each in remaining for whole in each) for block in blocks)


def texts_of(field: Field) -> set[str]:
    """The strings that make up a field, readable or not."""
    return {text for _, text in _payload(field) if not is_placeholder(text)}


def without_texts(value: Any, texts: Sequence[str]) -> Any:
    """Take these texts out of every string of a value, and leave out the parts that had nothing else to say."""
    if isinstance(value, str):
        for text in texts:
            value = value.replace(text, "")
    elif isinstance(value, dict):
        return {key: without_texts(member, texts) for key, member in value.items()}
    elif isinstance(value, list):
        pairs = [(old, without_texts(old, texts)) for old in value]
        return [new for old, new in pairs if new == old or not (isinstance(new, dict) and new.get("text") == "")]
    return value


def _payload(field: Field) -> Iterator[tuple[str, str]]:
    return (pair for pair in strings(field.value, field.name) if pair[0] not in _BOOKKEEPING)


def _is_prose(key: str, text: str) -> bool:
    return key in _TEXT_KEYS or " " in text or "\n" in text or not text.isascii()


def _covers(present: Any, issued: Any) -> bool:
    """Clients add null keys, drop empty ones and switch base64 alphabets. Vendors accept all of that."""
    if present == issued:
        return True
    if isinstance(issued, dict) and isinstance(present, dict):
        return all(
            _covers(present[key], value) if present.get(key) is not None else _is_optional(key, value)
            for key, value in issued.items()
            if key != "index"
        )
    if isinstance(issued, list) and isinstance(present, list):
        return len(present) == len(issued) and all(map(_covers, present, issued))
    return is_base64(issued) and isinstance(present, str) and one_alphabet(present) == one_alphabet(issued)


def _is_optional(key: str, value: Any) -> bool:
    return value is None or value == [] or key in _BOOKKEEPING


def _is_broken_copy(key: str, text: str, wholes: list[str]) -> bool:
    if is_placeholder(text) or (key in (*SIGNATURE_KEYS, "signature") and not is_base64(text)):
        return True
    parts = [one_alphabet(part.strip()) for part in _ELLIPSIS.split(text)]
    return any(whole in parts[0] or all(part in whole for part in parts) for whole in wholes)
