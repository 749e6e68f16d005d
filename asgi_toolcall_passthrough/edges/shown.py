"""Record what the client is shown. Edge 1 may restore that much and no more.

For a call that no tap saw, it is the only record. For a tapped call, a second record for every reply would double
the writes. So we remember a route's habit. Unless its last reply hid a field, edge 3's record says that the client is
shown all of them, and we write here only if that turns out to be untrue.
"""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec.structs import replace
from xxhash import xxh3_64

from ..dialects.turns import Turn, fields_beyond
from ..events import EventKind
from ..ledger.keys import Key, NewRecord, id_key
from ..ledger.records import Kind, Record, call_positions
from ..ledger.steps import long_ids, reply_digest
from ..wire.codings import Decompress
from .driver import ModelCall
from .recording import Recording


class _Habit(Enum):
    HIDES_FIELDS = auto()
    SHOWS_ALL_FIELDS = auto()
    RELAYS_BYTES = auto()
    """Then a hash of the reply is check enough."""


def _habit_of(call: ModelCall) -> _Habit:
    habit: _Habit | None = call.context.worker.cache.get((_Habit, call.origin))
    return habit or _Habit.SHOWS_ALL_FIELDS


def expect_habit(call: ModelCall) -> None:
    """Call it before each call of the app. A proxy that has refused fields is not to be given any more."""
    is_expected = _habit_of(call) is not _Habit.HIDES_FIELDS and not call.needs_remedies
    call.context.shows_all_on = call.origin if is_expected else None


class ShownRecording:
    """Made at the reply's first bytes. `feed` each chunk, and `save` if it says so before the client has that chunk."""

    def __init__(self, call: ModelCall, decompress: Decompress | None) -> None:
        context = self._context = call.context
        self.added: set[tuple[str, int | None]] = set()
        """The slots of the fields that edge 4 gave the client."""
        self._call, self._hash = call, xxh3_64()
        self._habit = _habit_of(call)
        self._recording: Recording | None = None
        if context.needs_fallback or (self._habit is not _Habit.RELAYS_BYTES and self._may_have_fields()):
            self._recording = Recording(call, decompress, self._record, edits=False)
        self.feed = self._feed if self._recording else self._hash.update

    def _may_have_fields(self) -> bool:
        context = self._context
        return context.records.has_marker(Kind.ISSUED) or any(each.has_fields() for each in context.vendor_replies())

    def _feed(self, chunk: bytes) -> bool | None:
        assert self._recording is not None
        self._hash.update(chunk)
        self._recording.feed(chunk)
        return self._recording.reader.has_news

    async def save(self) -> None:
        if recording := self._recording:
            if not self._context.needs_fallback:  # then edge 3 has met any refusal or fault, and dealt with it
                recording.reader.refusal = b""
            await recording.save()

    async def finish(self) -> None:
        context, recording = self._context, self._recording
        if recording:
            await recording.finish()
        if context.needs_fallback and not (recording and recording.reader.fault):
            context.report(EventKind.UPSTREAM_NOT_SEEN, 1, self._call.history.dialect.name)
        await self.settle()

    async def settle(self) -> None:
        """The client has had all that it will get."""
        replies = self._context.vendor_replies()
        if replies and self._hash.intdigest() == replies[-1].digest_of_output():
            self._learn(_Habit.RELAYS_BYTES)
            relayed = [reply_digest(turn) for turn in replies[-1].recorded.values()]
            self._context.issued = [each for each in self._context.issued if each.record.reply not in relayed]
        elif self._habit is _Habit.RELAYS_BYTES:
            self._learn(_Habit.SHOWS_ALL_FIELDS)
        await correct_records(self._call)

    async def _record(self, turns: Sequence[Turn], model: str) -> None:
        context = self._context
        if context.needs_fallback:
            await self._call.record(turns, model)
        elif turns:
            issued, passed_on = [each.record for each in context.issued], []
            for turn in turns:
                shown = replace(turn, fields=tuple(field for field in turn.fields if field.slot not in self.added))
                passed_on += self._compare(shown, issued)
            await correct_records(self._call, passed_on)
            await context.records.add_keys([new for turn in turns for new in _proxys_ids(turn, issued)])

    def _compare(self, shown: Turn, issued: Sequence[Record]) -> list[NewRecord]:
        """The record that this turn needs, if any."""
        context, dialect = self._context, self._call.history.dialect.name
        reply = reply_digest(shown)
        source = next((each for each in reversed(issued) if each.reply == reply), None)
        is_same = source and source.calls == shown.calls and source.dialect == dialect
        shows_all = source and is_same and not fields_beyond(shown.fields, source.fields)
        if any(each.fields for each in issued) and not (shows_all and self._habit is _Habit.RELAYS_BYTES):
            self._learn(_Habit.SHOWS_ALL_FIELDS if shows_all else _Habit.HIDES_FIELDS)
        if source and shows_all and source.shown_on:
            context.issued = [each for each in context.issued if each.record.reply != reply]
            return []
        if not shown.fields or self._call.needs_remedies or (source and source.reverts):
            return []
        more = {"issued_as": source.stamp, "parent": source.parent} if source else {}
        return [self._call.new_record(Kind.PASSED_ON, shown, **more)]

    def _learn(self, habit: _Habit) -> None:
        if habit is not self._habit:
            self._habit = habit
            self._context.worker.cache.put((_Habit, self._call.origin), habit, 500 + len(self._call.origin.family))


async def correct_records(call: ModelCall, then: Sequence[NewRecord] = ()) -> None:
    """Overrule the records that say that the client was shown what it was not, and then store some others."""
    context = call.context
    untrue = [each for each in context.issued if each.record.shown_on and each.record.fields]
    if not (untrue or then):
        return
    context.issued = [each for each in context.issued if each not in untrue]
    blank = {"kind": Kind.PASSED_ON, "origin": call.origin, "fields": (), "shown_on": None}
    # Just after the record that it overrules, and before any that says what the client was shown instead.
    corrections = [
        NewRecord(replace(each.record, stamp=each.record.stamp + 1, issued_as=each.record.stamp, **blank), each.keys)
        for each in untrue
    ]
    await context.records.save([*corrections, *then], Kind.SHOWN if then else None)


def _proxys_ids(shown: Turn, issued: Sequence[Record]) -> list[tuple[Record, list[Key]]]:
    """If the proxy gave a turn long ids in place of the vendor's, those must find its record too."""
    reply = reply_digest(shown)
    record = next((each for each in reversed(issued) if each.reply == reply), None)
    if record is None or not (ids := long_ids(shown)) or any(own in ids[0] for own in call_positions(record)):
        return []
    return [(record, [id_key(each) for each in ids])]
