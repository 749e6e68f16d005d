"""The keys that lead to a turn's record.

    a long id    of any of its calls. A tag is one.
    its anchor   the last long id before it, and the replies since
    its input    all that came before it, with its reply

A change to what a key is made of hides the records that users have stored.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ..dialects.ids import tag_in
from ..dialects.turns import Turn
from . import format_1
from .history import History
from .origins import Origin
from .records import Format1Input, Kind, Record, new_stamp
from .steps import digest, long_ids, reply_digest

Key = tuple[object, ...]

_ANCHOR_REACH = 256
"""How many turns back an anchor can be."""
_NO_FORMAT_1_INPUT = Format1Input(b"", b"")


class Anchor(Struct, frozen=True, gc=False):
    position: int
    """Of the turn that has the id."""
    key: Key
    messages: bytes
    """A digest of the messages and results since that turn."""
    prompts: bytes
    """A digest of the system prompt, and of the user's messages since that turn."""


class Lookup(Struct, gc=False):
    """Where to look for the records of the turn at this position."""

    position: int
    by_id: Sequence[Key]
    anchor: Anchor | None = None
    by_input: Sequence[Key] = ()
    by_format_1_rules: Sequence[Key] = ()
    """Only for a turn that may be older than today's keys."""

    def all_keys(self) -> list[Key]:
        by_anchor = [self.anchor.key] if self.anchor else []
        return [*self.by_id, *by_anchor, *self.by_input, *self.by_format_1_rules]


class NewRecord(Struct, gc=False):
    record: Record
    keys: list[Key]
    """Those that lookups use come first."""


def id_key(long_id: str) -> Key:
    return "call", long_id


def id_keys(ids: Sequence[str]) -> tuple[Key, ...]:
    """Any one id finds the turn, so two are enough to look for. The last is the client's, if that differs."""
    return (id_key(ids[0]), id_key(ids[-1])) if len(ids) > 1 else tuple(map(id_key, ids))


def reply_id_key(reply_id: str) -> Key:
    return "reply", reply_id


class Conversation:
    """Gives the keys of a history's turns. The position after the last turn is that of the reply."""

    def __init__(self, history: History, ids: list[tuple[str, ...]], caller: bytes = b"") -> None:
        """`ids`: the long ids of each turn. `caller`: for records that are not for everyone in a tenant."""
        self.history, self.ids, self._caller = history, ids, caller

    def lookup(self, position: int) -> Lookup:
        ids, turn = self.ids[position], self.history.turns[position].turn
        if ids and tag_in(ids[0]):  # we issued it, so no other key can know better
            return Lookup(position, id_keys(ids))
        by_id = id_keys(ids)
        if turn.calls and (call := turn.calls[0]).id in ids:
            by_id += (("id", call.id, call.name),)  # format 1
        by_input = self._input_keys(position, self.history.replies[position])
        return Lookup(position, by_id, self._anchor(position), by_input)

    def new_record(self, kind: Kind, position: int, turn: Turn, origin: Origin, **more: Any) -> NewRecord:
        ids = self.ids[position] if position < len(self.ids) else long_ids(turn)
        reply, anchor = reply_digest(turn), self._anchor(position)
        record = Record(
            kind,
            new_stamp(),
            origin,
            self.history.dialect.name,
            _NO_FORMAT_1_INPUT,
            turn.calls,
            turn.fields,
            reply=reply,
            input=self.input(position),
            messages_since_anchor=anchor.messages if anchor else b"",
            prompts_since_anchor=anchor.prompts if anchor else b"",
            caller=self._caller,
            **more,
        )
        keys = Lookup(position, id_keys(ids), anchor, self._input_keys(position, reply)).all_keys()
        return NewRecord(record, list(dict.fromkeys([*keys, *map(id_key, ids[1:-1])])))

    def input(self, position: int) -> bytes:
        return digest((self.history.opening.undated, self.history.inputs[position]))

    def is_input_of(self, record: Record, position: int) -> bool:
        """Whether the record was made in the very conversation that comes before this turn."""
        if record.input:
            return record.input == self.input(position)
        return record.format_1_input == format_1.input_of(self.history, position)

    def format_1_keys(self, position: int) -> tuple[Key, ...]:
        return format_1.content_keys(self.history, position, self.ids[position])

    def _input_keys(self, position: int, reply: bytes) -> tuple[Key, ...]:
        key = ("input", self.input(position), reply)
        # Everyone may ask the same question, and push a caller's own record out of the shared key's list.
        return (key, (*key, self._caller)) if self._caller else (key,)

    def _anchor(self, position: int) -> Anchor | None:
        start = max(0, position - _ANCHOR_REACH)
        if not position or not (self.ids[position - 1] or any(self.ids[start:position])):
            return None
        at = position - 1
        while not self.ids[at]:
            at -= 1
        since = self.history.steps[at + 1 : position + 1]
        return Anchor(
            at,
            ("anchor", self.ids[at][-1], digest(self.history.replies[at + 1 : position])),
            digest([step.messages for step in since]),
            digest([self.history.opening.undated, *[step.prompts for step in since]]),
        )
