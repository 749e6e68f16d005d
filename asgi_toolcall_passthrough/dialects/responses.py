"""OpenAI Responses."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, ClassVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ..wire.values import REMOVE, Json, Object, Path, decoder, dump, parse, splice
from .assembler import Assembler, IdPlace
from .base import Dialect, Request, Role
from .block_order import OURS, TEXT, align, call_kind, interleave, is_call
from .blocks import key_edits, key_fields, keys_beyond
from .chat import openai_error
from .refusals import Fault, Need
from .turns import Call, Field, Text, Turn, content_pieces, content_text, make_call, make_turn, pair_calls

REASONING = "reasoning"
ITEM_IDS = "item ids"
_NAMED_CALLS = ("function_call", "custom_tool_call")
_ARGUMENT_KEYS = ("arguments", "input", "operation", "action", "actions")
# `created_by` is only for output: OpenAI refuses it in a request.
_KNOWN_KEYS = frozenset({*_ARGUMENT_KEYS, "call_id", "content", "created_by", "id", "name", "role", "status", "type"})
_CLIENT_OUTPUTS = frozenset(
    f"{kind}_call_output" for kind in ("function", "custom_tool", "computer", "local_shell", "apply_patch")
)
_PAIRING_KEYS = ("id", "phase")
ENDINGS = ("response.completed", "response.incomplete")


class _Request(Request, kw_only=True):
    entries: list[Raw] | str = field(name="input")
    system: Any = field(default=None, name="instructions")
    continues: Any = field(default=None, name="previous_response_id")
    include: Any = None
    prompt: Any = None
    reasoning: Any = None

    def __post_init__(self) -> None:
        self.continues = self.continues or self.conversation

    @property
    def is_for_a_model(self) -> bool:
        return bool(self.model or self.continues or self.prompt or self.system or isinstance(self.entries, list))

    @property
    def asks_for_state(self) -> bool:
        return bool(self.reasoning) or "reasoning.encrypted_content" in str(self.include)


class _Response(Struct, gc=False):
    output: list[Object] | None = None


class _Event(_Response, gc=False):
    type: str = ""
    output_index: int | None = None
    item: Object | None = None
    response: _Response | None = None
    call_id: Any = None


_IS_DELTA = re.compile(rb'\{\s*"type":\s*"[\w.]+\.delta"').match  # saves parsing most frames
_IS_URGENT = re.compile(rb'"(?:response\.(?:completed|incomplete)|call_id|function_call|custom_tool_call)"').search
_EVENT = decoder(_Event)


def _kind(item: Object) -> str:
    kind = item.get("type") or "message"
    if kind == REASONING or (kind == "item_reference" and item["id"].startswith("rs_")):
        return OURS
    return call_kind(item["name"]) if kind in _NAMED_CALLS else TEXT if kind == "message" else str(kind)


def _is_call(item: Object) -> bool:
    """Whether it is an item that the client answers, as far as it tells by itself."""
    kind = item.get("type") or ""
    return kind in _NAMED_CALLS or bool(
        kind.endswith("_call") and item.get("call_id") and item.get("execution") != "server"
    )


def _call(item: Object) -> Call:
    name = item["name"] if item["type"] in _NAMED_CALLS else item["type"]
    return make_call(item.get("call_id"), name, next(filter(None, map(item.get, _ARGUMENT_KEYS)), None))


def _call_marks(item: Object) -> list[str]:
    """Either one tells that an item is the same call."""
    return [(call := _call(item)).id, call.arguments.hex()] if _is_call(item) else []


def _holder_kinds(items: Sequence[Object]) -> list[str]:
    return [call_kind("") if _is_call(item) else _kind(item) for item in items]


def _unknown_keys(item: Object) -> Object:
    return keys_beyond(_KNOWN_KEYS, item) if _has_optional_id(item) else {}


def _turn(items: Sequence[Object], text: Text | list[str], more: Sequence[Field] = (), also: Any = None) -> Turn:
    layout = tuple(map(_kind, items))
    reasoning = [item for item, kind in zip(items, layout, strict=True) if kind == OURS]
    fields = list(more)
    if reasoning:
        notes = [[{key: item[key] for key in _PAIRING_KEYS if item.get(key)}, _call_marks(item)] for item in items]
        fields.append(Field(REASONING, reasoning, layout=layout, notes=notes, also=None if also == reasoning else also))
    if any(keys := list(map(_unknown_keys, items))):
        fields += key_fields(_holder_kinds(items), keys)
    calls = list(filter(_is_call, items))
    turn = make_turn(list(map(_call, calls)), text, fields)
    named = tuple([call for call, item in zip(turn.calls, calls, strict=True) if item["type"] in _NAMED_CALLS])
    return turn if named == turn.calls else replace(turn, format_1=replace(turn.in_format_1(), calls=named))


class ResponsesAssembler(Assembler):
    def __init__(self, *, keeps_text: bool = False) -> None:
        super().__init__(keeps_text=keeps_text)
        self._text = Text()
        self._items: dict[int, Object] = {}
        self._final_reasoning: list[Object] | None = None
        self._call_positions: dict[int, int] = {}
        """Each call's position among the calls, by its `output_index`."""
        self._id_places: list[IdPlace] = []
        self._has_reasoning = False

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        self._id_places = []
        # Deltas are not parsed, unless one comes alone: then it may repeat a call's id.
        for event in self._events(filterfalse(_IS_DELTA, payloads) if len(payloads) > 1 else payloads, _EVENT):
            index = len(self._items) if event.output_index is None else event.output_index
            if event.item:
                self._take_item(index, event.item, is_done=event.type == "response.output_item.done")
            elif event.type in ENDINGS or event.output is not None:
                self.take_output((event.response or event).output or [], ("response",) if event.response else ())
            elif event.call_id and index in self._call_positions:
                self._id_places.append(IdPlace(0, self._call_positions[index], ("call_id",), event.call_id, ""))

    def _take_item(self, index: int, item: Object, *, is_done: bool) -> None:
        self._has_reasoning |= item.get("type") == REASONING
        if _is_call(item) and (is_done or item.get("call_id") is not None):
            position = self._call_positions.setdefault(index, len(self._call_positions))
            self._note_id(position, ("item",), item)
        if is_done:
            self._keep(index, item)

    def take_output(self, output: list[Object], path: Path = ()) -> None:
        # The closing event holds another ciphertext, as valid as the one in `output_item.done`.
        self._final_reasoning = [item for item in output if item.get("type") == REASONING]
        self._has_reasoning |= bool(self._final_reasoning)
        calls = [(index, item) for index, item in enumerate(output) if _is_call(item)]
        for position, (index, item) in enumerate(calls):
            self._note_id(position, (*path, "output", index), item)
        for index, item in enumerate(() if self._items else output):
            self._keep(index, item)
        self.ended = True

    def _note_id(self, position: int, path: Path, item: Object) -> None:
        # Another kind may be one that the vendor runs itself. Then its output, later in the reply, has the same id.
        if item["type"] in _NAMED_CALLS:
            self._id_places.append(
                IdPlace(0, position, (*path, "call_id"), item.get("call_id"), item.get("name") or "")
            )

    def _keep(self, index: int, item: Object) -> None:
        if not self.keeps_text and item.get("type") != REASONING and not _is_call(item):
            self._text.pieces += content_text(item.get("content")) if _kind(item) == TEXT else []
            self._text.fold()
            item = {key: item.get(key) for key in ("type", *_PAIRING_KEYS)} | _unknown_keys(item)
        self._items[index] = item

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return self._has_reasoning

    def items(self) -> list[Object]:
        """As a buffered reply would give them."""
        return [self._items[index] for index in sorted(self._items)]

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        is_due = self.ended or (unfinished and self._items)
        return {0: _turn(self.items(), self._text, also=self._final_reasoning)} if is_due else {}


