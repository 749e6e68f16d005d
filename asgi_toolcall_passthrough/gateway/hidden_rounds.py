"""Remember the rounds that the client did not see, and put them back into its later requests."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from ..dialects.base import Dialect, Role
from ..dialects.field_values import is_readable, tokens
from ..dialects.turns import Field, Turn
from ..edges.context import RequestContext
from ..ledger.fields import chain_marks
from ..ledger.history import History
from ..ledger.keys import Conversation, Key, Lookup, reply_id_key
from ..ledger.matching import Evidence, Found, Match, Matcher, ids_to_file, is_enough
from ..ledger.origins import Origin
from ..ledger.records import Kind, Record
from ..wire.values import UNREADABLE, Object, encode, parse
from .apis.base import LoopApi
from .calls import ToolCall
from .tools import Outcome

_ROUNDS = frozenset({Kind.ROUNDS})
_ANYWHERE = Origin("", "")
_UNAVAILABLE = Outcome("This call was made, but its result is unavailable.")


class Detail(Enum):
    """How much of the hidden rounds goes back."""

    WHOLE = auto()
    SHORT_RESULTS = auto()
    CALLS = auto()
    NONE = auto()


class _Expanded(NamedTuple):
    """One turn of the client's history, as the model should see it."""

    entries: list[Any]
    pending: list[Object]
    """Our results for the calls of the last entry. They go among the client's own."""
    last_parts: list[Object]


def read_turns(dialect: Dialect, entries: Sequence[Object], *, joined: bool = False) -> list[Turn]:
    groups = [parts for role, parts in map(dialect.read_entry, entries) if role is Role.ASSISTANT]
    return [dialect.read_turn(parts) for parts in ([[p for parts in groups for p in parts]] if joined else groups)]


def thinking_marks(dialect: Dialect, entries: Sequence[Object]) -> frozenset[int]:
    return chain_marks(field for turn in read_turns(dialect, entries) for field in turn.fields)


