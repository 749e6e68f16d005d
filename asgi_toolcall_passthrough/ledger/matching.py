"""Choose each turn's record among those that its keys lead to. A wrong value is worse than none, so nothing guesses."""

from collections.abc import Callable, Iterable, Sequence, Set
from enum import Enum, auto
from typing import TypeVar

from msgspec import Struct

from ..dialects.field_values import tokens
from ..dialects.ids import tag_in
from ..dialects.turns import Turn
from ..stores.base import VALUES_PER_KEY
from .keys import Anchor, Conversation, Key, Lookup, id_key
from .records import Kind, Record, call_positions

T = TypeVar("T")
_NEWEST_TURNS = 4
"""Only their ids are filed: some proxies make up new ids for all turns on every request."""


class Found(dict[Key, Sequence[Record]]):
    """The records under each key that has any, newest first."""

    def __missing__(self, key: Key) -> Sequence[Record]:
        return ()


class Evidence(Enum):
    OWN_ID = auto()
    """A long id that the turn had when it was recorded."""
    INPUT = auto()
    ANCHOR = auto()
    GIVEN_ID = auto()
    """A long id that a proxy or a client gave it later."""
    FORMAT_1_INPUT = auto()
    FORMAT_1_LOOSE = auto()
    """A short id, or the conversation under another system prompt."""


class Match(Struct, frozen=True, gc=False):
    record: Record | None = None
    evidence: Evidence | None = None
    """With no record and `OWN_ID`, the turn is known and has no record of this kind."""
    is_tie: bool = False
    has_twins: bool = False
    is_final: bool = False
    """No record that is written later could be a better choice."""
    vouches_for_id: bool = False
    """Its long id stands for this turn alone, and is not, say, a fixed one in a prompt's example."""
    is_by_id_alone: bool = False
    """What stands around the turn had no part in the choice."""


MatchAt = Callable[[int], Match]
"""Gives the match that the turn at a position already has, or an empty one."""


def no_match(position: int) -> Match:
    return Match()


class _Fit(Struct, gc=False):
    """The records that one kind of evidence leaves, newest first."""

    evidence: Evidence
    records: Sequence[Record]
    is_tie: bool
    may_have_more: bool = False
    """The key's list is full, so older records may have left it."""
    is_by_id_alone: bool = False


def named_by_id(records: Iterable[Record], ids: Sequence[str], kinds: Set[Kind]) -> list[Record]:
    """Those that were made with one of these long ids, of these kinds or by edge 3."""
    return [
        record for record in records if (record.kind in kinds or record.kind is Kind.ISSUED) and _has_id(record, ids)
    ]


def _has_id(record: Record, ids: Sequence[str]) -> bool:
    return bool(record.calls) and (
        record.calls[0].id.endswith(ids[0]) or not call_positions(record).keys().isdisjoint(ids)
    )


def is_enough(records: Sequence[Record], conversation: Conversation, position: int, kinds: Set[Kind]) -> bool:
    """Whether these records, which are under a turn's first long id, make its other keys needless.

    A vendor's long id is random. One that only the client's side has seen may be a proxy's hash of the call.
    """
    own = named_by_id(records, conversation.ids[position], kinds)
    return any(record.kind is Kind.ISSUED for record in own) or (
        Kind.ROUNDS not in kinds and any(record.input == conversation.input(position) for record in own)
    )


def has_current_record(conversation: Conversation, lookup: Lookup, found: Found) -> bool:
    """Whether the turn was recorded under today's keys, so that format 1 can have nothing about it."""
    records = [record for key in (*lookup.by_id, *lookup.by_input) for record in found[key]]
    if lookup.anchor:
        records += [
            each for each in found[lookup.anchor.key] if each.reply == conversation.history.replies[lookup.position]
        ]
    return any(record.input and record.kind is not Kind.REMEDY for record in records)


