"""Decide, turn by turn, what a request should hold."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Raw, Struct
from msgspec.structs import replace

from ..dialects.ids import long_id, without_tag
from ..dialects.turns import Field, Turn
from ..events import EventKind
from ..wire.document import Extent
from .echoes import find_echoes, ids_on_either_side
from .fields import chain_marks, digest_fields, issued_for, merge, without_signed
from .history import History
from .keys import Conversation, Lookup
from .matching import Evidence, Found, Match, Matcher
from .origins import Origin, Origins
from .records import Kind, Record, call_positions

_NO_MARKS: frozenset[int] = frozenset()


class Decision(Struct, gc=False):
    """What to do with one turn. Once `Restorer.written` has returned it, it is never changed."""

    match: Match
    fields: Sequence[Field]
    """What the turn is sent with."""
    outcome: EventKind | None = None
    recorded: Sequence[Field] = ()
    """What this vendor issued for it."""
    before_remedy: Sequence[Field] = ()
    """What it would be sent with if no remedy were known."""
    thinking_off: bool = False
    other_origin: Origin | None = None
    """Whose record it has, if not this vendor's."""
    stamp: int = 0
    """Of the record that the turn is given."""
    patch: bytes | None = None
    """Its entries, if they change."""
    keeps: frozenset[int] = _NO_MARKS
    """Marks of the thinking blocks that the turn came with, and that stay."""
    adds: frozenset[int] = _NO_MARKS


