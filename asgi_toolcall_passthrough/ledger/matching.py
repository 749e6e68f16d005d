"""Choose a turn's record among those filed under its keys. A wrong value is worse than none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..dialects.field_values import tokens
from ..dialects.ids import Strength
from ..dialects.turns import Turn
from ..stores.base import VALUES_PER_KEY
from .identity import Setting
from .records import Kind, Record

Candidates = Sequence[tuple[Strength, Sequence[Record]]]
"""What each row of the matching table found, in the table's order."""


class Match(NamedTuple):
    record: Record | None = None
    strength: Strength = Strength.POSITIONAL
    tie: bool = False


NO_MATCH = Match()


def choose(rows: Candidates, kind: Kind, turn: Turn, setting: Setting, is_own: Callable[[Record], bool]) -> Match:
    match = NO_MATCH
    for strength, filed in rows:
        records = [record for record in filed if record.kind is kind]
        if not records:
            continue
        if len(records) > 1:
            records = _narrow(records, turn, setting, is_own)
        newest = records[0]
        # A full list may have lost its other side of a tie.
        is_tie = len(filed) >= VALUES_PER_KEY or any(record.setting != newest.setting for record in records)
        if is_tie and newest.setting != setting:
            match = match if match.record else Match(tie=True)
        elif is_own(newest) or strength is Strength.UNIQUE or newest.setting == setting:
            return Match(newest, strength)
        elif not match.record:
            match = Match(newest, strength)  # another vendor's, unless a later row has this one's
    return match


def _narrow(records: list[Record], turn: Turn, setting: Setting, is_own: Callable[[Record], bool]) -> list[Record]:
    echoed = set().union(*map(tokens, turn.fields))
    values = [field.value for field in turn.fields if field.value]
    preferences: list[Callable[[Record], bool]] = [
        lambda record: bool(values) and any(f.value in values or echoed & tokens(f) for f in record.fields),
        lambda record: record.setting.conversation == setting.conversation,
        lambda record: record.setting == setting,
        is_own,
        lambda record: record.calls == turn.calls,
    ]
    for is_preferred in preferences:
        records = [record for record in records if is_preferred(record)] or records
    return records
