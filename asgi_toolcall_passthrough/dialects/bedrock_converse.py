"""Bedrock's Converse API. A block has one key, which is its kind."""

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ..wire.document import Document
from ..wire.values import REMOVE, Inside, Json, Object, Path, decoder, first_byte, members, splice
from .assembler import Assembler, IdPlace
from .base import Request, Role, user_role
from .bedrock import Bedrock
from .block_order import OURS, TEXT, call_kind
from .blocks import Blocks, keys_beyond
from .claude_thinking import REASONING_CONTENT, THINKING, for_converse
from .heads import fail_on_error
from .refusals import Fault, Need
from .turns import Field, Text, Turn, content_pieces, content_text, make_call, make_turn

_CALL, _RESULT, _CACHE_POINT = "toolUse", "toolResult", "cachePoint"
_CITED = "citationsContent"
_CALL_KEYS = frozenset({"input", "name", "toolUseId"})
_MODEL_FIELDS = "additionalModelRequestFields"
_THINKING_SWITCHES = (THINKING, "reasoning_config")
_IS_URGENT = re.compile(rb'"(?:stopReason|toolUseId)"|:exception-type|:error-code').search


def _said(blocks: Any) -> list[Any]:
    return [block for block in blocks or () if not block.get(_CACHE_POINT)]


def _call_in(block: Object) -> Object:
    """Empty unless the block is a call that the client answers."""
    use: Object = block.get(_CALL) or {}
    return {} if use.get("type") == "server_tool_use" else use


def _text_in(block: Object) -> list[str]:
    return content_text([block, *((block.get(_CITED) or {}).get("content") or ())])