class HiddenRounds:
    def __init__(self, context: RequestContext, history: History, api: LoopApi, caller: bytes) -> None:
        self.our_thinking: set[int] = set()
        self.has_put_back = False
        self.detail = Detail.WHOLE
        self._records, self._history, self._api, self._caller = context.records, history, api, caller
        self._conversation = Conversation(history, history.long_ids, caller)
        self._proven: set[int] = set()
        """The stamps of other callers' records that a long id shows to be this conversation's."""

    async def remember(
        self, shown: list[Object], hidden: list[Object], last: list[Object], pending: list[Object], ids: Any
    ) -> None:
        """`hidden`: the entries before the last round. `last`: its parts. `pending`: results for our calls in it.

        A reply that hid nothing is stored too, so that it is not taken for a like one that did.
        """
        history = self._history
        (turn,) = read_turns(history.dialect, self._api.entries_of(shown), joined=True)
        rounds: Object = {"hidden": hidden, "last": last if hidden or pending else [], "pending": pending}
        rounds |= {"showed_thinking": bool(chain_marks(turn.fields)), "last_id": ids and ids[1]}
        turn = replace(turn, fields=(Field("rounds", rounds),))
        new = self._conversation.new_record(Kind.ROUNDS, len(history.turns), turn, _ANYWHERE)
        if ids:
            new.keys[:0] = [_key_of(name) for name in (ids[0], history.document.view.conversation) if name]
        await self._records.save([new])

    async def continued(self, name: Any) -> Object | None:
        """The rounds behind the reply, or the conversation, that the request names instead of repeating it."""
        key = _key_of(name)
        records = (await self._records.read([key]))[key]
        return records[0].fields[0].value if records else None

    async def entries(self) -> list[Any] | None:
        """The history as the model should see it, or None if that is how it stands."""
        history, api, document = self._history, self._api, self._history.document
        self.has_put_back = False
        if not history.turns:
            return None
        matches = [Match()] * len(history.turns) if self.detail is Detail.NONE else await self._match()
        mark = api.native_id_prefix.encode()
        shows_native_calls = bool(mark) and mark in document.body
        if not shows_native_calls and not any(map(self._hid_something, matches)):
            return None
        entries: list[Any] = list(document.entries)
        ranges = history.entry_ranges()
        ends = [*(each.start for each in ranges[1:]), len(entries)]
        is_changed = False
        for placed, match, span, end in reversed(list(zip(history.turns, matches, ranges, ends, strict=True))):
            start, stop = span.start, span.stop
            own = entries[start:stop]
            if self._hid_something(match) or (shows_native_calls and any(mark in bytes(entry) for entry in own)):
                try:
                    if expanded := self._expand(placed.turn, api.parts_of([parse(entry) for entry in own]), match):
                        entries[start:end], is_changed = self._joined(expanded, entries[stop:end]), True
                except UNREADABLE:  # judging a malformed turn is the vendor's job
                    continue
        return entries if is_changed else None

    async def _match(self) -> list[Match]:
        conversation, positions = self._conversation, range(len(self._history.turns))
        lookups, found = await self._records.look_up(conversation, positions, _ROUNDS, trusts_cache=True)
        matches = Matcher(conversation, found, _ROUNDS, self._is_callers).match(lookups)
        self._proven = {
            match.record.stamp
            for lookup, match in zip(lookups, matches, strict=True)
            if match.evidence is Evidence.OWN_ID and match.record and not self._is_callers(match.record)
            if self._id_proves(lookup, found, match.record)
        }
        sure = [match if self._may_show_results(match) else Match() for match in matches]
        await self._records.add_keys(ids_to_file(conversation, lookups, found, sure))
        return matches

    def _id_proves(self, lookup: Lookup, found: Found, record: Record) -> bool:
        """The vendor's own id does. A proxy may make its ids from the call, so with those the input must agree too."""
        is_vendors = is_enough(found[lookup.by_id[0]], self._conversation, lookup.position, _ROUNDS)
        return is_vendors or record.input == self._conversation.input(lookup.position)

    def _is_callers(self, record: Record) -> bool:
        return record.caller == self._caller

    def _may_show_results(self, match: Match) -> bool:
        """A tool's result depends on who asked and when, so twins' results are not interchangeable."""
        record, evidence = match.record, match.evidence
        if record is None or match.has_twins:
            return False
        if not record.caller:  # format 1
            return evidence is not Evidence.FORMAT_1_LOOSE
        return self._is_callers(record) or record.stamp in self._proven

    def _hid_something(self, match: Match) -> bool:
        if match.record is None or match.record.dialect != self._history.dialect.name:
            return False
        rounds = match.record.fields[0].value
        return bool(rounds["hidden"] or rounds["pending"])

    def _expand(self, turn: Turn, echo: list[Object], match: Match) -> _Expanded | None:
        if match.record is None or not self._hid_something(match):
            return self._unshow(echo)
        if self.detail is Detail.CALLS or not self._may_show_results(match):
            return self._with_calls_only(echo, match.record)
        rounds = match.record.fields[0].value
        if self.detail is Detail.SHORT_RESULTS:
            rounds = rounds | {key: list(map(self._api.shortened, rounds[key])) for key in ("hidden", "pending")}
        return self._put_back(turn, echo, rounds) or self._unshow(echo)

    def _put_back(self, turn: Turn, echo: list[Object], rounds: Object) -> _Expanded | None:
        api, dialect = self._api, self._history.dialect
        answered = {api.answers(result) for result in rounds["pending"]}
        theirs = [at for at, call in api.open_calls(rounds["last"]).items() if call.id not in answered]
        # The client's own calls stand as it sends them: it may have renamed or edited them.
        echoed = [echo[at] for at in api.open_calls(echo)]
        if len(echoed) != len(theirs):
            return None
        as_echoed = dict(zip(theirs, echoed, strict=True))
        last = [as_echoed.get(at, part) for at, part in enumerate(rounds["last"])]
        if last and echo:
            last[-1] = api.with_cache_marker(last[-1], echo[-1])
        entries = [*rounds["hidden"], *api.entries_of(last)]
        kept = chain_marks(turn.fields)
        # The ledger restores vendor fields, and only for their own vendor. But it adds no thinking to a request that
        # has some, so thinking stays, unless the client took out what it was shown.
        keeps_thinking = bool(kept) or not rounds["showed_thinking"]
        self.our_thinking |= thinking_marks(dialect, entries) - kept if keeps_thinking else set()
        entries = [each for entry in entries for each in _without_fields(dialect, entry, keeps_thinking)]
        self.has_put_back = True
        return _Expanded(entries, rounds["pending"], last)

    def _with_calls_only(self, echo: list[Object], record: Record) -> _Expanded:
        """For rounds that may be someone else's, or were refused. A model that does not see its calls repeats them.

        All that came after the first result can repeat that result. So the model's words stay out, and so do the
        arguments of later calls. New ids keep the ledger from restoring the reasoning.
        """
        api, rounds = self._api, record.fields[0].value
        shown = self._unshow(echo) or _Expanded(api.entries_of(echo), [], echo)
        in_echo = {call.name for entry in shown.entries for call in api.calls_in(entry)}
        entries: list[Any] = []
        for number, calls in enumerate(_calls_by_round(api, rounds)):
            made = [
                ToolCall(_new_id(self._caller, call.id, number, position), call.name, {} if number else call.parsed())
                for position, call in enumerate(calls)
                if call.name not in in_echo
            ]
            if made:
                results = [api.result(call.id, _UNAVAILABLE) for call in made]
                entries += [*api.entries_for_calls(made), *api.with_results(results, [], [call.id for call in made])]
        self.has_put_back = True
        return shown._replace(entries=entries + shown.entries)

    def _unshow(self, echo: list[Object]) -> _Expanded | None:
        """Turn the native calls that we showed back into calls and results, with no record."""
        api = self._api
        entries: list[Any] = []
        parts: list[Object] = []
        results: list[Object] = []
        for part in echo:
            call, result = api.unshow(part) or (None, None)
            if results and not (call or result):
                entries += self._joined(_Expanded(api.entries_of(parts), results, parts), [])
                parts, results = [], []
            parts += [call] if call else [] if result else [part]
            results += [result] if result else []
        return _Expanded(entries + api.entries_of(parts), results, parts) if entries or results else None

    def _joined(self, turn: _Expanded, following: list[Any]) -> list[Any]:
        if not turn.pending:
            return turn.entries + following
        order = self._api.call_ids(turn.last_parts)
        return turn.entries + self._api.with_results(turn.pending, [parse(entry) for entry in following], order)


