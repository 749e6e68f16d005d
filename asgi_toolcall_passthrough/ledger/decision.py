"""What is to be done with one turn, and the bytes that do it."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from msgspec import Raw, Struct

from ..dialects.field_values import texts_of, without_texts
from ..dialects.ids import tag_spans, without_tag
from ..dialects.turns import Field
from ..events import EventKind
from ..wire.document import Edit, Span, without_spans
from ..wire.values import Json, encode, parse
from .fields import chain_marks
from .history import History
from .matching import Match
from .origins import Origin
from .records import Kind
from .steps import Place, entries_of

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
    depends_on_history: bool = False
    """The other turns can change it, even if they do not change its record."""

    before_remedy: Sequence[Field] = ()
    """What it would be sent with if no remedy were known."""
    thinking_off: bool = False
    reverts: int = 0
    """If it does without our additions: how many times its conversation has had to."""
    follows_remedy: bool = False
    """Earlier turns may have gained a remedy."""

    edits: Sequence[Edit] = ()
    """To its step."""
    goes_without_state: bool = False
    """It is sent with none, although it may have been issued with some. A remedy is reported as such."""
    keeps: frozenset[int] = _NO_MARKS
    """Marks of the thinking blocks that the turn came with, and that stay."""
    adds: frozenset[int] = _NO_MARKS


class Writer:
    def __init__(self, history: History, *, takes_tags_off: bool) -> None:
        self._history, self._takes_tags_off = history, takes_tags_off

    def written(self, position: int, decision: Decision) -> Decision:
        """Fill in `edits` and what follows it."""
        step = self._history.turns[position]
        decision.edits = (*self._turn_edits(position, decision), *self.result_edits(position, decision.new_ids))
        decision.goes_without_state = _goes_without_state(decision)
        decision.keeps = decision.adds = _NO_MARKS
        if any(field.chained for field in decision.fields):
            slots = {field.slot for field in step.turn.fields}
            decision.keeps = chain_marks(field for field in decision.fields if field in step.turn.fields)
            if decision.outcome is not EventKind.RECOVERED:
                decision.adds = chain_marks(field for field in decision.fields if field.slot not in slots)
        return decision

    def result_edits(self, position: int, new_ids: Mapping[str, str]) -> list[Edit]:
        """For the results after a turn. Those before the first turn have the position -1."""
        edits: list[Edit] = []
        for place in self._history.steps[position + 1].results if new_ids or self._takes_tags_off else ():
            if new_ids or place.tagged_ids:
                text = self._history.text_at(position, place)
                # A result can be long, so an edit that cuts out just the tags is worth having.
                if cuts := self._tag_spans(text, place, new_ids):
                    edits += [(place.start + start, place.start + stop, b"") for start, stop in cuts]
                elif (edited := b",".join(self._with_ids(text, place, new_ids))) != text:
                    edits.append((place.start, place.stop, edited))
        return edits

    def _turn_edits(self, position: int, decision: Decision) -> list[Edit]:
        step, dialect = self._history.turns[position], self._history.dialect
        has_other_ids = decision.new_ids or (step.place.tagged_ids and self._takes_tags_off)
        has_other_fields = tuple(decision.fields) != step.turn.fields
        if not (has_other_ids or has_other_fields or decision.texts_to_remove):
            return []
        text = self._history.text_at(position, step.place)
        original = entries_of(text, step.place)
        entries = self._with_ids(text, step.place, decision.new_ids) if has_other_ids else original
        edited: Sequence[Json] = entries
        if has_other_fields:
            edited = dialect.write_turn(entries, step.turn, decision.fields)
            if edited is entries and decision.outcome is not EventKind.RECOVERED:
                decision.fields, decision.outcome = step.turn.fields, EventKind.WITHHELD  # they have no valid place
        if decision.texts_to_remove:
            edited = [_without(entry, decision.texts_to_remove) for entry in edited]
        if edited == original:
            return []
        return [(step.place.start if edited else 0, step.place.stop, b",".join(edited))]  # with none, its comma goes

    def _with_ids(self, text: bytes, place: Place, new_ids: Mapping[str, str]) -> list[Raw]:
        def rename(call_id: str) -> str:
            return new_ids.get(call_id) or (without_tag(call_id) if self._takes_tags_off else call_id)

        if cuts := self._tag_spans(text, place, new_ids):
            return entries_of(without_spans(text, cuts), place)
        return [self._history.dialect.with_ids(entry, rename) for entry in entries_of(text, place)]

    def _tag_spans(self, text: bytes, place: Place, new_ids: Mapping[str, str]) -> list[Span]:
        """Empty unless cutting out the tags is all that the ids need."""
        leaves_no_id = self._history.dialect.no_id != "" and not all(map(without_tag, place.tagged_ids))
        return [] if new_ids or leaves_no_id else tag_spans(text, place.tagged_ids)


def _goes_without_state(decision: Decision) -> bool:
    if decision.outcome is EventKind.RECOVERED:
        return False
    if record := decision.match.record:
        was_not_shown = record.kind is Kind.PASSED_ON and not record.fields
        return not decision.fields and (was_not_shown or decision.outcome in (EventKind.WITHHELD, EventKind.REMOVED))
    return not any(map(texts_of, decision.fields))  # a placeholder has none


def _without(entry: Json, texts: Sequence[str]) -> Json:
    value = parse(entry)
    return entry if (cleaned := without_texts(value, texts)) == value else encode(cleaned)
