"""What vendors say when they refuse a request over a vendor field.

Gateways pass these on in whatever API they speak, so the table here serves every dialect.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..wire.values import UNREADABLE, parse
from .field_values import strings

# Gateways between us and the vendor have been seen to turn its 400 into the last three.
STATUSES = frozenset({400, 404, 413, 422, 424, 429, 500})
CAN_BE_OUR_DOING = frozenset({400, 413, 422})


class Need(Enum):
    """What a vendor can complain about."""

    SIGNATURE = auto()
    DETAILS = auto()
    """A Gemini signature, in OpenRouter's form."""
    REASONING = auto()
    """Readable reasoning."""
    THINKING = auto()
    """Signed or encrypted blocks."""
    PAIRING = auto()
    """Item ids that point to reasoning."""
    ANY = auto()


class Fault(Enum):
    MISSING = auto()
    INVALID = auto()
    UNKNOWN = auto()
    """The vendor does not know the field at all."""


Wording = tuple[str, Fault, Need]
"""A pattern to search for, in any letter case, and what it means."""

_TABLE: list[Wording] = [
    (r"missing an? `?thought_signature", Fault.MISSING, Need.SIGNATURE),
    (r"(?:corrupted|invalid) thought signature|thought signature is not valid", Fault.INVALID, Need.SIGNATURE),
    (r"thought_signature\\?' \(TYPE_BYTES\)", Fault.INVALID, Need.SIGNATURE),
    (r"in the thinking mode must be passed back|reasoning_content is missing", Fault.MISSING, Need.REASONING),
    (r"Expected `thinking` or `redacted_thinking`|must start with a thinking block", Fault.MISSING, Need.THINKING),
    (r"Invalid `(?:signature|data)` in `(?:redacted_)?thinking` block", Fault.INVALID, Need.THINKING),
    (r"blocks in the latest assistant message cannot be modified", Fault.INVALID, Need.THINKING),
    (r"bound to a different conversation|thinking\.signature: Field required", Fault.INVALID, Need.THINKING),
    (r"without its required following item|Item with id \\?'rs_\S+ not found", Fault.INVALID, Need.THINKING),
    (r"invalid_encrypted_content|encrypted content .{0,200}could not be|not decrypt the", Fault.INVALID, Need.THINKING),
    (r"extra_forbidden|Extra inputs are not permitted|\\?' is unsupported", Fault.UNKNOWN, Need.ANY),
    (r"Unknown (?:parameter|name|field)|Unrecognized request argument", Fault.UNKNOWN, Need.ANY),
    (r"reasoning_content is an intermediate result", Fault.UNKNOWN, Need.ANY),
]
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


def read_complaint(body: bytes, own_table: Sequence[Wording]) -> Complaint | None:
    """Errors come as objects, as arrays, and as JSON inside a string, so search all of their text."""
    try:
        text = "\n".join(text[:4096] for key, text in strings(parse(body)) if key != "input")
    except UNREADABLE:
        text = body[:65536].decode(errors="replace")
    for pattern, fault, need in (*own_table, *_TABLE):
        if re.search(pattern, text, re.IGNORECASE):
            position = _POSITION.search(text)
            words = frozenset(map(_word, re.findall(r"[\w-]+", text)))
            return Complaint(fault, need, words, int(position[1]) if position else None)
    return None