def _align_items(layout: Sequence[str], notes: Any, items: Sequence[Object]) -> dict[int, int]:
    """Map issued positions to present ones. A call is known by its id or its arguments, wherever it stands now."""
    aligned = align(layout, [_kind(item) for item in items])
    issued = {
        position: Call(marks[0], "", bytes.fromhex(marks[1])) for position, (_, marks) in enumerate(notes) if marks
    }
    present = {at: replace(_call(item), name="") for at, item in enumerate(items) if _is_call(item)}
    positions, places = list(issued), list(present)
    pairs = pair_calls(list(issued.values()), list(present.values()))
    others = {position: at for position, at in aligned.items() if position not in issued}
    return others | {positions[old]: places[new] for old, new in pairs.items()}


def _without_id(item: Object) -> Object:
    return {key: value for key, value in item.items() if key != "id"}


def _pair(reasoning: Field, items: Sequence[Object]) -> tuple[list[tuple[int, bytes]], dict[int, Object]]:
    """Where each reasoning item goes, and the ids that go with them. None goes without the item that followed it."""
    layout, notes = reasoning.layout, reasoning.notes
    if notes is None:
        return [(0, dump(item)) for item in reasoning.value], {}
    aligned = _align_items(layout, notes, items)
    placed, keys = [], {}
    waiting: list[Object] = []
    values, paired = iter(reasoning.value), False
    for position, kind in enumerate(layout):
        if kind == OURS:
            waiting.append(next(values))
            continue
        at = aligned.get(position)
        if at is None and not (kind == TEXT or is_call(kind) or _is_the_vendors(kind, {"execution": "server"})):
            continue  # we do not know this kind as part of a turn, so it may well stand just outside this one
        pairing, _ = notes[position]
        if waiting:
            # An item with no content is a pointer, which fails unless the vendor stored the response.
            pointed_to = at is not None and items[at].get("id") == pairing.get("id")
            usable = [item for item in waiting if pointed_to or item.get("encrypted_content") or item.get("content")]
            paired = at is not None and bool(usable)
            usable = usable or [_without_id(item) for item in waiting if item.get("summary")]
            placed += [(at, dump(item)) for item in usable if at is not None]
            waiting = []
        if paired and at is not None:
            keys[at] = {key: value for key, value in pairing.items() if items[at].get(key) != value}
    return sorted(placed, key=lambda pair: pair[0]), keys


