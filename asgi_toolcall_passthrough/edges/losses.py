"""Notice the turns that go upstream without their state, and report that once for a conversation.

A *mark* names a turn across requests. This process remembers by mark for whom it recorded a turn, which tells a changed
API key from other causes, and which losses it has reported. Other workers learn the latter from the next record.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_digest

from ..dialects.turns import Turn
from ..ledger.explain import Clues, explain_losses
from ..ledger.history import Prefix, long_ids, reply_digest
from ..ledger.plan import Plan
from ..ledger.records import Kind
from ..ledger.restore import Restorer
from .context import RequestContext

_REPORTED = "reported loss"
_ENTRY_BYTES = 400


class _Seen(NamedTuple):
    tenant: str
    had_state: bool


def _mark(ids: Sequence[str], prefix: Prefix, reply: bytes) -> bytes:
    return xxh3_64_digest(ids[0].encode() if ids else prefix.everything + reply)


def note_reply(context: RequestContext, prefix: Prefix, turn: Turn) -> None:
    seen = _Seen(context.source.tenant, bool(turn.fields))
    context.worker.cache.put((_Seen, _mark(long_ids(turn), prefix, reply_digest(turn))), seen, _ENTRY_BYTES)


class Losses:
    """Those of one plan."""

    def __init__(self, context: RequestContext, restorer: Restorer, plan: Plan) -> None:
        self._context, self._restorer, self._plan, self._cache = context, restorer, plan, context.worker.cache
        self.positions = [position for position in plan.without_state if self._may_have_had_state(position)]

    def _mark(self, position: int) -> bytes:
        history = self._restorer.history
        return _mark(
            self._restorer.conversation.ids[position], history.turns[position].prefix, history.replies[position]
        )

    def _seen(self, position: int) -> _Seen | None:
        seen: _Seen | None = self._cache.get((_Seen, self._mark(position)))
        return seen

    def _may_have_had_state(self, position: int) -> bool:
        placed = self._restorer.history.turns[position]
        if self._plan.decisions[position].match.record:
            return True
        seen = self._seen(position)
        is_apps_greeting = not placed.user_turn and not placed.turn.calls
        return seen.had_state if seen else not is_apps_greeting

    def explain(self) -> str:
        context, records, decisions = self._context, self._context.records, self._plan.decisions
        seen = (self._seen(position) for position in self.positions if not decisions[position].match.record)
        clues = Clues(
            store_failed=records.has_missed_a_read or context.worker.repository.store.is_failing,
            record_is_damaged=records.has_met_damage,
            tenant_has_records=records.has_marker(Kind.ISSUED) or records.has_marker(Kind.SHOWN),
            tenant=context.source.tenant,
            recorded_for=next((each.tenant for each in seen if each), ""),
        )
        return explain_losses(self._restorer, decisions, self.positions, clues)

    def take_as_reported(self) -> tuple[bool, bytes]:
        """Whether they are news, and the mark that tells later requests that they are not."""
        turns, last = self._restorer.history.turns, self._plan.decisions[-1].match.record
        # A prompt's example answers have no record either, and must not hide a loss in the tool loop.
        telling = [position for position in self.positions if turns[position].turn.calls] or self.positions
        is_known = any(
            (last and last.reported_loss == mark) or self._cache.get((_REPORTED, mark))
            for mark in map(self._mark, reversed(telling))
        )
        newest = self._mark(telling[-1])
        self._cache.put((_REPORTED, newest), True, _ENTRY_BYTES)
        return not is_known, newest