class Matcher:
    """Finds records of some kinds. Of several that fit, it takes one that `is_preferred`, such as this vendor's own."""

    def __init__(
        self, conversation: Conversation, found: Found, kinds: Set[Kind], is_preferred: Callable[[Record], bool]
    ) -> None:
        self._conversation, self._found, self._kinds, self._is_preferred = conversation, found, kinds, is_preferred
        self._kinds_found = {record.kind for records in found.values() for record in records}

    def match(self, lookups: Sequence[Lookup], earlier: MatchAt = no_match) -> list[Match]:
        """`lookups` are in the order of their turns. `earlier` has the matches of any turns that they leave out."""
        if not self._kinds_found:
            return [Match()] * len(lookups)

        # Forwards, since what an anchor proves depends on the turn that it is in.
        fits: dict[int, list[_Fit]] = {}
        vouched: dict[int, bool] = {}
        for lookup in lookups:
            anchor = lookup.anchor
            is_known = anchor and (
                vouched[anchor.position] if anchor.position in vouched else earlier(anchor.position).vouches_for_id
            )
            fits[lookup.position] = self._fits(lookup, anchor_is_known=bool(is_known))
            vouched[lookup.position] = _vouch_for_id(fits[lookup.position])

        # Backwards, since a record names the one that the turn before it was given. That keeps a conversation on one
        # of several twins, which the vendor's prompt cache and Claude's chain of thinking both need.
        matches: dict[int, Match] = {}
        for position in reversed(fits):
            following = matches.get(position + 1) or earlier(position + 1)
            named = following.record.parent if following.record else 0
            matches[position] = self._choose(position, fits[position], named, vouched[position])
        return [matches[position] for position in fits]

    def _fits(self, lookup: Lookup, *, anchor_is_known: bool) -> list[_Fit]:
        """The strongest evidence first."""
        ids = self._conversation.ids[lookup.position]
        for key in lookup.by_id:
            if own := named_by_id(self._found[key], ids, self._kinds):
                fit = self._by_own_id(lookup.position, [record for record in own if record.kind in self._kinds])
                is_used_again = len(own) > 1 and (fit.is_tie or len(self._found[key]) >= VALUES_PER_KEY)
                if len(self._found[key]) > len(
                    own
                ):  # other turns have been filed under it, and may have pushed some out
                    is_used_again |= not _are_twins([each for each in self._found[key] if each.kind is Kind.ISSUED])
                if not (is_used_again and lookup.by_input):
                    return [fit]

        fits = [_Fit(Evidence.INPUT, self._preferred(self._under(lookup.by_input)), is_tie=False)]
        if lookup.anchor:
            fits.append(self._by_anchor(lookup.position, lookup.anchor, is_known=anchor_is_known))
        if given := self._under(lookup.by_id):
            # Some clients make an id from the call's name and arguments, so that it comes again in other conversations.
            # It shows when the turn has a newer record than the id.
            has_newer = any(fit.records and fit.records[0].stamp > given[0].stamp for fit in fits)
            is_full = any(len(self._found[key]) >= VALUES_PER_KEY - 1 for key in lookup.by_id)  # it takes two places
            fits.insert(len(fits) if has_newer else 0, _Fit(Evidence.GIVEN_ID, given, is_full or not _are_twins(given)))
        return [fit for fit in fits if fit.records] or self._by_format_1_rules(lookup)

    def _under(self, keys: Iterable[Key]) -> list[Record]:
        records = {record.stamp: record for key in keys for record in self._found[key] if record.kind in self._kinds}
        return [records[stamp] for stamp in sorted(records, reverse=True)]

    def _preferred(self, records: Sequence[Record]) -> Sequence[Record]:
        return _narrowed(records, self._is_preferred)

    def _by_own_id(self, position: int, records: Sequence[Record]) -> _Fit:
        records = self._preferred(records)  # there can be one from each side of the proxy
        if len(records) <= 1:
            return _Fit(Evidence.OWN_ID, records, is_tie=False, is_by_id_alone=True)
        # A field or a call came late, or the id was used again.
        conversation = self._conversation
        records = _narrowed(records, lambda record: conversation.is_input_of(record, position))
        records = _narrowed(records, lambda record: record.reply == conversation.history.replies[position])
        # A tag is never used again, so the newest record is the whole turn.
        return _Fit(Evidence.OWN_ID, records, not (_are_twins(records) or tag_in(conversation.ids[position][0])))

    def _by_anchor(self, position: int, anchor: Anchor, *, is_known: bool) -> _Fit:
        history = self._conversation.history
        records, is_full = self._under([anchor.key]), len(self._found[anchor.key]) >= VALUES_PER_KEY
        if not is_known:
            records = [record for record in records if record.prompts_since_anchor == anchor.prompts]
        same_messages = [record for record in records if record.messages_since_anchor == anchor.messages]

        reply = history.replies[position]
        fitting = [record for record in same_messages if record.reply == reply]
        if not fitting and not is_full:
            fitting = [record for record in records if record.reply == reply]
        if not fitting and not is_full and len({record.reply for record in records}) == 1:
            # Only one reply followed the anchor, so this is that one, with its arguments tidied.
            tools = _tools(history.turns[position].turn)
            fitting = [record for record in same_messages if tools and _tools(record) == tools]
        preferred = self._preferred(fitting)
        return _Fit(Evidence.ANCHOR, preferred, not _are_twins(preferred), is_full)

    def _by_format_1_rules(self, lookup: Lookup) -> list[_Fit]:
        """Those keys say less than today's, so a record must be alone under one, or have only twins there."""
        fits = []
        for key in lookup.by_format_1_rules:
            if records := self._preferred(self._under([key])):
                is_loose = key is not lookup.by_format_1_rules[0]
                is_tie = not _are_twins(records) or (is_loose and len(self._found[key]) >= VALUES_PER_KEY)
                fits.append(_Fit(Evidence.FORMAT_1_LOOSE if is_loose else Evidence.FORMAT_1_INPUT, records, is_tie))
        return fits

    def _choose(self, position: int, fits: Sequence[_Fit], named: int, vouches: bool) -> Match:
        if not fits:
            return Match()
        if fits[0].evidence is Evidence.OWN_ID and len(fits[0].records) <= 1:
            only, alone = next(iter(fits[0].records), None), fits[0].is_by_id_alone
            return Match(only, Evidence.OWN_ID, is_final=True, vouches_for_id=True, is_by_id_alone=alone)
        candidates = [(fit, record) for fit in fits for record in fit.records]
        turn = self._conversation.history.turns[position].turn
        pointed_out = [each for each in candidates if each[1].turn_stamp == named]
        if turn.fields and len(candidates) > 1:
            pointed_out = [each for each in candidates if _is_echoed(each[1], turn)] or pointed_out
        sure = pointed_out or [(fit, record) for fit, record in candidates if not fit.is_tie]
        if not sure:
            return Match(is_tie=True)
        fit, record = sure[0] if len(sure) == 1 else _narrowed(sure, lambda each: self._is_preferred(each[1]))[0]
        has_twins = len(fit.records) > 1 or fit.may_have_more
        is_final = fit.evidence is Evidence.OWN_ID or record.turn_stamp == named
        return Match(record, fit.evidence, False, has_twins, is_final, vouches)

    def about_turn(self, lookup: Lookup, kind: Kind) -> list[Record]:
        """Any records of another kind that are about this reply. Their own content tells whether they apply."""
        if kind not in self._kinds_found:
            return []
        reply = self._conversation.history.replies[lookup.position]
        by_anchor = lookup.anchor.key if lookup.anchor else None
        return [
            record
            for key in lookup.all_keys()
            for record in self._found[key]
            if record.kind is kind and (key is not by_anchor or record.reply == reply)
        ]


