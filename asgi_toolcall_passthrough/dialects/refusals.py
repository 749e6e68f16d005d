"""What vendors say when they refuse a request over a vendor field.

Gateways pass these on in whatever API they speak, so the table here serves every dialect.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..wire.values import UNREADABLE, parse
from .field_values import strings


class Need(Enum):
    """What a vendor can complain about."""

    SIGNATURE = auto()
    PART_SIGNATURES = auto()
    """Gemini signatures on the parts of a turn that has no calls."""
    DETAILS = auto()
    """A Gemini signature, in OpenRouter's form."""
    REASONING = auto()
    """Readable reasoning."""
    THINKING = auto()
    """Signed or encrypted blocks."""
    PAIRING = auto()
    """Item ids that point to reasoning."""
    ITEMS = auto()
    """Item ids, and the reasoning items that cannot do without one."""
    CALL_IDS = auto()
    ANY = auto()


class Fault(Enum):
    MISSING = auto()
    INVALID = auto()
    UNKNOWN = auto()
    """The vendor does not know the field at all."""
    UNLISTED = auto()
    """No table has these words."""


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
    (r"each thinking block must contain", Fault.INVALID, Need.THINKING),
    (r"Could not decode the compaction blob", Fault.INVALID, Need.THINKING),
    (r"(?:call_|\]\.)id\\?': (?:string too long|empty string)", Fault.INVALID, Need.CALL_IDS),
    (r"Tool call id was .{0,5000} but must be", Fault.INVALID, Need.CALL_IDS),
    (r"tool_use(?:\.|_)id: String should|tool_use`? ids must be unique", Fault.INVALID, Need.CALL_IDS),
    (r"bound to a different conversation|thinking\.signature: Field required", Fault.INVALID, Need.THINKING),
    (r"without its required following item|Item with id \\?'rs_\S+ not found", Fault.INVALID, Need.THINKING),
    (r"invalid_encrypted_content|encrypted content .{0,200}could not be|not decrypt the", Fault.INVALID, Need.THINKING),
    (r"extra_forbidden|Extra inputs are not permitted|\\?' is unsupported", Fault.UNKNOWN, Need.ANY),
    (r"Unknown (?:parameter|name|field)|Unrecognized request argument", Fault.UNKNOWN, Need.ANY),
    (r"reasoning_content is an intermediate result", Fault.UNKNOWN, Need.ANY),
]
_QUOTES_REQUEST = frozenset({"input", "instructions", "output", "tools"})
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
        what = "field" if self.need is Need.ANY else self.need.name.lower().replace("_", " ")
        return f"{self.fault.name.lower()} {what}"


def _word(name: str) -> str:
    return name.replace("_", "").lower()


def read_complaint(body: bytes, own_table: Sequence[Wording]) -> Complaint:
    """A refusal that no table has comes back with `Fault.UNLISTED`."""
    text = _text_of(body)
    position = _POSITION.search(text)
    words, entry = frozenset(map(_word, re.findall(r"[\w-]+", text))), int(position[1]) if position else None
    for pattern, fault, need in (*own_table, *_TABLE):
        if re.search(pattern, text, re.IGNORECASE):
            return Complaint(fault, need, words, entry)
    return Complaint(Fault.UNLISTED, Need.ANY, words, entry)


def _text_of(body: bytes) -> str:
    """Errors come as objects, as arrays, and as JSON inside a string. Some quote the request, which must not count."""
    try:
        return "\n".join(text[:8192] for _, text in strings(parse(body), skip=_QUOTES_REQUEST))
    except UNREADABLE:
        return body[:65536].decode(errors="replace")
