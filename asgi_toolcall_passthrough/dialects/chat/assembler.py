"""Assemble a Chat Completions reply, buffered or streamed, into one turn for each choice."""

import re
from collections.abc import Sequence
from copy import copy
from typing import Any

from msgspec import Struct

from ...wire.sse import DONE
from ...wire.values import Object, Path, decoder
from ..assembler import Assembler, IdPlace
from ..turns import Field, Text, Turn, content_text, make_turn
from .calls import LEGACY_CALL, CallTracker, StreamedCall, is_token
from .chunks import CHUNKS, StreamedChunks
from .followers import ChatFollowers

HAS_CALLS = re.compile(rb'tool_calls"\s*:\s*\[').search
_HAS_FINISH_OR_CALLS = re.compile(rb'_(?:reason"\s*:\s*"[^"]|calls"\s*:\s*\[)').search
# The key that holds the text, for each type of block that streams in fragments.
_FRAGMENTED = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Object | None = None
    message: Object | None = None
    finish_reason: Any = None

    @property
    def is_whole(self) -> bool:
        return bool(self.message) and not (self.delta and any(self.delta.values()))


class Reply(Struct, gc=False):
    choices: list[Choice]


REPLY = decoder(Reply)


def message_field(name: str, value: Any) -> Field:
    chained = isinstance(value, list) and any(
        name == "thinking_blocks" or (isinstance(block, dict) and str(block.get("format")).startswith("anthropic"))
        for block in value
    )
    return Field(name, value, chained=chained)


class _Block:
    """An entry of a list field such as `reasoning_details`, made of consecutive fragments."""

    def __init__(self, fragment: Any) -> None:
        self.first = fragment
        self.key = _FRAGMENTED.get(str(fragment.get("type"))) if isinstance(fragment, dict) else None
        self.texts: list[str] = [fragment.get(self.key) or ""] if self.key else []
        self._length = sum(map(len, self.texts))

    def absorb(self, fragment: Any) -> bool:
        first = self.first
        if not self.key or not isinstance(fragment, dict) or fragment.get("type") != first["type"]:
            return False
        text, signature = fragment.get(self.key) or "", fragment.get("signature")
        if fragment.get("index") != first.get("index") and None not in (fragment.get("index"), first.get("index")):
            return False
        if first.get("signature") and (text or signature) and signature != first["signature"]:
            return False
        # MiniMax sends snapshots, and some gateways repeat the whole text beside the signature.
        if len(text) >= self._length and (signature or str(first.get("format")).startswith("MiniMax")):
            so_far = "".join(self.texts)
            if text == so_far if signature else text.startswith(so_far):
                self.texts, self._length = [], 0
        self.texts.append(text)
        self._length += len(text)
        for key, value in fragment.items():
            if first.get(key) in (None, ""):
                first[key] = value
        return True

    def value(self) -> Any:
        text = "".join(self.texts)
        return self.first | {self.key: text} if text else copy(self.first)


def _fill(merged: Object, more: Object) -> Object:
    """Add what is new in `more`, at any depth."""
    both = {key: _fill(old, more[key]) for key, old in merged.items() if type(old) is type(more.get(key)) is dict}
    return more | {key: value for key, value in merged.items() if value not in (None, "")} | both


class CallDelta(Struct, gc=False):
    """A piece of a call in an event, or a whole call in a buffered reply."""

    choice: int
    path: Path
    value: Object
    call: StreamedCall
    repeat_edits: Object | None = None
    """If it gives the whole call for a second time: what takes that out."""