def _narrowed(items: Sequence[T], test: Callable[[T], bool]) -> Sequence[T]:
    """The items that pass, or all of them if none does."""
    return [item for item in items if test(item)] or items if len(items) > 1 else items


def _are_twins(records: Sequence[Record]) -> bool:
    """Or about one turn."""
    return len(records) < 2 or all(
        records[0].is_twin_of(other) or records[0].turn_stamp == other.turn_stamp for other in records[1:]
    )


def _vouch_for_id(fits: Sequence[_Fit]) -> bool:
    """Whether the turn has a record, and its id leads to no other."""
    if not fits or fits[0].evidence is Evidence.OWN_ID:
        return bool(fits)
    everything = [
        record for fit in fits if fit is fits[0] or fit.evidence is Evidence.GIVEN_ID for record in fit.records
    ]
    return not fits[0].is_tie and _are_twins(everything)


def _tools(turn: Turn | Record) -> list[str]:
    return [call.name.lower() for call in turn.calls]


def _is_echoed(record: Record, turn: Turn) -> bool:
    """Whether the turn came back with a value of this record."""
    values, signed = [field.value for field in turn.fields if field.value], set().union(*map(tokens, turn.fields))
    return any(field.value in values or signed & tokens(field) for field in record.fields)


def ids_to_file(
    conversation: Conversation, lookups: Sequence[Lookup], found: Found, matches: Sequence[Match]
) -> list[tuple[Record, list[Key]]]:
    """The long ids that a proxy or a client gave to known turns, and that do not lead to their records yet."""
    additions, count = [], len(conversation.ids)
    for lookup, match in zip(lookups[-_NEWEST_TURNS:], matches[-_NEWEST_TURNS:], strict=True):
        ids, record = conversation.ids[lookup.position], match.record
        if not ids or not record or match.evidence is Evidence.OWN_ID or lookup.position < count - _NEWEST_TURNS:
            continue
        filed = [each for each in found[lookup.by_id[0]] if each.kind is record.kind]
        # If a new turn comes with an id that another has, filing it again shows that the id proves nothing.
        is_used_again = lookup.position == count - 1 and _are_twins(filed) and not _are_twins([record, *filed])
        if not filed or is_used_again:
            additions.append((record, [id_key(each) for each in dict.fromkeys(ids)]))
    return additions
