"""Edge 4 for a Chat Completions client: hand it the call fields that the proxy dropped, and calls it can tell apart."""

import secrets
from dataclasses import dataclass, field

from ...wire import sse
from ...wire.framing import Framing
from ...wire.long_strings import has_stand_in
from ...wire.values import REMOVE, UNREADABLE, Inside, Object, members, splice, view
from ..assembler import decoded
from ..base import Dialect
from ..field_values import is_readable
from ..pace import Pace
from ..reader import ClientEditor, VendorReplies
from ..turns import Call, Field, Turn
from .assembler import HAS_CALLS, REPLY, Choice
from .calls import CallTracker, StreamedCall
from .followers import ChatFollowers
from .issued import IssuedCalls

_EARLY_CALLS = 128
"""Later calls get their fields before the finish: a look at the vendor's reply costs more the longer it is."""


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
    is_settled: bool = False
    """Its calls have been given their fields, and none has changed since."""
    pace: Pace = field(default_factory=Pace)


class ChatClientEditor(ClientEditor):
    def __init__(self, dialect: Dialect, upstream: VendorReplies, limit: int) -> None:
        super().__init__(dialect, upstream, limit)
        self._messages: dict[int, _Message] = {}
        self._envelope = b""
        """The last event that had a call, as a model for events of our own."""
        self._issued = IssuedCalls(dialect, upstream)
        self._size = 0

    def takes_unchanged(self, chunk: bytes) -> bool:
        framing = self.framing
        if not framing or framing.held:
            return False
        if self._messages:
            return self._followers is not None and self._followers.take(chunk)
        return chunk[-3:] == b"}\n\n" and not HAS_CALLS(chunk)

    def _catch_up(self) -> None:
        pieces, self._followers = self._followers, None
        for reply in decoded(pieces.as_events(), REPLY) if pieces else ():
            (choice,) = reply.choices
            if choice.delta and (deltas := choice.delta.get("tool_calls")):
                self._messages[choice.index or 0].tracker.add(deltas[0])

    def _edit(self, framing: Framing, run: bytes) -> bytes:
        if not (self._messages or HAS_CALLS(run)) or self._is_vendors_own(run):
            return run
        self._catch_up()
        frames = framing.frames(run)
        edited = b"".join([self._edit_frame(framing, frame, payload) for frame, payload in frames])
        if edited == run and framing.can_batch:
            self._followers = ChatFollowers.like(frames[-1][1])
        return edited

    def _edit_last(self, framing: Framing, rest: bytes) -> bytes:
        self._catch_up()
        return self._settle_all() + rest

    def _is_vendors_own(self, body: bytes) -> bool:
        """A buffered reply that the proxy did not touch has lost nothing. Only its ids can need repair."""
        for reader in self._upstream():
            if reader.recorded and reader.has_sent(body):
                turns = reader.recorded.values()
                return all(len({call.id for call in turn.calls} - {""}) == len(turn.calls) for turn in turns)
        return False

    def _edit_frame(self, framing: Framing, frame: bytes, payload: bytes) -> bytes:
        if payload == sse.DONE:
            return self._settle_all() + frame
        before, edited = self._edit_event(payload)
        return before + (frame if edited is payload else framing.with_payload(frame, edited))

    def _settle_all(self) -> bytes:
        return b"".join(map(self._settle, self._messages.values()))

    def _edit_event(self, payload: bytes) -> tuple[bytes, bytes]:
        """Return the frames to send before this payload, and the payload."""
        before, edits = b"", {}
        self._size += len(payload)
        try:
            for position, choice in enumerate(self.long_strings.filled_in(view(payload, REPLY)).choices):
                index = position if choice.index is None else choice.index
                key, part = ("message", choice.message) if choice.is_whole else ("delta", choice.delta)
                deltas = part.get("tool_calls") if part else None
                if deltas and index not in self._messages:
                    self._messages[index] = _Message(index)
                if not (message := self._messages.get(index)):
                    continue
                is_finish = bool(choice.finish_reason or choice.is_whole)
                settles = is_finish and message.pace.allows(self._size)
                if deltas:
                    self._envelope = payload
                    calls = self._edit_calls(message, deltas, choice, payload, settles=settles)
                    if changed := {at: Inside(keys) for at, keys in enumerate(calls) if keys}:
                        edits[position] = Inside({key: Inside({"tool_calls": Inside(changed)})})
                message.finished |= is_finish
                before += self._settle(message) if settles else b""
        except UNREADABLE:
            return before, payload
        return before, splice(payload, {"choices": Inside(edits)}) if edits else payload

    def _edit_calls(
        self, message: _Message, deltas: list[Object], choice: Choice, payload: bytes, *, settles: bool
    ) -> list[Object]:
        closes = not choice.is_whole and (message.finished or choice.finish_reason)
        repeats = [message.tracker.repeated_by(delta) if closes else None for delta in deltas]
        return [
            self._edit_repeat(message, delta, call)
            if call
            else self._edit_call(message, delta, choice, payload, settles=settles)
            for delta, call in zip(deltas, repeats, strict=True)
        ]

    def _edit_repeat(self, message: _Message, delta: Object, call: StreamedCall) -> Object:
        given = dict.fromkeys(message.shown[call.position].given, REMOVE)
        return message.tracker.take_repeat(call, delta) | given | {"index": call.index}

    def _edit_call(self, message: _Message, delta: Object, choice: Choice, payload: bytes, *, settles: bool) -> Object:
        whole = choice.is_whole
        call = message.tracker.add(delta, whole=whole)
        message.finished = message.is_settled = False  # some proxies put a finish on every delta
        if call.position < len(message.shown):
            shown = message.shown[call.position]
            edits = {key: REMOVE for key in delta if key in shown.given or (key == "id" and shown.new_id)}
        else:
            shown = self._show(message, call)
            edits = {"id": shown.new_id} if shown.new_id else {}
            # A proxy that forwards the vendor's own frames will forward a late signature too.
            if settles or (call.position < _EARLY_CALLS and not any(r.has_sent(payload) for r in self._upstream())):
                edits |= self._give(message, call, complete=whole or call.has_whole_arguments())
        if not whole and delta.get("index") != call.index:
            edits["index"] = call.index
        return edits

    def _show(self, message: _Message, call: StreamedCall) -> _Shown:
        usable = call.id and call.id not in message.ids
        message.shown.append(_Shown("" if usable else f"call_{secrets.token_hex(12)}"))
        message.ids.add(call.id)
        return message.shown[-1]

    def _settle(self, message: _Message) -> bytes:
        """A frame with the fields that were not known, or not sure, on their call's first delta."""
        if message.is_settled:
            return b""
        message.is_settled = True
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
        unwanted = ["usage", *(key for key, value in members(self._envelope).items() if has_stand_in(value))]
        return sse.frame(splice(self._envelope, dict.fromkeys(unwanted, REMOVE) | {"choices": choices}))

    def _give(self, message: _Message, call: StreamedCall, *, complete: bool) -> Object:
        given = message.shown[call.position].given
        missing = [
            each
            for each in self._issued.fields_of(message.choice, call, complete=complete)
            if each.name not in call.fields and each.name not in given and not is_readable(each)
        ]
        given.update(each.name for each in missing)
        return {each.name: each.value for each in missing}
