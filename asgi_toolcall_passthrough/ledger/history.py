"""A request's history: the system prompt that opens it, its steps, and a digest of what comes before each turn."""

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import NamedTuple

from cachetools import LRUCache, cached
from msgspec import Raw, Struct
from xxhash import xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.turns import content_pieces
from ..wire.document import Document
from .dates import without_dates
from .steps import Place, Step, digest, read_entry, read_steps


class TooMuch(Exception):
    """A history is over the allowance. Next to nothing of it has been read."""


class Allowance(NamedTuple):
    """How much of a history may be read, and how many entries it may have in all."""

    entries: int
    bytes: float
    total_entries: int

    def check(self, *, entries: int = 0, size: int = 0, total_entries: int = 0) -> None:
        if entries > self.entries or size > self.bytes or total_entries > self.total_entries:
            raise TooMuch


class Opening(Struct, frozen=True):
    """The system prompt that opens a history."""

    entry_count: int
    exact: bytes
    """A digest of it."""
    undated: bytes
    """A digest of it without its dates and times of day."""


def opening_pieces(dialect: Dialect, document: Document, raws: Sequence[Raw]) -> tuple[list[bytes], int]:
    """What the opening system prompt says, and how many entries it takes."""
    pieces, count = content_pieces(document.view.system), 0
    for raw in raws:
        entry = read_entry(dialect, raw)
        if entry.role is not Role.SYSTEM:
            break
        pieces += entry.content
        count += 1
    return pieces, count


def read_opening(dialect: Dialect, document: Document, raws: Sequence[Raw], seed: int) -> Opening:
    pieces, count = opening_pieces(dialect, document, raws)
    exact = digest(pieces, seed)
    return Opening(count, exact, _undated(exact, pieces, seed) if pieces else exact)


@cached(LRUCache(1024), key=lambda exact, *_: exact, lock=threading.Lock())
def _undated(exact: bytes, pieces: Sequence[bytes], seed: int) -> bytes:
    return digest([without_dates(piece) for piece in pieces], seed)


class History:
    """A request that has been read to its end. A turn's *position* counts from 0, and the reply's comes last.

    The first step has no turn. So `steps[position]` holds what comes just before the turn at that position.
    """

    def __init__(
        self,
        dialect: Dialect,
        document: Document,
        opening: Opening,
        start: int,
        steps: list[Step],
        seed: int,
        first_inputs: Sequence[bytes] = (),
    ) -> None:
        """`start` is the offset of the first step. `first_inputs` are those of `inputs` that are known already."""
        self.dialect, self.document, self.opening, self.steps, self.seed = dialect, document, opening, steps, seed
        self.turns = turns = steps[1:]
        self.offsets = list(accumulate([step.size for step in steps], initial=start))
        """Of each step, and of the end."""
        self.replies = [step.reply for step in turns]
        self.long_ids = [step.long_ids for step in turns]
        self.continues = continued_by(document)
        self.inputs = self._digest_inputs(first_inputs)
        """For each position, a digest of all that comes before it, but for the opening."""
        self.format_1_inputs: list[tuple[bytes, bytes]] = []
        """The same as store format 1 has it, as far as `format_1.py` has been asked for it."""

    def _digest_inputs(self, known: Sequence[bytes]) -> list[bytes]:
        seed = self.seed
        inputs = list(known) or [xxh3_128_digest(self.continues + self.steps[0].messages, seed)]
        last = inputs[-1]
        for step in islice(self.steps, len(inputs), None):
            last = xxh3_128_digest(xxh3_128_digest(last + step.reply + step.turn.text, seed) + step.messages, seed)
            inputs.append(last)
        return inputs

    @cached_property
    def has_fields(self) -> bool:
        return any(step.turn.fields for step in self.turns)

    @cached_property
    def call_ids(self) -> set[str]:
        """As the vendor knows them, without their tags."""
        return {call_id for step in self.turns for call_id in step.untagged_ids}

    def is_same_conversation(self, other: "History") -> bool:
        """In any two APIs, and whatever their system messages."""
        return self is other or self._checksum == other._checksum

    @cached_property
    def _checksum(self) -> tuple[bytes, int]:
        return self.continues, sum([step.checksum for step in self.steps])

    def after_last_user_message(self) -> int:
        """The first position that no user message follows."""
        for position in range(len(self.turns), 0, -1):
            if self.steps[position].user_words is not None:
                return position
        return 0

    @cached_property
    def last_words(self) -> bytes:
        """How the last user message starts."""
        return self.steps[self.after_last_user_message()].user_words or b""

    def entry_ranges(self) -> list[range]:
        """For each turn, which of the document's entries it is."""
        firsts = accumulate([step.entry_count for step in self.steps], initial=self.opening.entry_count)
        return [range(at, at + step.place.count) for at, step in zip(islice(firsts, 1, None), self.turns, strict=False)]

    def text_at(self, position: int, place: Place) -> bytes:
        """The bytes at a place in the step of this turn. The first step is that of position -1."""
        offset = self.offsets[position + 1]
        return self.document.text[offset + place.start : offset + place.stop]


def continued_by(document: Document) -> bytes:
    """The name of the earlier history that the vendor keeps, if any."""
    return str(document.view.continues).encode()


def seed_for(tenant: bytes) -> int:
    return int.from_bytes(tenant[:8])


def read_first_steps(
    dialect: Dialect, document: Document, raws: Sequence[Raw], ends: Sequence[int], seed: int
) -> tuple[Opening, int, list[Step]]:
    """Read entries from the first one on. Returns the opening, the offset of the first step, and the steps."""
    opening = read_opening(dialect, document, raws, seed)
    count = opening.entry_count
    start = ends[count - 1] if count else document.start
    return opening, start, read_steps(dialect, raws[count:], start, ends[count:], seed)


def read_whole(
    dialect: Dialect, document: Document, seed: int, allowance: Allowance
) -> tuple[Opening, int, list[Step]]:
    allowance.check(size=len(document.text))
    allowance.check(entries=len(document.entries))
    return read_first_steps(dialect, document, document.entries, document.locate(), seed)