class Restorer:
    """Decides for one request to one origin. `client` is the client's request, which is `history` itself at edge 1."""

    def __init__(
        self, history: History, client: History | None, origin: Origin, origins: Origins, *, is_upstream: bool
    ) -> None:
        self.history, self.origin, self.is_upstream = history, origin, is_upstream
        self.kind = Kind.ISSUED if is_upstream else Kind.SHOWN
        """Of the records that it restores."""
        self._client = client if client is not history else None
        self._origins = origins
        self.conversation = Conversation(history, ids_on_either_side(history, self._client))

    @property
    def may_carry(self) -> bool:
        """Whether the client sent fields that the proxy may have dropped."""
        return bool(self._client and self._client.has_fields)

    def decide(self, lookups: Sequence[Lookup], found: Found, earlier: Sequence[Match]) -> list[Decision]:
        matcher = Matcher(self.conversation, found, self.kind, self._is_own)
        matches = matcher.match(lookups, earlier)
        return [self._decide(lookup, match, matcher) for lookup, match in zip(lookups, matches, strict=True)]

    def _is_own(self, record: Record) -> bool:
        return record.origin == self.origin or self._origins.current_name(record.origin) == self.origin

    def _decide(self, lookup: Lookup, match: Match, matcher: Matcher) -> Decision:
        turn, dialect = self.history.turns[lookup.position].turn, self.history.dialect
        if match.record and self._is_own(match.record):
            decision = self._from_own_record(turn, match, match.record)
        elif match.record:
            decision = self._from_other_origin(turn, match, match.record)
        else:
            decision = self._without_record(lookup.position, turn, match)

        if not self.is_upstream and turn.fields and (added := matcher.about_turn(lookup, Kind.ADDED)):
            slots = {field.slot for field in issued_for(turn, added[0], dialect)}
            decision.fields = [field for field in decision.fields if field.slot not in slots]

        decision.before_remedy = decision.fields
        for remedy in matcher.about_turn(lookup, Kind.REMEDY):
            # It stands for the very fields that were refused, so it lapses when the real value turns up.
            if self._is_own(remedy) and remedy.subject == digest_fields(decision.fields):
                decision.fields, decision.outcome = issued_for(turn, remedy, dialect), EventKind.RECOVERED
                decision.thinking_off = remedy.thinking_off
                break
        return self.written(lookup.position, decision)

    def _from_own_record(self, turn: Turn, match: Match, record: Record) -> Decision:
        leads = self._leads(turn, record)
        recorded = issued_for(turn, record, self.history.dialect, leads=leads)
        fields, outcome = merge(turn.fields, recorded, certain=match.evidence is Evidence.OWN_ID)
        return Decision(match, fields, outcome if recorded else None, recorded, stamp=record.stamp if leads else 0)

    def _from_other_origin(self, turn: Turn, match: Match, record: Record) -> Decision:
        fields, outcome = list(turn.fields), EventKind.WITHHELD if record.fields else None
        theirs = self._origins.current_name(record.origin)
        if self.is_upstream and theirs.host != self.origin.host and theirs.family != self.origin.family:
            fields = without_signed(turn.fields, record)
            outcome = EventKind.REMOVED if len(fields) < len(turn.fields) else outcome
        return Decision(match, fields, outcome, other_origin=record.origin)

    def _without_record(self, position: int, turn: Turn, match: Match) -> Decision:
        """Carry across the proxy a signature that the client echoed. No other text of the client's crosses."""
        if self._client and self.may_carry and (echo := self._echoes[position]) is not None:
            signatures = filter(None, map(self.history.dialect.adopt, self._client.turns[echo].turn.fields))
            fields, outcome = merge(turn.fields, list(signatures), certain=False)
            if outcome is not EventKind.INTACT:
                return Decision(match, fields, EventKind.CARRIED)
        if match.is_tie:
            return Decision(match, turn.fields, EventKind.AMBIGUOUS)
        return Decision(match, turn.fields, EventKind.NOT_FOUND if self.is_upstream else None)

    @cached_property
    def _echoes(self) -> Sequence[int | None]:
        return find_echoes(self.history, self._client) if self._client else ()

    def _leads(self, turn: Turn, record: Record) -> bool:
        """If a reply's calls were split over several turns, the first one gets what belonged to them all."""
        if len(turn.calls) >= len(record.calls):
            return True
        first = next((each for each in call_positions(record) if each in self._long_ids), None)
        return any(long_id(call.id, call.name) == first for call in turn.calls)

    @cached_property
    def _long_ids(self) -> set[str]:
        return {each for ids in self.conversation.ids for each in ids}

    def untagged(self, extent: Extent) -> list[Raw]:
        dialect = self.history.dialect
        return [dialect.with_ids(entry, without_tag) for entry in self.history.document.entries_in(extent)]

    def written(self, position: int, decision: Decision) -> Decision:
        """Fill in the bytes that give the turn `decision.fields` and, upstream, the vendor's own ids."""
        history = self.history
        placed = history.turns[position]
        turn, has_tag = placed.turn, placed.has_tag and self.is_upstream
        decision.patch, decision.keeps, decision.adds = None, _NO_MARKS, _NO_MARKS
        has_other_fields = tuple(decision.fields) != turn.fields
        if has_tag or has_other_fields:
            entries = self.untagged(placed.extent) if has_tag else history.document.entries_in(placed.extent)
            edited = history.dialect.write_turn(entries, turn, decision.fields) if has_other_fields else entries
            if has_tag or edited is not entries:
                decision.patch = b",".join(edited)
            if edited is entries and has_other_fields and decision.outcome is not EventKind.RECOVERED:
                decision.fields, decision.outcome = turn.fields, EventKind.WITHHELD  # they have no valid place here
        if any(field.chained for field in decision.fields):
            had = {field.slot for field in turn.fields}
            decision.keeps = chain_marks(field for field in decision.fields if field in turn.fields)
            if decision.outcome is not EventKind.RECOVERED:
                decision.adds = chain_marks(field for field in decision.fields if field.slot not in had)
        return decision

    def unchanged(self, position: int) -> Decision:
        """The turn without any addition of ours."""
        return self.written(position, Decision(Match(), self.history.turns[position].turn.fields))

    def without_added_thinking(self, position: int, decision: Decision) -> Decision:
        if not decision.adds:
            return decision
        came_with = self.history.turns[position].turn.fields
        fields = [field for field in decision.fields if not field.chained or field in came_with]
        return self.written(position, replace(decision, fields=fields, outcome=EventKind.WITHHELD))
