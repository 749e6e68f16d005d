"""Edge 4 for a Chat Completions client: hand it the call fields that the proxy dropped, and calls it can tell apart."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from ...wire import sse
from ...wire.framing import Framing
from ...wire.values import REMOVE, UNREADABLE, Inside, Object, splice, view
from ..assembler import decoded
from ..base import Dialect
from ..field_values import is_readable
from ..ids import long_id
from ..reader import ClientEditor, VendorReplies
from ..turns import Call, Field, Turn
from .assembler import HAS_CALLS, REPLY, Choice
from .calls import CallTracker, StreamedCall, continued_index

_BATCH = 128
"""How many frames may wait to be parsed."""
_EARLY_CALLS = 128
"""Later calls get their fields before the finish: a look at the vendor's reply costs more the longer it is."""


class _Issued(NamedTuple):
    choice: int
    position: int
    call: Call
    fields: list[Field]


@dataclass(slots=True)
class _Shown:
    """A call as the client sees it."""

    new_id: str = ""
    given: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Message:
    choice: int
    tracker: CallTracker = field(default_factory=CallTracker)
    shown: list[_Shown] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)
    finished: bool = False


class ChatClientEditor(ClientEditor):
    def __init__(self, dialect: Dialect, upstream: VendorReplies, limit: int) -> None:
        super().__init__(dialect, upstream, limit)
        self._messages: dict[int, _Message] = {}
        self._envelope = b""
        """The last event that had a call, as a model for events of our own."""
        self._issued: dict[object, list[_Issued]] | None = None
        self._sound_index: int | None = None
        """The `index` of the latest call, if it needs no repair."""
        self._unread: list[bytes] = []
        """Pieces of that call's arguments, which the client has been given."""

    def passes(self, chunk: bytes) -> bool:
        framing = self.framing
        if not framing or framing.held or chunk[-3:] != b"}\n\n":
            return False
        if not self._messages:
            return not HAS_CALLS(chunk)
        if self._sound_index is None or continued_index(chunk) != self._sound_index or len(self._unread) > _BATCH:
            return False
        self._unread.append(chunk)
        return True

    def _catch_up(self, framing: Framing) -> None:
        if not self._unread:
            return
        for reply in decoded(framing.payloads(b"".join(self._unread)), REPLY):
            for choice in reply.choices:
                if (message := self._messages.get(choice.index or 0)) and choice.delta:
                    message.tracker.add(choice.delta["tool_calls"][0])
        self._unread.clear()

    def _edit(self, framing: Framing, run: bytes) -> bytes:
        if not (self._messages or HAS_CALLS(run)) or self._is_vendors_own(run):
            return run
        self._catch_up(framing)
        return b"".join([self._edit_frame(framing, frame, payload) for frame, payload in framing.frames(run)])

    def _edit_last(self, framing: Framing, rest: bytes) -> bytes:
        self._catch_up(framing)
        return self._finish_all() + rest

    def _is_vendors_own(self, body: bytes) -> bool:
        """A buffered reply that the proxy did not touch has lost nothing. Only its ids can need repair."""
        for reader in self._upstream():
            if reader.recorded and reader.has_sent(body):
                turns = reader.recorded.values()
                return all(len({call.id for call in turn.calls} - {""}) == len(turn.calls) for turn in turns)
        return False

    def _edit_frame(self, framing: Framing, frame: bytes, payload: bytes) -> bytes:
        if payload == sse.DONE:
            return self._finish_all() + frame
        before, edited = self._edit_event(payload)
        return before + (frame if edited is payload else framing.with_payload(frame, edited))

    def _finish_all(self) -> bytes:
        self._issued = None
        return b"".join(map(self._finish, self._messages.values()))

    def _edit_event(self, payload: bytes) -> tuple[bytes, bytes]:
        """Return the frames to send before this payload, and the payload."""
        self._issued = None
        before, edits = b"", {}
        try:
            for position, choice in enumerate(view(payload, REPLY).choices):
                index = position if choice.index is None else choice.index
                key, part = ("message", choice.message) if choice.is_whole else ("delta", choice.delta)
                if part and (deltas := part.get("tool_calls")):
                    self._envelope = payload
                    message = self._messages.get(index) or self._messages.setdefault(index, _Message(index))
                    calls = self._edit_calls(message, deltas, choice, payload)
                    if changed := {at: Inside(keys) for at, keys in enumerate(calls) if keys}:
                        edits[position] = Inside({key: Inside({"tool_calls": Inside(changed)})})
                if (choice.finish_reason or choice.is_whole) and index in self._messages:
                    before += self._finish(self._messages[index])
        except UNREADABLE:
            return before, payload
        return before, splice(payload, {"choices": Inside(edits)}) if edits else payload

    def _edit_calls(self, message: _Message, deltas: list[Object], choice: Choice, payload: bytes) -> list[Object]:
        closes = not choice.is_whole and (message.finished or choice.finish_reason)
        repeats = [message.tracker.repeated_by(delta) if closes else None for delta in deltas]
        return [
            self._edit_repeat(message, delta, call) if call else self._edit_call(message, delta, choice, payload)
            for delta, call in zip(deltas, repeats, strict=True)
        ]

    def _edit_repeat(self, message: _Message, delta: Object, call: StreamedCall) -> Object:
        given = dict.fromkeys(message.shown[call.position].given, REMOVE)
        return call.take_repeat(delta) | given | {"index": call.index}

    def _edit_call(self, message: _Message, delta: Object, choice: Choice, payload: bytes) -> Object:
        whole = choice.is_whole
        call = message.tracker.add(delta, whole=whole)
        message.finished = False  # some proxies put a finish on every delta
        if call.position < len(message.shown):
            shown = message.shown[call.position]
            edits = {key: REMOVE for key in delta if key in shown.given or (key == "id" and shown.new_id)}
        else:
            shown = self._show(message, call)
            edits = {"id": shown.new_id} if shown.new_id else {}
            # A proxy that forwards the vendor's own frames will forward a late signature too.
            is_due = whole or (call.position < _EARLY_CALLS and not any(r.has_sent(payload) for r in self._upstream()))
            if is_due or choice.finish_reason:
                edits |= self._give(message, call, complete=whole or call.has_whole_arguments())
        if not whole and delta.get("index") != call.index:
            edits["index"] = call.index
        is_sound = not whole and "index" not in edits and len(self._messages) == 1
        self._sound_index = call.index if is_sound else None
        return edits

    def _show(self, message: _Message, call: StreamedCall) -> _Shown:
        usable = call.id and call.id not in message.ids
        message.shown.append(_Shown("" if usable else f"call_{secrets.token_hex(12)}"))
        message.ids.add(call.id)
        return message.shown[-1]

    def _finish(self, message: _Message) -> bytes:
        """A frame with the fields that were not known, or not sure, on their call's first delta."""
        if message.finished:
            return b""
        message.finished, self._sound_index = True, None
        pairs = list(zip(message.tracker.calls, message.shown, strict=True))
        late = [
            {"index": call.index, "function": {"arguments": ""}} | fields
            for call, shown in pairs
            if (fields := self._give(message, call, complete=True))
        ]
        if given := [Field(name, None, call.position) for call, shown in pairs for name in shown.given]:
            calls = [Call(shown.new_id or call.id, call.name, call.call().arguments) for call, shown in pairs]
            self.added.append(Turn(tuple(calls), b"", tuple(given)))
            self.has_news = True
        if not late or not isinstance(self.framing, sse.EventStream):
            return b""
        choices = [{"index": message.choice, "delta": {"tool_calls": late}, "finish_reason": None}]
        return sse.frame(splice(self._envelope, {"choices": choices, "usage": REMOVE}))

    def _give(self, message: _Message, call: StreamedCall, *, complete: bool) -> Object:
        given = message.shown[call.position].given
        missing = [
            each
            for each in self._issued_fields(message.choice, call, complete=complete)
            if each.name not in call.fields and each.name not in given and not is_readable(each)
        ]
        given.update(each.name for each in missing)
        return {each.name: each.value for each in missing}

    def _issued_fields(self, choice: int, streamed: StreamedCall, *, complete: bool) -> list[Field]:
        """The fields of the vendor's call that this one is, if that is sure."""
        if self._issued is None:
            self._issued = self._read_upstream()
        issued = self._issued
        if not issued:
            return []
        call = streamed.call()
        named, same_id = issued.get(call.name, []), issued.get((call.name, call.id), [])
        if same_id and long_id(call.id, call.name):
            pool = same_id
        elif complete:
            pool = issued.get((call.name, call.arguments), [])
        else:
            pool = named if len(named) == 1 else [each for each in same_id if each.position == streamed.position]
        pool = [each for each in pool if each.choice == choice] or pool
        pool = [each for each in pool if each.position == streamed.position] or pool
        return pool[-1].fields if pool else []

    def _read_upstream(self) -> dict[object, list[_Issued]]:
        """The vendor's calls by name, by name and id, and by name and arguments. Empty if none has a field."""
        issued: list[_Issued] = []
        for reader in self._upstream():
            for choice, turn in reader.turns_so_far().items():
                calls = [_Issued(choice, position, call, []) for position, call in enumerate(turn.calls)]
                for each in turn.fields:
                    ours = each if reader.dialect is self.dialect else self.dialect.adopt(each)
                    if ours and ours.call is not None:
                        calls[ours.call].fields.append(ours)
                issued += calls
        index: dict[object, list[_Issued]] = {}
        for one in issued if any(one.fields for one in issued) else ():
            for key in (one.call.name, (one.call.name, one.call.id), (one.call.name, one.call.arguments)):
                index.setdefault(key, []).append(one)
        return index
