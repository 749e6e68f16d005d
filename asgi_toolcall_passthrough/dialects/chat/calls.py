"""Tell which call a Chat Completions delta belongs to, whatever the sender does with `index` and `id`."""

from dataclasses import dataclass, field
from typing import Any

from ...wire.json_objects import Scanner
from ...wire.values import REMOVE, Object, encode, is_object
from ..field_values import is_base64
from ..ids import long_id
from ..turns import Call, make_call

STANDARD_KEYS = frozenset({"custom", "function", "id", "index", "type"})
LEGACY_CALL = "function_call"
"""One call with no id, from before `tool_calls`."""


def is_token(text: Any) -> bool:
    """Whether it looks like an opaque value, which comes whole and may come again."""
    return isinstance(text, str) and len(text) >= 16 and is_base64(text)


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
    _scanner: Scanner = field(default_factory=Scanner)
    _scanned: int = 0
    _closed_by: int = 0
    """How many fragments it took to close the object that the arguments open."""
    _is_json: bool | None = None

    def call(self) -> Call:
        self._call = self._call or make_call(self.id, self.name, "".join(self.fragments))
        return self._call

    def as_whole(self) -> Object:
        function = {"name": self.name, "arguments": "".join(self.fragments)}
        return {"id": self.id, "type": "function", "function": function} | self.fields

    def is_whole(self) -> bool:
        return bool(self.name) and (self.is_custom or not self.fragments or self.has_whole_arguments())

    def has_whole_arguments(self) -> bool:
        """It may be asked after every fragment, so each is scanned once, and the whole is parsed once."""
        fragments = self.fragments
        if not fragments or not fragments[-1].rstrip().endswith("}"):
            return False
        while not self._closed_by and self._scanned < len(fragments):
            has_bounds = self._scanner.bounds(fragments[self._scanned].encode())
            self._scanned += 1
            self._closed_by = self._scanned if has_bounds and not self._scanner.depth else 0
        if self._closed_by != len(fragments):
            return False
        if self._is_json is None:
            self._is_json = is_object("".join(fragments).encode().strip())
        return self._is_json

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
        self._call = None


class CallTracker:
    """The calls of one choice."""

    def __init__(self) -> None:
        self.calls: list[StreamedCall] = []
        self._by_index: dict[int | None, list[StreamedCall]] = {}
        self._by_id: dict[str, StreamedCall] = {}
        self._highest_index = -1
        self._indices: set[int] = set()
        self.has_fields = False
        self._unchecked: list[StreamedCall] = []
        """Those that have changed since they were last found whole."""
        self._signed: dict[tuple[int | None, str], int] = {}
        """For an index and a key: how many of the calls with that index are known to have the key, from the first."""

    def add(self, delta: Object, *, whole: bool = False) -> StreamedCall:
        """Merge a delta, or with `whole` a call of a buffered message, and return the call that took it."""
        if not whole and (call := self.repeated_by(delta)) and long_id(delta.get("id") or "", call.name):
            self.take_repeat(call, delta)  # no two calls share a long id, wherever the copy stands
            return call
        call = None if whole else self._find(delta)
        if call is None:
            call = StreamedCall(len(self.calls), self._free_index(delta.get("index")))
            self.calls.append(call)
            self._by_index.setdefault(delta.get("index"), []).append(call)
        call.take(delta)
        self.has_fields |= bool(call.fields)
        if not self._unchecked or self._unchecked[-1] is not call:
            self._unchecked.append(call)
        if call.id:
            self._by_id[call.id] = call
        return call

    def take_repeat(self, call: StreamedCall, delta: Object) -> Object:
        """Take what is new in a copy of a call. Returns the edits that leave only that, since readers append."""
        known = [key for key in delta if key in ("id", "type", "custom") or call.fields.get(key)]
        call.take(extra_keys(delta))
        self.has_fields |= bool(call.fields)
        return dict.fromkeys(known, REMOVE) | {"function": {"arguments": ""}}

    def are_whole(self) -> bool:
        while self._unchecked and self._unchecked[-1].is_whole():
            self._unchecked.pop()
        return not self._unchecked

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
            first = min([self._first_without(key, index, sharing) for key in extra_keys(delta)], default=len(sharing))
            return sharing[first] if first < len(sharing) else latest
        return latest

    def _first_without(self, key: str, index: int | None, sharing: list[StreamedCall]) -> int:
        position = self._signed.get((index, key), 0)
        while position < len(sharing) and key in sharing[position].fields:
            position += 1
        self._signed[index, key] = position
        return position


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
