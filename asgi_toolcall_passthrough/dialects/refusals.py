"""The one table of what vendors say when they refuse a request over a vendor field."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from ..wire.values import UNREADABLE, parse
from .base import Need
from .field_values import strings

# Gateways between us and the vendor have been seen to turn its 400 into the last three.
STATUSES = frozenset({400, 404, 413, 422, 424, 429, 500})
CAN_BE_OUR_DOING = frozenset({400, 413, 422})


class Fault(Enum):
    MISSING = auto()
    INVALID = auto()
    UNKNOWN = auto()
    """The vendor does not know the field at all."""


_TABLE = [
    (r"require OpenRouter reasoning details", Fault.MISSING, Need.DETAILS),
    (r"missing an? `?thought_signature", Fault.MISSING, Need.SIGNATURE),
    (r"(?:corrupted|invalid) thought signature|thought signature is not valid", Fault.INVALID, Need.SIGNATURE),
    (r"thought_signature\\?' \(TYPE_BYTES\)", Fault.INVALID, Need.SIGNATURE),
    (r"in the thinking mode must be passed back|reasoning_content is missing", Fault.MISSING, Need.REASONING),
    (r"Expected `thinking` or `redacted_thinking`|must start with a thinking block", Fault.MISSING, Need.THINKING),
    (r"Invalid `(?:signature|data)` in `(?:redacted_)?thinking` block", Fault.INVALID, Need.THINKING),
    (r"blocks in the latest assistant message cannot be modified", Fault.INVALID, Need.THINKING),
    (r"bound to a different conversation|thinking\.signature: Field required", Fault.INVALID, Need.THINKING),
    (r"without its required \\?'reasoning\\?' item", Fault.INVALID, Need.PAIRING),
    (r"without its required following item|Item with id \\?'rs_\S+ not found", Fault.INVALID, Need.THINKING),
    (r"invalid_encrypted_content|encrypted content .{0,200}could not be|not decrypt the", Fault.INVALID, Need.THINKING),
    (r"extra_forbidden|Extra inputs are not permitted|\\?' is unsupported", Fault.UNKNOWN, Need.ANY),
    (r"Unknown (?:parameter|name|field)|Unrecognized request argument", Fault.UNKNOWN, Need.ANY),
    (r"reasoning_content is an intermediate result", Fault.UNKNOWN, Need.ANY),
]
_PATTERNS = [(re.compile(pattern, re.IGNORECASE), fault, need) for pattern, fault, need in _TABLE]
_POSITION = re.compile(r"\b(?:messages|contents|input)[.\[](\d{1,9})")


@dataclass(frozen=True, slots=True)
class Complaint:
    fault: Fault
    need: Need
    words: frozenset[str]
    """The names and ids in the message, in lower case and without underscores."""
    entry: int | None
    """The history entry that it points to."""

    def mentions(self, name: str) -> bool:
        return _word(name) in self.words

    @property
    def is_about_history(self) -> bool:
        """Not about a parameter that shares a field's name, such as `reasoning`."""
        return not self.words.isdisjoint(("messages", "message", "contents", "input", "toolcalls"))

    def __str__(self) -> str:
        what = "field" if self.need is Need.ANY else self.need.name.lower()
        return f"{self.fault.name.lower()} {what}"


def _word(name: str) -> str:
    return name.replace("_", "").lower()


def read_complaint(body: bytes) -> Complaint | None:
    """Errors come as objects, as arrays, and as JSON inside a string, so search all of their text."""
    try:
        text = "\n".join(text[:4096] for key, text in strings(parse(body)) if key != "input")
    except UNREADABLE:
        text = body[:65536].decode(errors="replace")
    for pattern, fault, need in _PATTERNS:
        if pattern.search(text):
            position = _POSITION.search(text)
            words = frozenset(map(_word, re.findall(r"[\w-]+", text)))
            return Complaint(fault, need, words, int(position[1]) if position else None)
    return None
