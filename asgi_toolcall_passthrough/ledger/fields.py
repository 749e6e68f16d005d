"""Which fields a turn should have, given what it has and what was recorded."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from ..dialects.base import Dialect
from ..dialects.field_values import Echo, judge, one_alphabet, texts_of, tokens
from ..dialects.ids import is_worth_restoring, long_id, without_tag
from ..dialects.turns import Field, Turn, pair_calls
from ..events import EventKind
from ..wire.values import encode
from .records import Kind, Record, call_positions


def issued_for(turn: Turn, record: Record, dialect: Dialect, *, leads: bool = True) -> list[Field]:
    """The record's fields, for the calls as they stand in this turn. Unless it `leads`, only those on calls."""
    fields: Iterable[Field] = record.fields
    if record.dialect != dialect.name:  # one host can serve two APIs
        fields = filter(None, map(dialect.take_over, fields))
    elif record.kind is not Kind.REMEDY:
        fields = filter(None, map(dialect.restorable, fields))
    if record.calls == turn.calls:
        return list(fields)
    pairs = _paired_calls(turn, record)
    return [
        field if field.call is None else replace(field, call=pairs[field.call])
        for field in fields
        if (leads if field.call is None else field.call in pairs)
    ]


def _paired_calls(turn: Turn, record: Record) -> dict[int, int]:
    """The positions of the record's calls in this turn."""
    positions = call_positions(record)
    by_id = {positions.get(long_id(call.id, call.name), -1): position for position, call in enumerate(turn.calls)}
    return pair_calls(record.calls, turn.calls) if -1 in by_id else by_id


def respelled_ids(turn: Turn, record: Record) -> dict[str, str]:
    """The vendor's own ids, by the ids that the turn has in their place."""
    uses = Counter(call.id for call in turn.calls)
    pairs = [(record.calls[issued], turn.calls[present].id) for issued, present in _paired_calls(turn, record).items()]
    return {
        present: without_tag(issued.id)
        for issued, present in pairs
        if present and uses[present] == 1 and is_worth_restoring(issued.id, present, issued.name)
    }


def merge(present: Sequence[Field], issued: Sequence[Field], *, certain: bool) -> tuple[list[Field], EventKind]:
    """Add what is missing and replace what is damaged."""
    if not present:
        return list(issued), EventKind.RESTORED if issued else EventKind.INTACT
    fields = {field.slot: field for field in present}
    outcome = EventKind.INTACT
    for field in issued:
        if field.slot not in fields or fields[field.slot].value is None:
            fields[field.slot] = field
            outcome = EventKind.RESTORED if outcome is EventKind.INTACT else outcome
        elif judge(fields[field.slot], field, certain=certain) is Echo.DAMAGED:
            fields[field.slot] = field
            outcome = EventKind.REPLACED
    return list(fields.values()), outcome


def without_signed(present: Sequence[Field], record: Record) -> list[Field]:
    """Take out the record's signed values, under whatever name a proxy has put them."""
    signed = set().union(*map(tokens, record.fields)) if present else set()
    return [field for field in present if signed.isdisjoint(tokens(field))]


def without_texts_of(present: Sequence[Field], texts: Collection[str]) -> list[Field]:
    """Take out the fields that hold any of these texts, in whatever form a proxy has put them."""
    spelled = [one_alphabet(text) for text in texts]
    return [
        field for field in present if not any(text in one_alphabet(own) for own in texts_of(field) for text in spelled)
    ]


def chain_marks(fields: Iterable[Field]) -> frozenset[int]:
    """A number for each signed thinking block among the fields, to tell later whether it is the same block."""
    return frozenset(hash(token) for field in fields if field.chained for token in tokens(field))


def digest_fields(fields: Sequence[Field]) -> bytes:
    return xxh3_128_digest(encode([(each.slot, each.value) for each in fields]))
