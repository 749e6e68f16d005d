"""Tell which of the vendor's calls a Chat Completions client is being shown."""

from ..base import Dialect
from ..ids import long_id
from ..reader import VendorReplies
from ..turns import Call, Field
from .calls import StreamedCall

_Key = tuple[object, ...]


class IssuedCalls:
    def __init__(self, dialect: Dialect, upstream: VendorReplies) -> None:
        self._dialect, self._upstream = dialect, upstream
        self._progress: list[tuple[object, int]] = []
        """How far the vendor's replies had come when they were indexed."""
        self._index: dict[_Key, list[list[Field]]] = {}
        """The fields of each call that fits a trait, a choice and a position. None for the last two fits any."""

    def fields_of(self, choice: int, streamed: StreamedCall, *, complete: bool) -> list[Field]:
        """The fields of the vendor's call that this one is, if that is sure."""
        self._refresh()
        if not (index := self._index):
            return []
        call, position = streamed.call(), streamed.position
        name, with_id, with_arguments = _traits(call)
        places = _places(choice, position)
        if (with_id, None, None) in index and long_id(call.id, call.name):
            trait = with_id
        elif complete:
            trait = with_arguments
        elif len(index.get((name, None, None), ())) == 1:
            trait = name
        else:
            trait, places = with_id, [(choice, position), (None, position)]
        return next((index[key][-1] for place in places if (key := (trait, *place)) in index), [])

    def _refresh(self) -> None:
        progress: list[tuple[object, int]] = [(reader, reader.progress()) for reader in self._upstream()]
        if progress == self._progress:
            return
        self._progress, self._index = progress, {}
        calls = self._calls()
        for choice, position, call, fields in calls if any(fields for *_, fields in calls) else ():
            for trait in _traits(call):
                for place in _places(choice, position):
                    self._index.setdefault((trait, *place), []).append(fields)

    def _calls(self) -> list[tuple[int, int, Call, list[Field]]]:
        """Each with its choice, its position, and its fields as a Chat Completions client takes them."""
        calls = []
        for reader in self._upstream():
            for choice, turn in reader.turns_so_far().items():
                fields: list[list[Field]] = [[] for _ in turn.calls]
                for each in turn.fields:
                    ours = each if reader.dialect is self._dialect else self._dialect.adopt(each)
                    if ours and ours.call is not None:
                        fields[ours.call].append(ours)
                calls += [(choice, position, call, fields[position]) for position, call in enumerate(turn.calls)]
        return calls


def _traits(call: Call) -> tuple[_Key, _Key, _Key]:
    return (call.name,), (call.name, call.id), (call.name, call.arguments)


def _places(choice: int, position: int) -> list[tuple[int | None, int | None]]:
    """The most exact first."""
    return [(choice, position), (choice, None), (None, position), (None, None)]