class _Message:
    def __init__(self, keeps_text: bool) -> None:
        self.text = Text(is_kept=keeps_text)
        self.tracker = CallTracker()
        self.strings: dict[str, list[str]] = {}
        self.lists: dict[str, list[_Block]] = {}
        self.others: Object = {}
        self.chunks: StreamedChunks | None = None
        self.chunk_fields: list[Field] = []
        """Those of a buffered reply."""
        self.legacy_call: StreamedCall | None = None
        self.ended = False

    def take_content(self, content: Any) -> None:
        self.text.pieces += content_text(content)
        if isinstance(content, list):
            self.chunks = self.chunks or StreamedChunks()
            self.chunks.take(content)

    def take_legacy_call(self, delta: Any) -> None:
        if delta:
            self.legacy_call = self.legacy_call or StreamedCall(0, 0)
            self.legacy_call.take({"function": delta})

    def take_field(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            pieces = self.strings.setdefault(name, [])
            # Text continues, but an opaque value comes whole: the first one wins.
            if len(pieces) != 1 or not (name == "reasoning_opaque" or (value == pieces[0] and is_token(value))):
                pieces += [value] if value else []
        elif isinstance(value, list):
            blocks = self.lists.setdefault(name, [])
            for fragment in value:
                if not (blocks and blocks[-1].absorb(fragment)):
                    blocks.append(_Block(fragment))
        elif isinstance(value, dict) and isinstance(self.others.get(name), dict):
            self.others[name] = _fill(self.others[name], value)
        else:
            self.others.setdefault(name, value)

    def has_fields(self) -> bool:
        on_message = self.strings or self.lists or self.others or self.chunks or self.chunk_fields
        return bool(on_message) or self.tracker.has_fields

    def values(self) -> Object:
        values = {name: "".join(pieces) for name, pieces in self.strings.items()} | self.others
        return values | {name: [block.value() for block in blocks] for name, blocks in self.lists.items()}

    def turn(self) -> Turn:
        fields = [message_field(name, value) for name, value in self.values().items()]
        fields += self.chunks.fields() if self.chunks else self.chunk_fields
        calls = self.tracker.calls or ([self.legacy_call] if self.legacy_call else [])
        fields += [Field(name, value, call.position) for call in calls for name, value in call.fields.items()]
        return make_turn([call.call() for call in calls], self.text, fields)


class ChatAssembler(Assembler):
    def __init__(
        self, field_names: frozenset[str] = frozenset(), *, keeps_text: bool = False, forces_a_call: bool = False
    ) -> None:
        """With `keeps_text`, every key of a message is kept, and not only those in `field_names`."""
        super().__init__(keeps_text=keeps_text)
        self.call_deltas: list[CallDelta] = []
        """Those of the last event."""
        self._field_names = field_names
        self._messages: dict[int, _Message] = {}
        self._forces_a_call = forces_a_call
        self._stops: list[tuple[int, _Message]] = []
        """The choices of the last event that say `stop`, by their place in it."""
        self._is_done = False

    def is_urgent(self, run: bytes) -> object:
        return _HAS_FINISH_OR_CALLS(run) or (run[-3:] != b"}\n\n" and DONE in run)

    def followers(self, payload: bytes) -> ChatFollowers | None:
        return ChatFollowers.like(payload)

    def ends(self) -> int:
        return self._is_done + sum([message.ended for message in self._messages.values()])

    def add(self, payloads: Sequence[bytes]) -> None:
        messages, field_names = self._messages, self._field_names
        self.call_deltas, self._stops = [], []
        for reply in self._events(payloads, REPLY):
            for place, choice in enumerate(reply.choices):
                if choice.message and choice.is_whole:
                    self._take_whole(place, choice, choice.message)
                    continue
                message = messages.get(choice.index or 0) or self._message(choice.index or 0)
                delta = choice.delta or {}
                for key in delta:
                    if (value := delta[key]) is None:
                        continue
                    if key == "content":
                        message.text.pieces.append(value) if type(value) is str else message.take_content(value)
                    elif key == "tool_calls":
                        closes = message.ended or bool(choice.finish_reason)
                        self._take_calls(choice.index or 0, place, "delta", value, closes=closes)
                    elif key in field_names or (self.keeps_text and key != "role"):
                        message.take_field(key, value)
                    elif key == LEGACY_CALL:
                        message.take_legacy_call(value)
                if choice.finish_reason:
                    self._end(message, choice, place)
        is_done, has_ended = DONE in payloads, bool(messages)
        for message in messages.values():
            message.ended |= is_done
            has_ended &= message.ended
            message.text.fold()
        self.ended = has_ended
        self._is_done |= is_done

    def _message(self, index: int) -> _Message:
        if index not in self._messages:
            self._messages[index] = _Message(self.keeps_text)
        return self._messages[index]

    def _take_calls(self, index: int, place: int, key: str, deltas: list[Object], *, closes: bool = False) -> None:
        tracker = self._messages[index].tracker
        repeats = [tracker.repeated_by(delta) if closes else None for delta in deltas]
        for position, (delta, repeated) in enumerate(zip(deltas, repeats, strict=True)):
            call = repeated or tracker.add(delta, whole=key == "message")
            path = ("choices", place, key, "tool_calls", position)
            edits = tracker.take_repeat(call, delta) if repeated else None
            self.call_deltas.append(CallDelta(index, path, delta, call, edits))

    def _take_whole(self, place: int, choice: Choice, whole: Object) -> None:
        index = place if choice.index is None else choice.index
        message, calls = self._message(index), whole.get("tool_calls") or []
        if (
            message.tracker.calls or message.strings or message.lists or message.chunks
        ):  # some streams end with a copy of it all
            for position, (copied, call) in enumerate(zip(calls, message.tracker.calls, strict=False)):
                path = ("choices", place, "message", "tool_calls", position)
                self.call_deltas.append(CallDelta(index, path, copied, call))
        else:
            message.text.pieces += content_text(content := whole.get("content"))
            message.chunk_fields = CHUNKS.fields(content) if isinstance(content, list) else []
            message.take_legacy_call(whole.get(LEGACY_CALL))
            message.others |= {key: whole[key] for key in whole if key in self._field_names and whole[key] is not None}
            self._take_calls(index, place, "message", calls)
        self._end(message, choice, place)

    def _end(self, message: _Message, choice: Choice, place: int) -> None:
        message.ended = True
        if choice.finish_reason == "stop":
            self._stops.append((place, message))

    def mends(self) -> dict[Path, Any]:
        """Translators join calls whose `index` is missing or the same, and agents run no tool after `stop`."""
        edits: dict[Path, Any] = {}
        for delta in self.call_deltas:
            edits |= {(*delta.path, key): value for key, value in (delta.repeat_edits or {}).items()}
            if "delta" in delta.path and delta.value.get("index") != delta.call.index:
                edits[*delta.path, "index"] = delta.call.index
        # After a forced call, OpenAI itself says `stop`.
        for place, message in () if self._forces_a_call else self._stops:
            if message.tracker.calls and message.tracker.are_whole():
                edits["choices", place, "finish_reason"] = "tool_calls"
        return edits

    def id_places(self) -> list[IdPlace]:
        places = []
        for delta in self.call_deltas:
            if delta.repeat_edits:
                continue
            call, given = delta.call, delta.value.get("id")
            # A call that opens with neither an id nor arguments may get its id from the next delta.
            is_due = not call.has_id_place and (given is not None or call.fragments or "message" in delta.path)
            if given or is_due:
                call.has_id_place = True
                places.append(IdPlace(delta.choice, call.position, (*delta.path, "id"), given, call.name))
        return places

    def has_fields(self) -> bool:
        return any(message.has_fields() for message in self._messages.values())

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        return {index: message.turn() for index, message in self._messages.items() if message.ended or unfinished}

    def message(self) -> Object:
        """The first choice, as a buffered reply would give it."""
        message = self._message(min(self._messages, default=0))
        calls = [call.as_whole() for call in message.tracker.calls]
        whole = {"role": "assistant", "content": "".join(message.text.kept) or None} | message.values()
        return whole | ({"tool_calls": calls} if calls else {})