def _key_of(name: Any) -> Key:
    return reply_id_key(str(name.get("id") if isinstance(name, dict) else name))


def _new_id(*ingredients: object) -> str:
    """The same on every request, so that the vendor's prompt cache holds."""
    return "call_" + xxh3_128_hexdigest(repr(ingredients).encode())[:24]


def _calls_by_round(api: LoopApi, rounds: Object) -> list[list[ToolCall]]:
    """The calls of our tools."""
    by_round: list[list[ToolCall]] = [[]]
    for entry in rounds["hidden"]:
        calls = api.calls_in(entry)
        by_round[-1] += calls
        if by_round[-1] and not calls:
            by_round.append([])
    answered = {api.answers(result) for result in rounds["pending"]}
    by_round[-1] += [call for call in map(api.call_of, rounds["last"]) if call and call.id in answered]
    return by_round


def _without_fields(dialect: Dialect, entry: Object, keeps_thinking: bool) -> list[Any]:
    def stays(field: Field) -> bool:
        if field.chained:
            return keeps_thinking
        return not (dialect.adopt(field) or (field.call is None and (is_readable(field) or tokens(field))))

    for turn in read_turns(dialect, [entry]):
        kept = list(filter(stays, turn.fields))
        if len(kept) < len(turn.fields):
            return [Raw(bytes(each)) for each in dialect.write_turn([Raw(encode(entry))], turn, kept)]
    return [entry]
