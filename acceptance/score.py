"""Count the turns of a session that came back exact."""

from collections.abc import Sequence
from typing import NamedTuple

from asgi_toolcall_passthrough.testing import FakeVendor, Verdict


class Score(NamedTuple):
    exact: int
    turns: int

    def __str__(self) -> str:
        return f"{self.exact} of {self.turns}"


def score(vendor: FakeVendor, turns: Sequence[int]) -> Score:
    """`turns` are the positions of the requests whose replies should have come back.

    A turn is exact if it came back, and with its own value every time. One that never came back is not.
    """
    verdicts: dict[int | None, set[Verdict]] = {}
    for request in vendor.requests:
        for source, check in zip(request.sources, request.checks, strict=True):
            verdicts.setdefault(source, set()).add(check.verdict)
    return Score(sum(verdicts.get(turn) == {Verdict.KEPT} for turn in turns), len(turns))
