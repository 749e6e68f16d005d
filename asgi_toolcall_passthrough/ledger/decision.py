"""What is to be done with one turn, and the bytes that do it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from msgspec import Raw, Struct

from ..dialects.field_values import texts_of, without_texts
from ..dialects.ids import without_tag
from ..dialects.turns import Field
from ..events import EventKind
from ..wire.document import Extent
from ..wire.values import Json, encode, parse
from .fields import chain_marks
from .history import History
from .matching import Match
from .origins import Origin
from .records import Kind

NO_IDS: Mapping[str, str] = MappingProxyType({})
_NO_MARKS: frozenset[int] = frozenset()


class Decision(Struct, gc=False):
    """Once `Writer.written` has returned it, it is never changed."""

    match: Match
    fields: Sequence[Field]
    """What the turn is sent with."""
    outcome: EventKind | None = None
    recorded: Sequence[Field] = ()
    """What its record has for this vendor."""
    stamp: int = 0
    """Of the record that the turn is given."""
    other_origin: Origin | None = None
    """Whose record it has, if not this vendor's."""
    texts_to_remove: Sequence[str] = ()
    """What edge 1 added, and this vendor may not have."""
    new_ids: Mapping[str, str] = NO_IDS
    """For its calls and their results, by the id that they have."""
    vendors_ids: Mapping[str, str] = NO_IDS
    """Those of them that put back what the vendor issued."""
    depends_on_request: bool = False
    """The request's settings or its system prompt can change it."""

    before_remedy: Sequence[Field] = ()
    """What it would be sent with if no remedy were known."""
    thinking_off: bool = False
    reverts: int = 0
    """If it does without our additions: how many times its conversation has had to."""
    follows_remedy: bool = False
    """Earlier turns may have gained a remedy."""

    patch: bytes | None = None
    """Its entries, if they change."""
    keeps: frozenset[int] = _NO_MARKS
    """Marks of the thinking blocks that the turn came with, and that stay."""
    adds: frozenset[int] = _NO_MARKS

    @property
    def goes_without_state(self) -> bool:
        """Whether it is sent with none, although it may have been issued with some. A remedy is reported as such."""
        if self.outcome is EventKind.RECOVERED:
            return False
        if record := self.match.record:
            was_not_shown = record.kind is Kind.PASSED_ON and not record.fields
            return not self.fields and (was_not_shown or self.outcome in (EventKind.WITHHELD, EventKind.REMOVED))
        return not any(map(texts_of, self.fields))  # a placeholder has none


class Writer:
    def __init__(self, history: History, *, takes_tags_off: bool) -> None:
        self._history, self.takes_tags_off = history, takes_tags_off

    def with_ids(self, extent: Extent, new_ids: Mapping[str, str]) -> list[Raw]:
        def rename(call_id: str) -> str:
            return new_ids.get(call_id) or (without_tag(call_id) if self.takes_tags_off else call_id)

        return [self._history.dialect.with_ids(entry, rename) for entry in self._history.document.entries_in(extent)]

    def written(self, position: int, decision: Decision) -> Decision:
        """Fill in `patch`, `keeps` and `adds`."""
        decision.patch = self._patch(position, decision)
        decision.keeps = decision.adds = _NO_MARKS
        if any(field.chained for field in decision.fields):
            came_with = self._history.turns[position].turn.fields
            slots = {field.slot for field in came_with}
            decision.keeps = chain_marks(field for field in decision.fields if field in came_with)
            if decision.outcome is not EventKind.RECOVERED:
                decision.adds = chain_marks(field for field in decision.fields if field.slot not in slots)
        return decision

    def _patch(self, position: int, decision: Decision) -> bytes | None:
        placed = self._history.turns[position]
        has_other_ids = decision.new_ids or (placed.has_tag and self.takes_tags_off)
        has_other_fields = tuple(decision.fields) != placed.turn.fields
        if not (has_other_ids or has_other_fields or decision.texts_to_remove):
            return None
        original = self._history.document.entries_in(placed.extent)
        entries = self.with_ids(placed.extent, decision.new_ids) if has_other_ids else original
        edited: Sequence[Json] = entries
        if has_other_fields:
            edited = self._history.dialect.write_turn(entries, placed.turn, decision.fields)
            if edited is entries and decision.outcome is not EventKind.RECOVERED:
                decision.fields, decision.outcome = placed.turn.fields, EventKind.WITHHELD  # they have no valid place
        if decision.texts_to_remove:
            edited = [_without(entry, decision.texts_to_remove) for entry in edited]
        return None if edited == original else b",".join(edited)


def _without(entry: Json, texts: Sequence[str]) -> Json:
    value = parse(entry)
    return entry if (cleaned := without_texts(value, texts)) == value else encode(cleaned)
