"""Anthropic Messages, also behind Vertex's `rawPredict`."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field

from ..wire.values import Json, Object, decoder, elements, encode, members, parse, splice
from .base import Assembler, Dialect, Need, Request, Role, decoded
from .block_order import OURS, TEXT, call_kind, interleave, places
from .turns import Field, Text, Turn, content_pieces, field_edits, make_call, make_turn

THINKING = "thinking"
_THINKING_TYPES = ("thinking", "redacted_thinking")
_CALL_KEYS = frozenset({"cache_control", "id", "input", "name", "type"})
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _Request(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")


class Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None


class StreamEvent(Struct, gc=False):
    type: str = "message"
    index: int = 0
    delta: Delta | None = None
    content_block: Object | None = None
    content: list[Object] | None = None


EVENT = decoder(StreamEvent)


def blocks_of(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _kind(block: Object) -> str:
    kind = block["type"]
    return OURS if kind in _THINKING_TYPES else call_kind(block["name"]) if kind == "tool_use" else str(kind)


def _turn(blocks: Sequence[Object], text: Text | list[str], more: Sequence[Field] = ()) -> Turn:
    calls = [make_call(b.get("id"), b["name"], b.get("input")) for b in blocks if b["type"] == "tool_use"]
    thinking = [block for block in blocks if block["type"] in _THINKING_TYPES]
    fields = [Field(THINKING, thinking, chained=True, layout=tuple(map(_kind, blocks)))] if thinking else []
    return make_turn(calls, text, [*fields, *more])


class _MessagesAssembler(Assembler):
    ending = re.compile(rb'"message_(?:delta|stop)"')

    def __init__(self) -> None:
        self._text = Text()
        self._blocks: list[Object] = []
        self._fragments: list[list[str]] = []
        self._open: dict[int, int] = {}

    def add(self, payloads: Sequence[bytes]) -> None:
        for event in decoded(payloads, EVENT):
            if event.type == "content_block_delta" and (delta := event.delta):
                if delta.text is not None:
                    self._text.pieces.append(delta.text)
                elif (position := self._open.get(event.index)) is not None:
                    self._fragments[position].append(delta.thinking or delta.partial_json or "")
                    if delta.signature:
                        self._blocks[position]["signature"] = delta.signature
            elif event.content_block:
                self._open[event.index] = len(self._blocks)
                self._begin(event.content_block)
            elif event.type in ("message", "message_delta", "message_stop"):
                for block in event.content or ():
                    self._begin(block)
                self.ended = True
        self._text.fold()

    def _begin(self, block: Object) -> None:
        if block["type"] == TEXT:
            self._text.pieces.append(block.get("text") or "")
        needed = block["type"] in (*_THINKING_TYPES, "tool_use")
        self._blocks.append(block if needed else {"type": block["type"]})
        self._fragments.append([])

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        blocks = []
        for block, fragments in zip(self._blocks, self._fragments, strict=True):
            joined = "".join(fragments)
            if block["type"] == THINKING:
                block = block | {THINKING: (block.get(THINKING) or "") + joined}
            blocks.append(block | {"input": joined} if joined and block["type"] == "tool_use" else block)
        # Never an unfinished turn: thinking that was cut off has no signature, and the vendor would refuse it.
        return {0: _turn(blocks, self._text)} if self.ended else {}


class Messages(Dialect):
    name = "anthropic-messages"
    route = re.compile(r"(?:/messages|:(?:r|streamR)awPredict)/?$")
    history_key = "messages"
    request_shape = decoder(_Request)
    field_names: ClassVar = {Need.THINKING: (THINKING,), Need.REASONING: (THINKING,), Need.SIGNATURE: (THINKING,)}

    def read_entry(self, entry: Raw) -> tuple[Role, list[Any]]:
        message = parse(entry)
        blocks = blocks_of(message["content"])
        if message["role"] == "assistant":
            return Role.ASSISTANT, blocks
        said = [block.get("content") if block["type"] == "tool_result" else block for block in blocks]
        has_results = any(block["type"] == "tool_result" for block in blocks)
        role = Role.SYSTEM if message["role"] == "system" else Role.TOOL if has_results else Role.USER
        return role, content_pieces(said)

    def read_turn(self, parts: list[Any]) -> Turn:
        # Other keys on a call are never recorded. They are read so that one can be taken out if it is refused.
        calls = (block for block in parts if block["type"] == "tool_use")
        extras = [Field(key, call[key], at) for at, call in enumerate(calls) for key in call if key not in _CALL_KEYS]
        return _turn(parts, [block["text"] for block in parts if block["type"] == TEXT], extras)

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        content = members(entries[0])["content"]
        parsed = parse(content)
        blocks = blocks_of(parsed) if parsed else []
        raws = elements(content if isinstance(parsed, list) else encode(blocks))
        edits = field_edits(turn.fields, fields)
        positions = [position for position, block in enumerate(blocks) if block["type"] == "tool_use"]
        for call, position in enumerate(positions):
            if call in edits:
                raws[position] = Raw(splice(raws[position], edits[call]))
        if None not in edits:
            return [splice(entries[0], {"content": raws})]
        others = [(raw, kind) for raw, kind in zip(raws, map(_kind, blocks), strict=True) if kind != OURS]
        written: list[Any] = [raw for raw, _ in others]
        for thinking in (each for each in fields if each.slot == (THINKING, None)):
            where = places(thinking.layout, [kind for _, kind in others])
            written = interleave(written, zip(where, thinking.value, strict=True))
        return [splice(entries[0], {"content": written})] if written else []

    def assembler(self) -> Assembler:
        return _MessagesAssembler()

    def error(self, status: int, message: str) -> Object:
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        block = {"type": THINKING, THINKING: " " if attempt else "", "signature": ""}
        return [Field(THINKING, [block], layout=(OURS,))] if need is Need.REASONING else []

    def without_thinking(self, body: bytes) -> bytes:
        return splice(body, {THINKING: {"type": "disabled"}})
