"""Decide, turn by turn, what a request should hold."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from ..dialects.ids import long_id, plain_id, without_tag
from ..dialects.turns import SUMMARY, Field, Turn
from ..events import EventKind
from .client_side import ClientSide, body_without
from .decision import NO_IDS, Decision, Writer
from .echoes import find_echoes, ids_on_either_side
from .fields import digest_fields, issued_for, merge, respelled_ids, without_signed, without_texts_of
from .history import History
from .keys import Conversation, Lookup
from .matching import Evidence, Found, Match, MatchAt, Matcher
from .origins import Origin, Origins, family_of, format_1_family, well_known_family
from .records import Kind, Record, call_positions

GIVE_UP_AFTER = 2
"""A conversation that has had to do without our additions this many times gets no more, unless the vendor asks."""
_UPSTREAM_KINDS = frozenset({Kind.ISSUED, Kind.SHOWN})
_CLIENT_KINDS = _UPSTREAM_KINDS | {Kind.PASSED_ON}


class Restorer:
    """Decides for one request to one origin. At edge 1, a route and a model's name stand in for the origin."""

    def __init__(
        self, history: History, client: ClientSide | None, origin: Origin, origins: Origins, *, is_upstream: bool
    ) -> None:
        self.history, self.origin, self.is_upstream = history, origin, is_upstream
        self.kinds = _UPSTREAM_KINDS if is_upstream else _CLIENT_KINDS
        """Of the records that it looks for."""
        self.conversation = Conversation(history, ids_on_either_side(history, client.history if client else None))
        self.writer = Writer(history, takes_tags_off=is_upstream)
        self.may_carry = bool(client and client.history.has_fields)
        """The client sent fields that the proxy may have dropped."""
        self.may_take_back = bool(client and client.decisions)
        """Edge 1 added fields, before the proxy chose where to send them."""
        self._client, self._origins = client, origins

    def decide(self, lookups: Sequence[Lookup], found: Found, earlier: MatchAt) -> list[Decision]:
        matcher = Matcher(self.conversation, found, self.kinds, self._is_for_here)
        matches = matcher.match(lookups, earlier)
        return [self._decide(lookup, match, matcher) for lookup, match in zip(lookups, matches, strict=True)]

    # Where a value may go

    def _is_own(self, record: Record) -> bool:
        if record.origin == self.origin or self._origins.current_name(record.origin) == self.origin:
            return True
        is_format_1 = self.is_upstream and not record.input
        return is_format_1 and record.origin == (
            self.origin.host,
            format_1_family(self.history.document.view.model or self.origin.family),
        )

    def _is_for_here(self, record: Record) -> bool:
        if not self.is_upstream:  # only what the client was shown: the call may go where no tap sees it
            return self.origin in (record.origin, record.shown_on) or (record.kind is Kind.ISSUED and not record.fields)
        return self._is_own(record) or self.is_same_family(record)

    def is_same_family(self, record: Record) -> bool:
        family = self._family_behind(record) if record.kind is Kind.SHOWN else record.origin.family
        return bool(family) and family == self.origin.family

    def _family_behind(self, record: Record) -> str:
        """Of a model that no tap saw. If all that is known is a proxy's alias, such as `smart`, its API must tell."""
        client = self._client.history if self._client else self.history
        alias, name = record.origin.family, record.model or record.origin.family
        is_same_alias = name == alias == client.document.view.model and client.dialect.name == record.dialect
        return well_known_family(name) or (client.dialect.home_family if is_same_alias else "") or family_of(name)

    def _may_restore(self, record: Record, position: int) -> bool:
        if not self.is_upstream or self._is_own(record):
            return self._is_for_here(record)
        # Reasoning repeats the conversation, and a guardrail may have masked that for this host.
        return self.is_same_family(record) and (
            self.conversation.is_input_of(record, position) or self._is_clients_input(record, position)
        )

    def _is_clients_input(self, record: Record, position: int) -> bool:
        """A record that no tap made knows only the client's input, to which the proxy may add a system prompt."""
        if record.kind is not Kind.SHOWN or not self._client or (echo := self._echoes[position]) is None:
            return False
        client = self._client.history
        is_unchanged = client.inputs[echo] == self.history.inputs[position]
        return (
            is_unchanged
            and Conversation(client, client.long_ids).is_input_of(record, echo)
            and self._has_clients_prompt
        )

    @cached_property
    def _has_clients_prompt(self) -> bool:
        return bool(self._client and self._client.prompt_is_in(self.history))

    # One turn

    def _decide(self, lookup: Lookup, match: Match, matcher: Matcher) -> Decision:
        position, record = lookup.position, match.record
        turn, dialect = self.history.turns[position].turn, self.history.dialect
        if record and self._may_restore(record, position):
            decision = self._from_record(position, match, record)
        else:
            decision = self._without_edge_1(position, match)
            if record:
                self._withhold(decision, record)
            else:
                self._carry(decision, position)
        if record and self.is_upstream and not self._is_own(record):
            decision.other_origin = record.origin
            decision.new_ids = self._ids_for_calls_without(turn, position)
            decision.depends_on_history |= self.is_same_family(record)

        if not self.is_upstream and turn.fields and (added := matcher.about_turn(lookup, Kind.ADDED)):
            slots = {field.slot for field in issued_for(turn, added[0], dialect)}
            decision.fields = [field for field in decision.fields if field.slot not in slots]

        decision.before_remedy = decision.fields
        if record and record.reverts and decision.recorded:
            decision = self.reverted(position, decision, record.reverts)
        remedies = matcher.about_turn(lookup, Kind.REMEDY)
        for remedy in remedies:
            # It stands for the very fields that were refused, so it lapses when the real value turns up.
            is_for_here = self._is_own(remedy) or (self.is_upstream and remedy.origin == self.origin.on_any_host())
            if is_for_here and remedy.subject == digest_fields(decision.before_remedy):
                decision = self._with_remedy(position, decision, remedy)
                break
        decision.follows_remedy = bool(record and record.after_remedy) or any(each.after_remedy for each in remedies)
        decision = self.writer.written(position, decision)
        if decision.keeps and self._has_more_from_edge_1(position):  # in whatever form a translator has put it
            decision.keeps = frozenset()
        return decision

    def _has_more_from_edge_1(self, position: int) -> bool:
        echo = self._echoes[position] if self.may_take_back else None
        return bool(self._client and echo is not None and self._client.added_to(echo))

    def _from_record(self, position: int, match: Match, record: Record) -> Decision:
        turn = self.history.turns[position].turn
        leads = self._leads(turn, record)
        issued = issued_for(turn, record, self.history.dialect, leads=leads)
        recorded = [field for field in issued if field.value is not None]
        has_summary = any(field.name == SUMMARY for field in recorded)
        if has_summary and not self._takes_summary(record, position):
            recorded = [field for field in recorded if field.name != SUMMARY]
        fields, outcome = merge(turn.fields, recorded, certain=match.evidence is Evidence.OWN_ID)
        decision = Decision(match, fields, outcome if recorded else None, recorded, record.turn_stamp if leads else 0)
        decision.depends_on_request = has_summary
        decision.depends_on_history = len(turn.calls) < len(record.calls)
        if self.is_upstream and record.calls != turn.calls and self._is_own(record):
            decision.new_ids = decision.vendors_ids = respelled_ids(turn, record)
            if decision.new_ids and decision.outcome in (None, EventKind.INTACT):
                decision.outcome = EventKind.REPLACED
        return decision

    def _takes_summary(self, record: Record, position: int) -> bool:
        """The vendor would read it in place of what comes before, so that must be what it sums up."""
        return self.history.document.view.asks_for_summaries and self.conversation.is_input_of(record, position)

    def _withhold(self, decision: Decision, record: Record) -> None:
        decision.outcome = decision.outcome or (EventKind.WITHHELD if record.fields else None)
        if not self.is_upstream:
            decision.other_origin = record.origin if record.kind is not Kind.ISSUED else record.shown_on
            return
        theirs = self._origins.current_name(record.origin)
        if record.kind is Kind.ISSUED and theirs.host != self.origin.host and theirs.family != self.origin.family:
            unsigned = without_signed(decision.fields, record)
            if len(unsigned) < len(decision.fields):
                decision.fields, decision.outcome = unsigned, EventKind.REMOVED

    def _carry(self, decision: Decision, position: int) -> None:
        """Take across the proxy a signature that the client echoed. No other text of the client's crosses."""
        if self._client and self.may_carry and (echo := self._echoes[position]) is not None:
            signatures = filter(None, map(self.history.dialect.adopt, self._client.history.turns[echo].turn.fields))
            fields, outcome = merge(decision.fields, list(signatures), certain=False)
            if outcome is not EventKind.INTACT:
                decision.fields, decision.outcome = fields, EventKind.CARRIED
        if not decision.outcome and (decision.match.is_tie or self.is_upstream):
            decision.outcome = EventKind.AMBIGUOUS if decision.match.is_tie else EventKind.NOT_FOUND

    def _with_remedy(self, position: int, decision: Decision, remedy: Record) -> Decision:
        if remedy.reverts:
            return self.reverted(position, decision, remedy.reverts)
        fields = issued_for(self.history.turns[position].turn, remedy, self.history.dialect)
        remedied = replace(decision, fields=fields, outcome=EventKind.RECOVERED, reverts=0)
        remedied.thinking_off, remedied.new_ids = remedy.thinking_off, remedy.new_ids or decision.new_ids
        return remedied

    def _ids_for_calls_without(self, turn: Turn, position: int) -> Mapping[str, str]:
        """Without our tag these calls have no id, which only the vendor that made them is sure to take."""
        if self.history.dialect.no_id != "":
            return {}
        return {call.id: plain_id(call.id, position) for call in turn.calls if call.id and not without_tag(call.id)}

    def _leads(self, turn: Turn, record: Record) -> bool:
        """If a reply's calls were split over several turns, the first one gets what belonged to them all."""
        if len(turn.calls) >= len(record.calls):
            return True
        first = next((each for each in call_positions(record) if each in self._long_ids), None)
        return any(long_id(call.id, call.name) == first for call in turn.calls)

    @cached_property
    def _long_ids(self) -> set[str]:
        return {each for ids in self.conversation.ids for each in ids}

    @cached_property
    def _echoes(self) -> Sequence[int | None]:
        return find_echoes(self.history, self._client.history) if self._client else ()

    # Doing without

    def reverted(self, position: int, decision: Decision, reverts: int) -> Decision:
        """The turn without any addition of ours, from either edge. It is not written yet."""
        bare = self._without_edge_1(position, decision.match)
        if not self.is_upstream:  # what edge 4 added stays out
            slots = {field.slot for field in decision.before_remedy}
            bare.fields = [field for field in bare.fields if field.slot in slots]
        is_change = bool(decision.vendors_ids) or list(bare.fields) != list(decision.before_remedy)
        return replace(
            decision,
            fields=bare.fields,
            texts_to_remove=bare.texts_to_remove,
            outcome=EventKind.RECOVERED if is_change else None,
            thinking_off=False,
            new_ids=NO_IDS if decision.vendors_ids else decision.new_ids,
            reverts=reverts if is_change else 0,
        )

    def _without_edge_1(self, position: int, match: Match) -> Decision:
        fields = self.history.turns[position].turn.fields
        if not (self._client and self.may_take_back):
            return Decision(match, fields)
        echo, count = self._echoes[position], len(self._client.history.turns)
        if echo is None and count == len(self.history.turns):
            echo = position
        added, texts = self._client.additions(range(count) if echo is None else (echo,))
        # A translator may have made a field of another name from them, or plain text.
        kept = [field for field in without_texts_of(fields, texts) if field not in added]
        is_change = bool(texts) or len(kept) < len(fields)
        return Decision(match, kept, EventKind.WITHHELD if is_change else None, texts_to_remove=texts)

    def without_strays(self, body: bytes) -> bytes:
        """If the proxy has folded turns into other messages, what edge 1 put on them can stand anywhere."""
        client = self._client
        if not (client and self.may_take_back and len(client.history.turns) > len(self.history.turns)):
            return body
        _, texts = client.additions(set(range(len(client.history.turns))).difference(self._echoes))
        return body_without(body, texts, unless_in=client.history.document.body) if texts else body

    def without_added_thinking(self, position: int, decision: Decision) -> Decision:
        if not decision.adds:
            return decision
        came_with = self.history.turns[position].turn.fields
        fields: list[Field] = [field for field in decision.fields if not field.chained or field in came_with]
        return self.writer.written(position, replace(decision, fields=fields, outcome=EventKind.WITHHELD))
