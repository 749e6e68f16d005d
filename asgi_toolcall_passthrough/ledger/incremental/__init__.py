"""Speed. A request is mostly the one before it, with a step added and perhaps a few edited. So pay only for those.

    checkpoints   keeps the steps of each conversation's last request, and finds that request again
    reading       finds those steps in the new body, and reads only what is between them
    deciding      says which of their decisions still hold

What this package may not change: the bytes that are sent. They must be those that `Planner` gives, which
`tests/test_workers.py` checks. The one exception is a remedy that another worker or a fork has learnt since the last
request. It may cost this conversation a refusal of its own.
"""

from collections.abc import Callable, Hashable

from ...dialects.base import Dialect
from ...wire.document import Document
from ..cache import Cache
from ..history import Allowance, History, seed_for
from ..plan import Decide, Plan, Planner
from ..restore import Restorer
from .checkpoints import Checkpoints, Trail
from .deciding import plan_from
from .reading import KeptHistory, read_from


class IncrementalPlanner(Planner):
    def __init__(self, cache: Cache) -> None:
        self._checkpoints = Checkpoints(cache)

    def read(
        self, dialect: Dialect, document: Document, tenant: bytes, side: Hashable, allowance: Allowance
    ) -> History:
        trail = Trail(dialect, document.text, (tenant, dialect.name, side))
        history = read_from(self._checkpoints, trail, dialect, document, seed_for(tenant), allowance)
        if history.turns:
            self._checkpoints.file(history.checkpoint, trail, history.offsets[-1])
        return history

    async def plan(self, restorer: Restorer, decide: Decide, has_records: Callable[[], bool]) -> Plan:
        history, key = restorer.history, _plan_key(restorer)
        assert isinstance(history, KeptHistory)
        if not history.turns:
            return Plan([])
        plan, kept = await plan_from(history.checkpoint.plans.get(key), restorer, decide, has_records)
        self._checkpoints.set_plan(history.checkpoint, key, kept)
        return plan

    def forget_plan(self, restorer: Restorer) -> None:
        assert isinstance(restorer.history, KeptHistory)
        self._checkpoints.set_plan(restorer.history.checkpoint, _plan_key(restorer), None)


def _plan_key(restorer: Restorer) -> Hashable:
    return restorer.origin, restorer.may_take_back
