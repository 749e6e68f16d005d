"""OpenAI Responses."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, ClassVar

from msgspec import Raw, Struct, field

from ..wire.values import REMOVE, Json, Object, decoder, dump, parse, splice
from .base import Assembler, Dialect, Need, Request, Role, decoded
from .block_order import OURS, TEXT, align, call_kind, interleave
from .chat import openai_error
from .turns import Call, Field, Text, Turn, content_pieces, content_text, make_call, make_turn

REASONING = "reasoning"
ITEM_IDS = "item ids"
_CALL_TYPES = ("function_call", "custom_tool_call")
_PAIRING_KEYS = ("id", "phase")
ENDINGS = ("response.completed", "response.incomplete")


class _Request(Request, kw_only=True):
    entries: list[Raw] | str = field(name="input")
    system: Any = field(default=None, name="instructions")
    continues: Any = field(default=None, name="previous_response_id")
    conversation: Any = None

    def __post_init__(self) -> None:
        self.continues = self.continues or self.conversation


class _Response(Struct, gc=False):
    output: list[Object] | None = None


class _Event(_Response, gc=False):
    type: str = ""
    output_index: int | None = None
    item: Object | None = None
    response: _Response | None = None


_IS_DELTA = re.compile(rb'\{\s*"type":\s*"[\w.]+\.delta"').match  # saves parsing most frames
_EVENT = decoder(_Event)


def _kind(item: Object) -> str:
    kind = item.get("type") or "message"
    if kind == REASONING or (kind == "item_reference" and item["id"].startswith("rs_")):
        return OURS
    return call_kind(item["name"]) if kind in _CALL_TYPES else TEXT if kind == "message" else str(kind)


def _call(item: Object) -> Call:
    return make_call(item.get("call_id"), item["name"], item.get("arguments") or item.get("input"))


def _call_marks(item: Object) -> list[str]:
    """Either one tells that an item is the same call."""
    return [(call := _call(item)).id, call.arguments.hex()] if item.get("type") in _CALL_TYPES else []


def _turn(items: Sequence[Object], text: Text | list[str], more: Sequence[Field] = (), also: Any = None) -> Turn:
    layout = tuple(map(_kind, items))
    reasoning = [item for item, kind in zip(items, layout, strict=True) if kind == OURS]
    fields = list(more)
    if reasoning:
        notes = [[{key: item[key] for key in _PAIRING_KEYS if item.get(key)}, _call_marks(item)] for item in items]
        fields.append(Field(REASONING, reasoning, layout=layout, notes=notes, also=None if also == reasoning else also))
    return make_turn([_call(item) for item in items if item.get("type") in _CALL_TYPES], text, fields)


class _ResponsesAssembler(Assembler):
    ending = re.compile(rb'"response\.(?:completed|incomplete)"')

    def __init__(self) -> None:
        self._text = Text()
        self._items: dict[int, Object] = {}
        self._final_reasoning: list[Object] | None = None

    def add(self, payloads: Sequence[bytes]) -> None:
        for event in decoded(filterfalse(_IS_DELTA, payloads), _EVENT):
            if event.type == "response.output_item.done" and event.item:
                self._keep(len(self._items) if event.output_index is None else event.output_index, event.item)
            elif event.type in ENDINGS or event.output is not None:
                output = (event.response or event).output or []
                # The closing event holds another ciphertext, as valid as the one in `output_item.done`.
                self._final_reasoning = [item for item in output if item.get("type") == REASONING]
                for index, item in enumerate(() if self._items else output):
                    self._keep(index, item)
                self.ended = True

    def _keep(self, index: int, item: Object) -> None:
        if item.get("type") not in (REASONING, *_CALL_TYPES):
            self._text.pieces += content_text(item.get("content")) if _kind(item) == TEXT else []
            self._text.fold()
            item = {key: item.get(key) for key in ("type", *_PAIRING_KEYS)}
        self._items[index] = item

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        items = [self._items[index] for index in sorted(self._items)]
        return {0: _turn(items, self._text, also=self._final_reasoning)} if self.ended or (unfinished and items) else {}


def _pair(reasoning: Field, items: Sequence[Object]) -> tuple[list[tuple[int, bytes]], dict[int, Object]]:
    """Where each reasoning item goes, and the ids that go with them. None goes without the item that followed it."""
    layout, notes = reasoning.layout, reasoning.notes
    if notes is None:
        return [(0, dump(item)) for item in reasoning.value], {}
    aligned = align(layout, [_kind(item) for item in items])
    placed, keys = [], {}
    waiting: list[Object] = []
    values, paired = iter(reasoning.value), False
    for position, kind in enumerate(layout):
        if kind == OURS:
            waiting.append(next(values))
            continue
        at = aligned.get(position)
        pairing, marks = notes[position]
        if (
            at is not None
            and marks
            and not any(a and a == b for a, b in zip(marks, _call_marks(items[at]), strict=True))
        ):
            at = None
        if waiting:
            # An item with no content is a pointer, which fails unless the vendor stored the response.
            pointed_to = at is not None and items[at].get("id") == pairing.get("id")
            usable = [item for item in waiting if pointed_to or item.get("encrypted_content") or item.get("content")]
            paired = at is not None and bool(usable)
            placed += [(at, dump(item)) for item in usable if at is not None]
            waiting = []
        if paired and at is not None:
            keys[at] = {key: value for key, value in pairing.items() if items[at].get(key) != value}
    return sorted(placed, key=lambda pair: pair[0]), keys


class Responses(Dialect):
    name = "openai-responses"
    route = re.compile(r"/responses/?$")
    history_key = "input"
    request_shape = decoder(_Request)
    joins_entries = True
    field_names: ClassVar = {Need.THINKING: (REASONING,), Need.REASONING: (REASONING,), Need.PAIRING: (ITEM_IDS,)}

    def read_entry(self, entry: Raw) -> tuple[Role, list[Any]]:
        item = parse(entry)
        if isinstance(item, str):
            return Role.USER, content_pieces(item)
        role, kind = item.get("role"), item.get("type") or ""
        if role == "assistant" or kind.endswith("_call") or kind in (REASONING, "item_reference", "mcp_list_tools"):
            return Role.ASSISTANT, [item]
        if role:
            return Role.USER if role == "user" else Role.SYSTEM, content_pieces(item.get("content"))
        return Role.TOOL, content_pieces(item.get("output", item))

    def read_turn(self, parts: list[Any]) -> Turn:
        text = [piece for item in parts if _kind(item) == TEXT for piece in content_text(item.get("content"))]
        # Ids are never recorded alone. They are read so that they can be taken out if their reasoning is gone.
        ids = [{"id": item["id"]} for item in parts if item.get("id") and _has_optional_id(item)]
        return _turn(parts, text, [Field(ITEM_IDS, ids)] if ids else [])

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        old, new = ({each.name: each for each in group} for group in (turn.fields, fields))
        pairs = [(entry, parse(entry)) for entry in entries]
        placed: list[tuple[int, bytes]] = []
        keys: dict[int, Object] = {}
        if old.get(REASONING) != new.get(REASONING):
            pairs = [(entry, item) for entry, item in pairs if _kind(item) != OURS]
            if REASONING in new:
                placed, keys = _pair(new[REASONING], [item for _, item in pairs])
        if ITEM_IDS in old and (ITEM_IDS not in new or (REASONING in old and REASONING not in new)):
            keys = {at: {"id": REMOVE} for at, (_, item) in enumerate(pairs) if _has_optional_id(item)}
        elif REASONING in new and not placed:
            return entries
        written: list[Json] = [_with_keys(*pair, keys.get(at)) for at, pair in enumerate(pairs)]
        return interleave(written, placed)

    def assembler(self) -> Assembler:
        return _ResponsesAssembler()

    def error(self, status: int, message: str) -> Object:
        return openai_error(status, message)

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        item = {"type": REASONING, "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}
        return [Field(REASONING, [item])] if need is Need.REASONING else []


def _has_optional_id(item: Object) -> bool:
    return item.get("type") in _CALL_TYPES or _kind(item) == TEXT


def _with_keys(entry: Raw, item: Object, keys: Object | None) -> Json:
    if keys and _kind(item) == TEXT and keys.get("id", REMOVE) is not REMOVE and not item.get("type"):
        keys = {key: value for key, value in keys.items() if key != "id"}  # the short form of a message has no id
    return splice(entry, keys) if keys else entry
