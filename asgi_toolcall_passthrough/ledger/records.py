"""What is stored about a turn. The JSON names and the numbers here are part of the store's format."""

import threading
import time
from collections.abc import Mapping
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache, cached
from msgspec import Struct, field

from ..dialects.ids import long_id
from ..dialects.turns import Call, Field
from .origins import Origin


class Kind(IntEnum):
    ISSUED = 0
    """Seen at edge 3, and restored at edge 2."""
    SHOWN = 1
    """Seen at edge 4 for want of a tapped call. Restored at edge 1, and at edge 2 for the same family."""
    ADDED = 2
    """Names the fields that edge 4 gave the client."""
    REMEDY = 3
    """The fields with which the vendor took a turn that it had refused."""
    ROUNDS = 4
    """The gateway loop's rounds that the client did not see."""
    PASSED_ON = 5
    """What the client was shown of a tapped reply, if the `ISSUED` record does not say. Restored at edge 1."""


class Format1Input(NamedTuple):
    """What came before a turn, as format 1 digests it: without the assistant's text, and with the prompt's dates."""

    conversation: bytes
    system: bytes


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    kind: Kind
    stamp: int
    """When it was made, in nanoseconds. It also names the record."""
    origin: Origin
    dialect: str
    format_1_input: Format1Input = field(name="setting")
    """Only a record of format 1 needs it."""
    calls: tuple[Call, ...]
    fields: tuple[Field, ...]
    parent: int = 0
    """The stamp of the record that the turn before it was given."""
    after_remedy: bool = False
    """Its request needed a remedy, so earlier turns may have gained a record."""
    subject: bytes = b""
    """For a remedy, a digest of the fields that were refused."""
    thinking_off: bool = False
    new_ids: dict[str, str] = {}
    """For a remedy, the call ids that the vendor took in place of the turn's own."""
    reverts: int = 0
    """How many times its conversation has had to do without our additions."""
    shown_on: Origin | None = None
    """For `ISSUED`, the route on which the client was shown all of it."""
    issued_as: int = 0
    """For `PASSED_ON`, the stamp of the `ISSUED` record."""
    model: str = ""
    """For `SHOWN`, the model that the reply named."""
    reported_loss: bytes = b""
    """Names an earlier turn whose lost state has been reported, so that no other worker reports it again."""

    # Digests, which `keys.py` explains. A record of format 1 has none.
    reply: bytes = b""
    input: bytes = b""
    messages_since_anchor: bytes = b""
    prompts_since_anchor: bytes = b""
    caller: bytes = b""

    @property
    def turn_stamp(self) -> int:
        """What the next turn's `parent` calls it, on either side of the proxy."""
        return self.issued_as or self.stamp

    def is_twin_of(self, other: "Record") -> bool:
        """Twins are the same reply to the same input."""
        if not self.input:
            return self.format_1_input == other.format_1_input
        return self.input == other.input and self.reply == other.reply


def call_positions(record: Record) -> Mapping[str, int]:
    """Where each of its calls stands, by long id."""
    return _wide_call_positions(record) if len(record.calls) > 8 else _call_positions(record)


def _call_positions(record: Record) -> Mapping[str, int]:
    return {found: position for position, call in enumerate(record.calls) if (found := long_id(call.id, call.name))}


# A client can split a wide reply into a turn for each call, and each of those turns asks.
_wide_call_positions = cached(LRUCache(4), key=attrgetter("stamp"), lock=threading.Lock())(_call_positions)


_last_stamp = 0


def new_stamp() -> int:
    """The time, but never the same twice: some clocks tick in milliseconds. One is left free for a correction."""
    global _last_stamp
    _last_stamp = stamp = max(time.time_ns(), _last_stamp + 2)
    return stamp
