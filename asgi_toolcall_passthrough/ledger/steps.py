"""Read a history's entries into steps. A *step* is a turn, and the messages and results that follow it.

What a step holds does not depend on where it stands, so it stays true when a client edits the rest of the history.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, Struct, field
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.ids import long_id, tag_in, without_tag
from ..dialects.turns import Turn
from ..wire.values import UNREADABLE, elements, parse
from .dates import without_dates

_SEPARATOR = b"\xff"  # not in UTF-8
NO_TURN = Turn((), b"", ())
"""Stands in the step that holds the messages before a history's first turn."""


def digest(pieces: Sequence[bytes], seed: int = 0) -> bytes:
    return xxh3_128_digest(_SEPARATOR.join(pieces), seed)


def reply_digest(turn: Turn) -> bytes:
    """What a turn says, whatever its ids. Clients change the case of a name, and proxies drop the text beside calls."""
    return digest([call.name.lower().encode() + call.arguments for call in turn.calls]) if turn.calls else turn.text


def long_ids(turn: Turn) -> tuple[str, ...]:
    return tuple([found for call in turn.calls if (found := long_id(call.id, call.name))])


class Entry(Struct, gc=False):
    """One entry, or the several that make one turn."""

    role: Role
    content: list[Any]
    tagged_ids: list[str] = field(default_factory=list)
    count: int = 1
    turn: Turn = NO_TURN


class Place(Struct, frozen=True, gc=False):
    """Where the entries of a turn or a result stand, in bytes from the start of their step."""

    start: int
    stop: int
    count: int
    tagged_ids: tuple[str, ...]


_NOWHERE = Place(0, 0, 0, ())


def entries_of(text: bytes, place: Place) -> list[Raw]:
    """`text` is what stands at that place."""
    return [Raw(text)] if place.count == 1 else elements(b"[%s]" % text)


class Step(Struct, frozen=True, eq=False, gc=False):
    turn: Turn
    place: Place
    reply: bytes
    """The turn's `reply_digest`."""
    long_ids: tuple[str, ...]
    untagged_ids: tuple[str, ...]
    size: int
    """In bytes, with the comma before it."""
    entry_count: int
    results: tuple[Place, ...]
    messages: bytes
    """A digest of the entries after the turn."""
    prompts: bytes
    """The same, without tools' results."""
    checksum: int
    """Of what a proxy has no reason to change: all but system messages and the assistant's text. Steps' add up."""
    user_words: bytes | None
    """How its last user message starts, if it has one."""


def read_entry(dialect: Dialect, raw: Raw) -> Entry:
    try:
        value = parse(raw)
        role, content = dialect.read_entry(value)
    except UNREADABLE:  # judging a malformed entry is the vendor's job
        return Entry(Role.TOOL, [bytes(raw)])
    if role is Role.USER or role is Role.SYSTEM:
        return Entry(role, content)
    try:
        return Entry(role, content, [each for each in dialect.ids_in(value).values() if each and tag_in(each)])
    except UNREADABLE:
        return Entry(role, content)


def read_entries(dialect: Dialect, raws: Sequence[Raw]) -> Iterator[Entry]:
    """An assistant's entry comes with its `turn`."""
    joined: Entry | None = None
    for at, raw in enumerate(raws):
        entry = read_entry(dialect, raw)
        if joined and entry.role is Role.ASSISTANT and dialect.joins_entries:
            joined.content += entry.content
            joined.tagged_ids += entry.tagged_ids
            joined.count += 1
            continue
        if joined:
            yield _with_turn(dialect, joined, raws[at - joined.count : at])
        joined = entry if entry.role is Role.ASSISTANT else None
        if not joined:
            yield entry
    if joined:
        yield _with_turn(dialect, joined, raws[-joined.count :])


def _with_turn(dialect: Dialect, entry: Entry, raws: Sequence[Raw]) -> Entry:
    try:
        entry.turn = dialect.read_turn(entry.content)
    except UNREADABLE:  # judging a malformed turn is the vendor's job
        entry.role, entry.content = Role.TOOL, [_SEPARATOR + _SEPARATOR.join(raws)]
    return entry


def read_steps(dialect: Dialect, raws: Sequence[Raw], start: int, ends: Sequence[int], seed: int) -> list[Step]:
    """`start` is where the entries' run starts, and `ends` where each ends. The first step is one with `NO_TURN`."""
    steps: list[Step] = []
    turn, turn_place, first = NO_TURN, _NOWHERE, 0
    messages: list[tuple[Entry, Place]] = []
    for entry in read_entries(dialect, raws):
        if entry.role is Role.ASSISTANT:
            steps.append(_make_step(turn, turn_place, messages, seed))
            start += steps[-1].size
        last = first + entry.count - 1
        place = Place(ends[first] - len(raws[first]) - start, ends[last] - start, entry.count, tuple(entry.tagged_ids))
        if entry.role is Role.ASSISTANT:
            turn, turn_place, messages = entry.turn, place, []
        else:
            messages.append((entry, place))
        first = last + 1
    return [*steps, _make_step(turn, turn_place, messages, seed)]


def _make_step(turn: Turn, turn_place: Place, followers: Sequence[tuple[Entry, Place]], seed: int) -> Step:
    size, count, results, user_words = turn_place.stop, turn_place.count, [], None
    messages = prompts = b""
    checksum = 0
    for call in turn.calls:
        checksum += hash((call.name, call.arguments))
    for entry, place in followers:
        size, count, role = place.stop, count + place.count, entry.role
        if role is Role.USER:
            user_words = entry.content[0][:256] if entry.content else b""
        elif role is not Role.SYSTEM:
            results.append(place)
        for piece in entry.content or (b"",):  # piece by piece, as APIs group them differently
            if role is Role.SYSTEM:
                piece = without_dates(piece)
            else:
                checksum += xxh3_64_intdigest(piece, seed)
            messages = xxh3_128_digest(messages + piece, seed)
            if role is not Role.TOOL:
                prompts = xxh3_128_digest(prompts + piece, seed)
    reply, untagged_ids = reply_digest(turn), tuple([without_tag(call.id) for call in turn.calls])
    return Step(
        turn,
        turn_place,
        reply,
        long_ids(turn),
        untagged_ids,
        size,
        count,
        tuple(results),
        messages,
        prompts,
        checksum,
        user_words,
    )
