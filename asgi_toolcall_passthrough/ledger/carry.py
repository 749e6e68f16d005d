"""Take a signature that the client echoed across a proxy that dropped it, when there is no record of it."""

from collections.abc import Sequence

from ..dialects.base import Dialect
from ..dialects.turns import Field, Turn
from .scan import Placed


class Carrier:
    def __init__(self, client: Sequence[Placed], upstream: Sequence[Placed], dialect: Dialect) -> None:
        self._dialect = dialect
        self._client: dict[object, list[Turn]] = {}
        self._upstream: dict[object, list[Turn]] = {}
        for turns, groups in ((client, self._client), (upstream, self._upstream)):
            for placed in turns:
                groups.setdefault(placed.turn.content, []).append(placed.turn)

    def fields_for(self, turn: Turn) -> list[Field]:
        echoes, alike = self._client.get(turn.content, []), self._upstream[turn.content]
        if len(echoes) != len(alike):
            # The proxy added or dropped turns like this one, so only ids can tell which is which.
            echoes, alike = ([each for each in turns if each.calls == turn.calls] for turns in (echoes, alike))
        if len(echoes) != len(alike):
            return []
        echo = next(echo for echo, each in zip(echoes, alike, strict=True) if each is turn)
        return list(filter(None, map(self._dialect.adopt, echo.fields)))
