"""Anthropic Messages, also behind Vertex's `rawPredict`."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ..wire.values import (
    REMOVE,
    Inside,
    Json,
    Object,
    Path,
    decoder,
    members,
    parse,
    splice,
)
from .assembler import Assembler, IdPlace
from .base import Dialect, Request, Role, user_role
from .block_order import OURS, TEXT, call_kind
from .blocks import Blocks, keys_beyond
from .claude_thinking import REASONING_CONTENT, THINKING, for_messages
from .field_values import strings
from .refusals import Need
from .turns import SUMMARY, Field, Text, Turn, content_pieces, content_text, make_call, make_turn, parsed_arguments

_THINKING_TYPES = ("thinking", "redacted_thinking")
_FALLBACK = "fallback"
_OPAQUE = "opaque blocks"
_MESSAGE_TYPES = frozenset({TEXT, _FALLBACK, "container_upload", "document", "image", "tool_use"})
"""With the vendor's own tools and their results, which clients clear on purpose, these are the message itself."""
_MESSAGE_KEYS = frozenset({"cache_control", "citations", "id", "input", "name", "text", "type"})
_ID_KEYS = {"tool_use": "id", "tool_result": "tool_use_id"}
_IS_URGENT = re.compile(rb'"(?:message_delta|message_stop|tool_use)"').search
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class MessagesRequest(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")
    thinking: Any = None
    max_tokens: Any = None
    anthropic_version: Any = None
    context_management: Any = None

    @property
    def is_for_a_model(self) -> bool:
        return bool(self.model or self.max_tokens or self.anthropic_version)

    @property
    def asks_for_state(self) -> bool:
        return isinstance(self.thinking, dict) and self.thinking.get("type") != "disabled"

    @property
    def asks_for_summaries(self) -> bool:
        return any(text.startswith("compact") for key, text in strings(self.context_management) if key == "type")


class Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Object | None = None


class StreamEvent(Struct, gc=False):
    type: str = "message"
    index: int = 0
    delta: Delta | None = None
    content_block: Object | None = None
    content: list[Object] | None = None


class _AnyDelta(Struct, gc=False):
    index: int
    delta: Object


EVENT, _ANY_DELTA = decoder(StreamEvent), decoder(_AnyDelta)


def blocks_of(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


class _MessagesBlocks(Blocks):
    groups: ClassVar = {SUMMARY: False, _OPAQUE: False, THINKING: True}

    def kind(self, block: Object) -> str:
        return call_kind(block["name"]) if block["type"] == "tool_use" else str(block["type"])

    def group(self, block: Object) -> str | None:
        kind = block["type"]
        if kind in _MESSAGE_TYPES or kind.endswith(("_tool_use", "_result")):
            return None
        return THINKING if kind in _THINKING_TYPES else SUMMARY if kind == "compaction" else _OPAQUE

    def unknown_keys(self, block: Object) -> Object:
        has_known_shape = block["type"] == TEXT or block["type"].endswith("tool_use")
        return keys_beyond(_MESSAGE_KEYS, block) if has_known_shape else {}


_BLOCKS = _MessagesBlocks()


def _turn(blocks: Sequence[Object], text: Text | list[str]) -> Turn:
    calls = [make_call(b.get("id"), b["name"], b.get("input")) for b in blocks if b["type"] == "tool_use"]
    return make_turn(calls, text, _BLOCKS.fields(blocks))


class MessagesAssembler(Assembler):
    def __init__(self, *, keeps_text: bool = False) -> None:
        super().__init__(keeps_text=keeps_text)
        self._text = Text()
        self._blocks: list[Object] = []
        self._fragments: list[list[str]] = []
        self._positions: dict[int, int] = {}
        """In those two lists, by a block's index in the stream."""
        self._call_count = 0
        self._id_places: list[IdPlace] = []
        self._has_state = self._has_stopped = False
        self._opaque: dict[int, dict[str, list[Any]]] = {}
        """For the position of each block of an unknown kind, the values that its deltas gave for each key."""

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        self._id_places = []
        for event in self._events(payloads, EVENT):
            self.take(event)
        self._text.fold()
        for other in self._events(payloads, _ANY_DELTA) if self._opaque else ():
            if (pieces := self._opaque.get(self._positions.get(other.index, -1))) is not None:
                for key in other.delta.keys() - {"type"}:
                    pieces.setdefault(key, []).append(other.delta[key])

    def take(self, event: StreamEvent) -> None:
        if event.type == "content_block_delta" and (delta := event.delta):
            if delta.text is not None and not self.keeps_text:
                self._text.pieces.append(delta.text)
            elif (position := self._positions.get(event.index)) is not None:
                self._fragments[position].append(delta.text or delta.thinking or delta.partial_json or "")
                if delta.signature:
                    self._blocks[position]["signature"] = delta.signature
                elif delta.citation:
                    block = self._blocks[position]
                    block["citations"] = block.get("citations") or []
                    block["citations"].append(delta.citation)
        elif event.content_block:
            self._positions[event.index] = len(self._blocks)
            self._begin(event.content_block, ("content_block",))
        elif event.type in ("message", "message_delta", "message_stop"):
            for position, block in enumerate(event.content or ()):
                self._begin(block, ("content", position))
            self.ended = True
            self._has_stopped |= event.type == "message_stop"

    def ends(self) -> int:
        return self.ended + self._has_stopped

    def _begin(self, block: Object, path: Path) -> None:
        kind = block["type"]
        if kind == TEXT:
            self._text.pieces += content_text(block.get("text"))
        elif kind == "tool_use":
            self._id_places.append(IdPlace(0, self._call_count, (*path, "id"), block.get("id"), block["name"]))
            self._call_count += 1
        group, keys = _BLOCKS.group(block), _BLOCKS.unknown_keys(block)
        if group in (SUMMARY, _OPAQUE):
            self._opaque[len(self._blocks)] = {}
        self._has_state |= bool(group or keys)
        is_needed = self.keeps_text or group or kind == "tool_use"
        self._blocks.append(block if is_needed else {"type": kind} | keys)
        self._fragments.append([])

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return self._has_state

    def blocks(self) -> list[Object]:
        """As a buffered reply would give them."""
        blocks = []
        for position, (block, fragments) in enumerate(zip(self._blocks, self._fragments, strict=True)):
            kind, joined = block["type"], "".join(fragments)
            if position in self._opaque:
                block = _with_deltas(block, self._opaque[position])
            elif kind == THINKING or (kind == TEXT and joined):
                block = block | {kind: (block.get(kind) or "") + joined}
            elif joined:
                block = block | {"input": parsed_arguments(joined)}
            blocks.append(block)
        return blocks

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        # Never an unfinished turn: thinking that was cut off has no signature, and the vendor would refuse it.
        return {0: _turn(self.blocks(), self._text)} if self.ended else {}


def _with_deltas(block: Object, deltas: dict[str, list[Any]]) -> Object:
    """Strings append, as they do in every kind of block that is known. Of other values, the last one counts."""
    whole = dict(block)
    for key, pieces in deltas.items():
        if given := [piece for piece in (block.get(key), *pieces) if piece is not None]:
            whole[key] = "".join(given) if all(isinstance(piece, str) for piece in given) else given[-1]
    if "partial_json" in whole:
        whole["input"] = parsed_arguments(whole.pop("partial_json"))
    return whole


class Messages(Dialect):
    name = "anthropic-messages"
    route = re.compile(r"(?:/messages|:(?:r|streamR)awPredict)/?$")
    route_without_turn = re.compile(r"(?:/messages/count_tokens|/count-tokens:rawPredict)/?$")
    history_key = "messages"
    request_shape = decoder(MessagesRequest)
    field_names: ClassVar = {Need.THINKING: (THINKING,), Need.REASONING: (THINKING,), Need.SIGNATURE: (THINKING,)}
    home_family = "claude"

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        blocks = blocks_of(entry["content"])
        if entry["role"] == "assistant":
            return Role.ASSISTANT, blocks
        said = [block.get("content") if block["type"] == "tool_result" else block for block in blocks]
        results = sum([block["type"] == "tool_result" for block in blocks])
        role = Role.SYSTEM if entry["role"] == "system" else user_role(results, len(blocks))
        return role, content_pieces(said)

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        return {
            ("content", position, key): block.get(key)
            for position, block in enumerate(blocks_of(entry["content"]))
            if (key := _ID_KEYS.get(block["type"]))
        }

    def read_turn(self, parts: list[Any]) -> Turn:
        return _turn(parts, [block["text"] for block in parts if block["type"] == TEXT])

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        return _BLOCKS.write_content(entries[0], turn, fields)

    def assembler(self, request: Request) -> Assembler:
        return MessagesAssembler()

    def error(self, status: int, message: str) -> Object:
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        block = {"type": THINKING, THINKING: " " if attempt else "", "signature": ""}
        return [Field(THINKING, [block], layout=(OURS,))] if need is Need.REASONING else []

    def restorable(self, field: Field) -> Field | None:
        """After a `fallback` block, another model has taken over. The first one's thinking must stay out."""
        if field.name != THINKING or _FALLBACK not in field.layout:
            return field
        cut = len(field.layout) - field.layout[::-1].index(_FALLBACK)
        before, blocks = field.layout[:cut], field.value[field.layout[:cut].count(OURS) :]
        layout = (*[kind for kind in before if kind != OURS], *field.layout[cut:])
        return replace(field, value=blocks, layout=layout) if blocks else None

    def take_over(self, field: Field) -> Field | None:
        if field.name == REASONING_CONTENT:
            return replace(field, name=THINKING, value=list(map(for_messages, field.value)))
        return self.restorable(field) if field.name == THINKING and field.layout else None

    def without_thinking(self, body: bytes) -> bytes:
        edits: Object = {THINKING: {"type": "disabled"}}
        management = parse(members(body).get("context_management", b"null"))
        asked = management.get("edits") or [] if isinstance(management, dict) else []
        if needing := [at for at, edit in enumerate(asked) if str(edit.get("type")).startswith("clear_thinking")]:
            is_all = len(needing) == len(asked) and len(management) == 1
            edits["context_management"] = (
                REMOVE if is_all else Inside({"edits": Inside(dict.fromkeys(needing, REMOVE))})
            )
        return splice(body, edits)
