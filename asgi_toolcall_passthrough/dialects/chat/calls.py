"""Tell which call a Chat Completions delta belongs to, whatever the sender does with `index` and `id`."""

import re
from dataclasses import dataclass, field
from typing import Any

from ...wire.values import REMOVE, UNREADABLE, Object, encode, parse
from ..ids import long_id
from ..turns import Call, make_call

STANDARD_KEYS = frozenset({"custom", "function", "id", "index", "type"})
LEGACY_CALL = "function_call"
"""One call with no id, from before `tool_calls`."""

_FUNCTION = rb'"function": ?\{(?:"name": ?null,? ?|"arguments": ?"(?:[^"\\]++|\\.)*+",? ?)++\}'
_MEMBER = rb'(?:"index": ?(\d+)|%s|"type": ?(?:"function"|null)|"id": ?null),? ?' % _FUNCTION
_ONLY_ARGUMENTS = re.compile(rb'"tool_calls": ?\[\{(?:%s)+\}\]' % _MEMBER).search
HAS_FINISH = re.compile(rb'finish_reason"\s*:\s*"[^"]').search


def continued_index(run: bytes) -> int | None:
    """If the run is one frame that only goes on with a call's arguments, as most frames of a call do: its `index`."""
    found = _ONLY_ARGUMENTS(run)
    if found and found[1] and run.count(b"data:") == 1 and not HAS_FINISH(run):
        return int(found[1])
    return None


def name_and_arguments(call: Object) -> tuple[Any, Any]:
    if custom := call.get("custom"):
        return custom.get("name"), custom.get("input")
    function = call.get("function") or {}
    return function.get("name"), function.get("arguments")


def extra_keys(call: Object) -> Object:
    return {key: value for key, value in call.items() if key not in STANDARD_KEYS and value is not None}


@dataclass(slots=True)
class StreamedCall:
    position: int
    index: int
    """What its deltas should say: the sender's own `index`, unless that is missing or another call's."""
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    fields: Object = field(default_factory=dict)
    has_id_place: bool = False
    """An event has been found in which its id stands, or should."""
    is_custom: bool = False
    """Its input is free text."""
    _call: Call | None = None
    _is_whole: bool | None = None

    def call(self) -> Call:
        self._call = self._call or make_call(self.id, self.name, "".join(self.fragments))
        return self._call

    def as_whole(self) -> Object:
        function = {"name": self.name, "arguments": "".join(self.fragments)}
        return {"id": self.id, "type": "function", "function": function} | self.fields

    def is_whole(self) -> bool:
        if self._is_whole is None:
            self._is_whole = bool(self.name) and (self.is_custom or not self.fragments or self.has_whole_arguments())
        return self._is_whole

    def has_whole_arguments(self) -> bool:
        if not self.fragments or not self.fragments[-1].rstrip().endswith("}"):
            return False
        try:
            parse("".join(self.fragments).encode())
        except UNREADABLE:
            return False
        return True

    def take(self, delta: Object) -> None:
        """The first value wins for each key, and arguments append."""
        name, arguments = name_and_arguments(delta)
        self.id = self.id or str(delta.get("id") or "")
        if name and name != self.name:
            self.name += name
        if arguments:
            self.fragments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
        if not STANDARD_KEYS.issuperset(delta):
            for key, value in extra_keys(delta).items():
                if self.fields.get(key) in (None, "", {}, []):
                    self.fields[key] = value
        self.is_custom |= bool(delta.get("custom"))
        self._call = self._is_whole = None

    def take_repeat(self, delta: Object) -> Object:
        """Take what is new in a copy of this call. Returns the edits that leave only that, since readers append."""
        known = [key for key in delta if key in ("id", "type", "custom") or self.fields.get(key)]
        self.take(extra_keys(delta))
        return dict.fromkeys(known, REMOVE) | {"function": {"arguments": ""}}


class CallTracker:
    """The calls of one choice."""

    def __init__(self) -> None:
        self.calls: list[StreamedCall] = []
        self._by_index: dict[int | None, list[StreamedCall]] = {}
        self._by_id: dict[str, StreamedCall] = {}
        self._highest_index = -1
        self._indices: set[int] = set()

    def add(self, delta: Object, *, whole: bool = False) -> StreamedCall:
        """Merge a delta, or with `whole` a call of a buffered message, and return the call that took it."""
        if not whole and (call := self.repeated_by(delta)) and long_id(delta.get("id") or "", call.name):
            call.take(extra_keys(delta))  # no two calls share a long id, wherever the copy stands
            return call
        call = None if whole else self._find(delta)
        if call is None:
            call = StreamedCall(len(self.calls), self._free_index(delta.get("index")))
            self.calls.append(call)
            self._by_index.setdefault(delta.get("index"), []).append(call)
        call.take(delta)
        if call.id:
            self._by_id[call.id] = call
        return call

    def repeated_by(self, delta: Object) -> StreamedCall | None:
        """The call that the delta gives whole for a second time, as some senders do with the finish reason."""
        name, arguments = name_and_arguments(delta)
        if not (name and arguments):
            return None
        call = self._by_id.get(delta.get("id") or "")
        if delta.get("id") is None and delta.get("index") is not None:
            call = self._by_index.get(delta["index"], [None])[-1]
        if call is None or name != call.name or not call.has_whole_arguments():
            return None
        return call if make_call(call.id, name, arguments) == call.call() else None

    def _free_index(self, given: Any) -> int:
        index = given if isinstance(given, int) and given not in self._indices else self._highest_index + 1
        self._indices.add(index)
        self._highest_index = max(self._highest_index, index)
        return index

    def _find(self, delta: Object) -> StreamedCall | None:
        index, call_id = delta.get("index"), delta.get("id")
        name, arguments = name_and_arguments(delta)
        sharing = self.calls if index is None else self._by_index.get(index)
        named = self._by_id.get(call_id) if call_id else None
        if not sharing:
            return None if name else named
        latest = sharing[-1]
        if named and latest.id != call_id:
            latest = named
        if name:
            return None if _opens_call(latest, call_id, name, arguments, delta) else latest
        if not (call_id or arguments):
            # A bare signature that names no call: vendors that sign one call of several sign the first.
            keys = extra_keys(delta).keys()
            return next((call for call in sharing if not keys <= call.fields.keys()), latest)
        return latest


def _opens_call(latest: StreamedCall, call_id: Any, name: Any, arguments: Any, delta: Object) -> bool:
    """Some vendors repeat the name on every delta of a call, and some give two calls the same index and id."""
    if not latest.name:
        return False
    if call_id is None and latest.id and not latest.fragments and delta.get("index") is not None:
        return False  # the name itself comes in pieces
    if name != latest.name or (call_id and latest.id and call_id != latest.id):
        return True
    starts_anew = str(arguments).lstrip().startswith("{") if arguments else call_id == ""
    return starts_anew and latest.has_whole_arguments()
