"""Merge a Chat Completions reply, buffered or streamed, into one turn for each choice."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Any

from msgspec import Struct

from ...wire.values import Object, decoder
from ..base import Assembler, decoded
from ..field_values import is_base64
from ..turns import Field, Text, Turn, content_text, make_turn
from .calls import CallTracker

DONE = b"[DONE]"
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
        if text and (signature or str(first.get("format")).startswith("MiniMax")):
            so_far = "".join(self.texts)
            self.texts = [] if (text == so_far if signature else text.startswith(so_far)) else [so_far]
        self.texts.append(text)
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


class _Message:
    def __init__(self) -> None:
        self.text = Text()
        self.tracker = CallTracker()
        self.strings: dict[str, list[str]] = {}
        self.lists: dict[str, list[_Block]] = {}
        self.others: Object = {}
        self.ended = False

    def take_field(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            pieces = self.strings.setdefault(name, [])
            # Text continues, but an opaque value comes whole: the first one wins.
            if len(pieces) != 1 or not (name == "reasoning_opaque" or _repeats_token(pieces[0], value)):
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

    def turn(self) -> Turn:
        values = {name: "".join(pieces) for name, pieces in self.strings.items()} | self.others
        values |= {name: [block.value() for block in blocks] for name, blocks in self.lists.items()}
        fields = [message_field(name, value) for name, value in values.items()]
        calls = self.tracker.calls
        fields += [Field(name, value, call.position) for call in calls for name, value in call.fields.items()]
        return make_turn([call.call() for call in calls], self.text, fields)


def _repeats_token(first: str, value: str) -> bool:
    return value == first and len(value) >= 16 and is_base64(value)


class ChatAssembler(Assembler):
    ending = re.compile(rb'finish_reason"\s*:\s*"[^"]')

    def __init__(self, field_names: frozenset[str]) -> None:
        self._field_names = field_names
        self._messages: defaultdict[int, _Message] = defaultdict(_Message)

    def add(self, payloads: Sequence[bytes]) -> None:
        self.take(decoded(payloads, REPLY), done=DONE in payloads)

    def take(self, replies: Sequence[Reply], *, done: bool = False) -> None:
        messages, field_names = self._messages, self._field_names
        for reply in replies:
            for choice in reply.choices:
                if choice.message and choice.is_whole:
                    self._take_whole(
                        choice.message, reply.choices.index(choice) if choice.index is None else choice.index
                    )
                    continue
                message = messages[choice.index or 0]
                delta = choice.delta or {}
                for key in delta:
                    if (value := delta[key]) is None:
                        continue
                    if key == "content":
                        message.text.pieces.append(value if type(value) is str else "".join(content_text(value)))
                    elif key in field_names:
                        message.take_field(key, value)
                    elif key == "tool_calls":
                        for call in value:
                            message.tracker.add(call)
                if choice.finish_reason:
                    message.ended = True
        for message in messages.values():
            message.ended |= done
            message.text.fold()
        self.ended = bool(messages) and all(message.ended for message in messages.values())

    def _take_whole(self, whole: Object, index: int) -> None:
        message = self._messages[index]
        if not (message.tracker.calls or message.strings or message.lists):  # some streams end with a copy of it all
            message.text.pieces += content_text(whole.get("content"))
            message.others |= {key: whole[key] for key in whole if key in self._field_names and whole[key] is not None}
            for call in whole.get("tool_calls") or ():
                message.tracker.add(call, whole=True)
        message.ended = True

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        return {index: message.turn() for index, message in self._messages.items() if message.ended or unfinished}