class Responses(Dialect):
    name = "openai-responses"
    route = re.compile(r"/responses/?$")
    route_without_turn = re.compile(r"/responses/(?:compact|input_tokens)/?$")
    history_key = "input"
    request_shape = decoder(_Request)
    joins_entries = True
    turn_bytes = (b'"call_id"', b'"assistant"')
    field_names: ClassVar = {
        Need.THINKING: (REASONING,),
        Need.REASONING: (REASONING,),
        Need.PAIRING: (ITEM_IDS,),
        Need.ITEMS: (ITEM_IDS, REASONING),
    }
    refusals = (
        (r"without its required \\?'reasoning\\?' item", Fault.INVALID, Need.PAIRING),
        (r"input item ID does not belong to this connection", Fault.INVALID, Need.ITEMS),
    )
    has_sockets = True
    home_family = "gpt"

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        if isinstance(entry, str):
            return Role.USER, content_pieces(entry)
        role, kind = entry.get("role"), entry.get("type") or ""
        if role == "assistant" or (not role and _is_the_vendors(kind, entry)):
            return Role.ASSISTANT, [entry]
        if role:
            return Role.USER if role == "user" else Role.SYSTEM, content_pieces(entry.get("content"))
        return Role.TOOL, content_pieces(entry.get("output", entry))

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        # A translator makes an item's own id from its call's id.
        return {(key,): entry.get(key) for key in ("call_id", "id")} if "call_id" in entry else {}

    def read_turn(self, parts: list[Any]) -> Turn:
        text = [piece for item in parts if _kind(item) == TEXT for piece in content_text(item.get("content"))]
        # Ids are never recorded alone. They are read so that they can be taken out if their reasoning is gone.
        ids = [{"id": item["id"]} for item in parts if item.get("id") and _has_optional_id(item)]
        return _turn(parts, text, [Field(ITEM_IDS, ids)] if ids else [])

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        old, new = ({each.name: each for each in group} for group in (turn.fields, fields))
        pairs = [(entry, parse(entry)) for entry in entries]
        if unknown := key_edits(_holder_kinds([item for _, item in pairs]), turn.fields, fields):
            pairs = [(Raw(splice(entry, unknown.get(at, {}))), item) for at, (entry, item) in enumerate(pairs)]
        placed: list[tuple[int, bytes]] = []
        keys: dict[int, Object] = {}
        if old.get(REASONING) != new.get(REASONING):
            pairs = [(entry, item) for entry, item in pairs if _kind(item) != OURS]
            if REASONING in new:
                placed, keys = _pair(new[REASONING], [item for _, item in pairs])
        if ITEM_IDS in old and (ITEM_IDS not in new or (REASONING in old and REASONING not in new)):
            keys = {at: {"id": REMOVE} for at, (_, item) in enumerate(pairs) if _has_optional_id(item)}
        elif REASONING in new and not placed and (not unknown or old.get(REASONING, new[REASONING]) != new[REASONING]):
            return entries
        written: list[Json] = [_with_keys(*pair, keys.get(at)) for at, pair in enumerate(pairs)]
        return interleave(written, placed)

    def assembler(self, request: Request) -> Assembler:
        return ResponsesAssembler()

    def error(self, status: int, message: str) -> Object:
        return openai_error(status, message)

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        item = {"type": REASONING, "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}
        return [Field(REASONING, [item])] if need is Need.REASONING else []


def _is_the_vendors(kind: str, item: Object) -> bool:
    """Whether an item with no role is part of a reply. The output of a tool that the vendor ran itself is."""
    if kind.endswith("_output"):
        is_hosted = item.get("execution") == "server" or (item.get("id") and not item.get("execution"))
        return bool(is_hosted) and kind not in _CLIENT_OUTPUTS
    return kind.endswith("_call") or kind in (
        REASONING,
        "item_reference",
        "mcp_list_tools",
        "mcp_approval_request",
        "program",
    )


def _has_optional_id(item: Object) -> bool:
    return _is_call(item) or _kind(item) == TEXT


def _with_keys(entry: Raw, item: Object, keys: Object | None) -> Json:
    if keys and _kind(item) == TEXT and keys.get("id", REMOVE) is not REMOVE and not item.get("type"):
        keys = _without_id(keys)  # the short form of a message has no id
    return splice(entry, keys) if keys else entry
