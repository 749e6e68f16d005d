"""Find the records of store format 1 that no long id leads to. No new record is filed under these keys."""

from xxhash import xxh3_128_digest

from ..dialects.base import Role
from .history import History
from .records import Format1Input
from .steps import digest, read_entries

_FEW_STEPS = 8


def content_keys(history: History, position: int, long_ids: tuple[str, ...]) -> tuple[tuple[object, ...], ...]:
    """The best first."""
    turn = history.turns[position].turn.in_format_1()
    short_ids = [
        ("short id", call.id, call.name, call.arguments)
        for call in turn.calls[:1]
        if call.id and call.id not in long_ids
    ]
    conversation, system = input_of(history, position)
    content = tuple([(call.name, call.arguments) for call in turn.calls]) or turn.text
    return ("content", content, conversation, system), *short_ids, ("content", content, conversation)


def are_cheap(history: History, position: int) -> bool:
    """Whether the keys up to this turn can be made without reading much of the history a second time."""
    return position < len(history.format_1_inputs) + _FEW_STEPS


def input_of(history: History, position: int) -> Format1Input:
    inputs = history.format_1_inputs
    for at in range(len(inputs), position + 1):
        # Not `append`: two threads may be at this for the same history.
        inputs[at : at + 1] = [_after_step(history, at, inputs[at - 1] if at else (history.continues, b""))]
    conversation, system = inputs[position]
    return Format1Input(conversation, history.opening.exact + system)


def _after_step(history: History, at: int, before: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    (conversation, system), step, seed = before, history.steps[at], history.seed
    for call in step.turn.in_format_1().calls:
        conversation = digest((conversation, call.name.encode(), call.arguments), seed)
    raws = history.document.entries_in(history.offsets[at] + step.place.stop, history.offsets[at + 1])
    for entry in read_entries(history.dialect, raws):
        if entry.role is Role.SYSTEM:
            system = digest([system, *entry.content], seed)
            continue
        for piece in entry.content or (b"",):
            conversation = xxh3_128_digest(conversation + piece, seed)
    return conversation, system
