"""Pair each turn that goes upstream with its *echo*: the same turn, as the client sent it to the proxy."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from ..dialects.ids import tag_in
from .history import History
from .steps import Step


def find_echoes(upstream: History, client: History) -> Sequence[int | None]:
    """For each upstream turn, its position in the client's history. None if that is not sure."""
    if upstream.replies == client.replies:
        return range(len(upstream.turns))
    echoes: list[int | None] = [None] * len(upstream.turns)
    # If the proxy added or dropped turns that say the same, only ids can tell which is which.
    identities: list[Callable[[bytes, Step], Hashable]] = [
        lambda reply, each: (reply, each.turn.calls),
        lambda reply, _: reply,
    ]
    for identity in identities:
        theirs = _positions_by(identity, client)
        for key, positions in _positions_by(identity, upstream).items():
            if len(theirs.get(key, ())) == len(positions):
                for position, echo in zip(positions, theirs[key], strict=True):
                    echoes[position] = echo if echoes[position] is None else echoes[position]
    return echoes


def _positions_by(identity: Callable[[bytes, Step], Hashable], history: History) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(map(identity, history.replies, history.turns)):
        positions[key].append(position)
    return positions


def ids_on_either_side(upstream: History, client: History | None) -> list[tuple[str, ...]]:
    """Each turn's long ids, and then the client's. A translator often gives the client its own, and the vendor none."""
    if client is None or client.long_ids == upstream.long_ids or not any(client.long_ids):
        return upstream.long_ids
    joined = upstream.long_ids.copy()
    for position, echo in enumerate(find_echoes(upstream, client)):
        own, theirs = joined[position], () if echo is None else client.long_ids[echo]
        if theirs != own and not (own and tag_in(own[0])):
            joined[position] = own + theirs
    return joined
