"""Anthropic Messages, also behind Vertex's `rawPredict`."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ..wire.values import (
    REMOVE,
    UNREADABLE,
    Inside,
    Json,
    Object,
    Path,
    decoder,
    elements,
    encode,
    members,
    parse,
    splice,
    unmask,
)
from .assembler import Assembler, IdPlace, decoded
from .base import Dialect, Request, Role, user_role
from .block_order import OURS, TEXT, call_kind, interleave, places
from .refusals import Need
from .turns import Field, Text, Turn, content_pieces, field_edits, make_call, make_turn

THINKING = "thinking"
_THINKING_TYPES = ("thinking", "redacted_thinking")
_FALLBACK = "fallback"
_CALL_KEYS = frozenset({"cache_control", "id", "input", "name", "type"})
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


class _Request(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")
    thinking: Any = None
    max_tokens: Any = None
    anthropic_version: Any = None

    @property
    def is_for_a_model(self) -> bool:
        return bool(self.model or self.max_tokens or self.anthropic_version)

    @property
    def asks_for_state(self) -> bool:
        return isinstance(self.thinking, dict) and self.thinking.get("type") != "disabled"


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
        self._has_thinking = False

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        self._id_places = []
        for event in decoded(payloads, EVENT):
            self.take(event)
        self._text.fold()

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
                    block["citations"] = [*(block.get("citations") or ()), delta.citation]
        elif event.content_block:
            self._positions[event.index] = len(self._blocks)
            self._begin(event.content_block, ("content_block",))
        elif event.type in ("message", "message_delta", "message_stop"):
            for position, block in enumerate(event.content or ()):
                self._begin(block, ("content", position))
            self.ended = True

    def _begin(self, block: Object, path: Path) -> None:
        kind = block["type"]
        if kind == TEXT:
            self._text.pieces.append(block.get("text") or "")
        elif kind == "tool_use":
            self._id_places.append(IdPlace(0, self._call_count, (*path, "id"), block.get("id"), block["name"]))
            self._call_count += 1
        self._has_thinking |= kind in _THINKING_TYPES
        is_needed = self.keeps_text or kind in (*_THINKING_TYPES, "tool_use")
        self._blocks.append(block if is_needed else {"type": kind})
        self._fragments.append([])

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return self._has_thinking

    def blocks(self) -> list[Object]:
        """As a buffered reply would give them."""
        blocks = []
        for block, fragments in zip(self._blocks, self._fragments, strict=True):
            kind, joined = block["type"], "".join(fragments)
            if kind == THINKING or (kind == TEXT and joined):
                block = block | {kind: (block.get(kind) or "") + joined}
            elif joined:
                block = block | {"input": _parsed(joined)}
            blocks.append(block)
        return blocks

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        # Never an unfinished turn: thinking that was cut off has no signature, and the vendor would refuse it.
        return {0: _turn(self.blocks(), self._text)} if self.ended else {}


def _parsed(arguments: str) -> Any:
    """Text that is no JSON stays text."""
    try:
        return parse(unmask(arguments.encode()))
    except UNREADABLE:
        return arguments


class Messages(Dialect):
    name = "anthropic-messages"
    route = re.compile(r"(?:/messages|:(?:r|streamR)awPredict)/?$")
    history_key = "messages"
    request_shape = decoder(_Request)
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

    def assembler(self, request: Request) -> Assembler:
        return MessagesAssembler()

    def error(self, status: int, message: str) -> Object:
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        block = {"type": THINKING, THINKING: " " if attempt else "", "signature": ""}
        return [Field(THINKING, [block], layout=(OURS,))] if need is Need.REASONING else []

    def restorable(self, field: Field) -> Field | None:
        """After a `fallback` block, another model has taken over. The first one's thinking must stay out."""
        if _FALLBACK not in field.layout:
            return field
        cut = len(field.layout) - field.layout[::-1].index(_FALLBACK)
        before, blocks = field.layout[:cut], field.value[field.layout[:cut].count(OURS) :]
        layout = (*[kind for kind in before if kind != OURS], *field.layout[cut:])
        return replace(field, value=blocks, layout=layout) if blocks else None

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