class _Request(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")
    model_fields: Any = field(default=None, name=_MODEL_FIELDS)

    def __post_init__(self) -> None:
        self.system = _said(self.system) if isinstance(self.system, list) else self.system

    @property
    def asks_for_state(self) -> bool:
        return isinstance(self.model_fields, dict) and any(map(self.model_fields.get, _THINKING_SWITCHES))


class _ConverseBlocks(Blocks):
    groups: ClassVar = {REASONING_CONTENT: True}

    def kind(self, block: Object) -> str:
        kind = next((key for key, value in block.items() if value is not None), TEXT)
        return call_kind(block[kind]["name"]) if _call_in(block) else TEXT if kind == _CITED else kind

    def group(self, block: Object) -> str | None:
        return REASONING_CONTENT if block.get(REASONING_CONTENT) else None

    def unknown_keys(self, block: Object) -> Object:
        return keys_beyond(_CALL_KEYS, _call_in(block))

    def with_keys(self, block: Raw, keys: Object) -> Json:
        return splice(block, {_CALL: Inside(keys)})


_BLOCKS = _ConverseBlocks()


def _turn(blocks: Sequence[Object], text: Text | list[str]) -> Turn:
    uses = filter(None, map(_call_in, blocks))
    calls = [make_call(use.get("toolUseId"), use["name"], use.get("input")) for use in uses]
    return make_turn(calls, text, _BLOCKS.fields(blocks))


def _is_taken_back(block: Object) -> bool:
    """DeepSeek R1 and Nova issue reasoning with no signature, and refuse it in a request."""
    reasoning = block.get(REASONING_CONTENT)
    return not reasoning or bool(
        reasoning.get("redactedContent") or (reasoning.get("reasoningText") or {}).get("signature")
    )


class _Event(Struct, rename="camel", gc=False):
    """A frame's header names its event, but so do the keys that it has."""

    content_block_index: int = 0
    start: Object | None = None
    delta: Object | None = None
    stop_reason: Any = None
    output: Object | None = None


_EVENT = decoder(_Event)


class _StreamedBlock:
    def __init__(self, start: Object) -> None:
        self.start = start
        self.pieces: dict[str, list[str]] = {}

    def take(self, fragments: Object) -> None:
        for key, piece in fragments.items():
            if isinstance(piece, str):
                self.pieces.setdefault(key, []).append(piece)

    def whole(self) -> Object:
        if _CALL in self.start:
            return {_CALL: self.start[_CALL] | {"input": "".join(self.pieces.get("input", ()))}}
        if REASONING_CONTENT not in self.start:
            return self.start
        if redacted := self.pieces.get("redactedContent"):  # each piece is base64 by itself
            return {REASONING_CONTENT: {"redactedContent": b64encode(b"".join(map(b64decode, redacted))).decode()}}
        said = {key: "".join(self.pieces.get(key, ())) for key in (TEXT, "signature")}
        return {REASONING_CONTENT: {"reasoningText": said}}


class _ConverseAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._text = Text()
        self._streamed: dict[int, _StreamedBlock] = {}
        self._buffered: list[Object] = []
        self._call_count = 0
        self._has_state = False
        self._id_places: list[IdPlace] = []

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        fail_on_error(payloads)
        self._id_places = []
        for event in self._events(payloads, _EVENT):
            if event.delta:
                self._take_delta(event.content_block_index, event.delta)
            elif event.start:
                self._streamed[event.content_block_index] = _StreamedBlock(event.start)
                self._note_state(event.start)
                self._note_id(event.start, ("start",))
            elif event.output:
                self._buffered = (event.output.get("message") or {}).get("content") or []
                for position, block in enumerate(self._buffered):
                    self._text.pieces += _text_in(block)
                    self._note_state(block)
                    self._note_id(block, ("output", "message", "content", position))
            self.ended |= bool(event.stop_reason or event.output)
        self._text.fold()

    def _take_delta(self, index: int, delta: Object) -> None:
        kind, value = next(iter(delta.items()))
        if index not in self._streamed:  # text and reasoning have no start event
            self._streamed[index] = _StreamedBlock({kind: ""})
        if kind == TEXT:
            self._text.pieces.append(value)
        elif kind in (_CALL, REASONING_CONTENT):
            self._streamed[index].take(value)
            self._has_state |= bool(value.get("signature") or value.get("redactedContent"))

    def _note_state(self, block: Object) -> None:
        self._has_state |= bool(_is_taken_back(block) and (_BLOCKS.group(block) or _BLOCKS.unknown_keys(block)))

    def _note_id(self, block: Object, path: Path) -> None:
        if use := _call_in(block):
            self._id_places.append(
                IdPlace(0, self._call_count, (*path, _CALL, "toolUseId"), use.get("toolUseId"), use["name"])
            )
            self._call_count += 1

    def _blocks(self) -> list[Object]:
        return list(filter(_is_taken_back, self._buffered or [block.whole() for block in self._streamed.values()]))

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return self._has_state

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        return {0: _turn(self._blocks(), self._text)} if self.ended else {}


class BedrockConverse(Bedrock):
    name = "bedrock-converse"
    route = re.compile(r"/model/.{1,2048}/converse(?:-stream)?/?$")
    history_key = "messages"
    request_shape = decoder(_Request)
    field_names: ClassVar = {Need.THINKING: (REASONING_CONTENT,), Need.ITEMS: (REASONING_CONTENT,)}
    refusals = (
        (r"cannot contain reasoning content|reasoningText\.signature field", Fault.INVALID, Need.ITEMS),
        (r"doesn't support the reasoningContent", Fault.INVALID, Need.THINKING),
    )

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        blocks = _said(entry["content"])
        if entry["role"] == "assistant":
            return Role.ASSISTANT, blocks
        said = [block[_RESULT].get("content") if block.get(_RESULT) else block for block in blocks]
        results = sum([bool(block.get(_RESULT)) for block in blocks])
        return Role.SYSTEM if entry["role"] == "system" else user_role(results, len(blocks)), content_pieces(said)

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        return {
            ("content", position, kind, "toolUseId"): block[kind].get("toolUseId")
            for position, block in enumerate(entry["content"])
            for kind in (_CALL, _RESULT)
            if block.get(kind)
        }

    def read_turn(self, parts: list[Any]) -> Turn:
        return _turn(parts, [piece for block in parts for piece in _text_in(block)])

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        return _BLOCKS.write_content(entries[0], turn, fields)

    def take_over(self, field: Field) -> Field | None:
        if field.name != THINKING or OURS not in field.layout or "fallback" in field.layout:
            return None
        blocks = list(map(for_converse, field.value))
        return replace(field, name=REASONING_CONTENT, value=blocks) if all(map(_is_taken_back, blocks)) else None

    def without_thinking(self, body: bytes) -> bytes:
        if first_byte(members(body).get(_MODEL_FIELDS, b"")) != b"{":
            return body
        return splice(body, {_MODEL_FIELDS: Inside(dict.fromkeys(_THINKING_SWITCHES, REMOVE))})

    def assembler(self, request: Request) -> Assembler:
        return _ConverseAssembler()


class ConverseCount(BedrockConverse):
    """CountTokens, whose body holds a Converse request."""

    route = route_without_turn = re.compile(r"/model/.{1,2048}/count-tokens/?$")

    def open(self, body: bytes, text: bytes) -> Document:
        return self.open_inside(body, text, "input", "converse")
