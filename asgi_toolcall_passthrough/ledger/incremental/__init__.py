"""Speed. A request is mostly the one before it, with a step added and perhaps a few edited. So pay only for those.

    checkpoints   keeps the steps of each conversation's last request, and finds that request again
    reading       finds those steps in the new body, and reads only what is between them
    deciding      says which of their decisions still hold

What this package may not change: the bytes that are sent. They must be those that `Planner` gives, which
`tests/test_workers.py` checks. The one exception is a remedy that another worker or a fork has learnt since the last
request. It may cost this conversation a refusal of its own.
"""

import time
from collections.abc import Callable, Hashable

from ...dialects.base import Dialect
from ...wire.document import Document
from ..history import Allowance, History, seed_for
from ..plan import Decide, Plan, Planner
from ..repository import Repository
from ..restore import Restorer
from .checkpoints import Checkpoints, Trail
from .deciding import KeptPlan, plan_from
from .reading import KeptHistory, read_from


class IncrementalPlanner(Planner):
    def __init__(self, repository: Repository) -> None:
        self._repository, self._checkpoints = repository, Checkpoints(repository.cache)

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
        plan, kept = await plan_from(self._if_trusted(history.checkpoint.plans.get(key)), restorer, decide, has_records)
        self._checkpoints.set_plan(history.checkpoint, key, kept)
        return plan

    def _if_trusted(self, plan: KeptPlan | None) -> KeptPlan:
        """Or else an empty one. Only a read keeps the records of its turns alive, and shows that they were purged."""
        now, repository = time.monotonic(), self._repository
        if plan and (now < plan.begun_at + repository.trust_seconds or repository.store.is_failing):
            return plan
        return KeptPlan({}, expects_records=False, weight=0, begun_at=now)

    def forget_plan(self, restorer: Restorer) -> None:
        assert isinstance(restorer.history, KeptHistory)
        self._checkpoints.set_plan(restorer.history.checkpoint, _plan_key(restorer), None)


def _plan_key(restorer: Restorer) -> Hashable:
    return restorer.origin, restorer.may_take_back
