"""Gemini's Interactions API, when the client keeps the history: a flat list of steps."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field

from ..wire.values import Json, Object, Path, decoder, dump
from .assembler import Assembler, IdPlace
from .base import Dialect, Request, Role
from .block_order import TEXT, call_kind
from .blocks import Blocks, keys_beyond
from .field_values import one_alphabet
from .refusals import Need
from .turns import Field, Text, Turn, content_pieces, make_call, make_turn

_THOUGHT, _CALL, _RESULT, _OUTPUT = "thought", "function_call", "function_result", "model_output"
_KNOWN_KEYS = frozenset({"arguments", "call_id", "content", "id", "is_error", "name", "result", "type"})
_IS_URGENT = re.compile(rb'"(?:interaction\.completed|function_call)"').search


class _Request(Request, kw_only=True):
    entries: list[Raw] | str | Object = field(name="input")
    system: Any = field(default=None, name="system_instruction")
    previous_interaction_id: Any = None
    store: Any = None

    @property
    def is_for_a_model(self) -> bool:
        """Where the vendor keeps the history, nothing can be lost."""
        return bool(self.model) and not self.previous_interaction_id


class _Steps(Blocks):
    groups: ClassVar = {_THOUGHT: False}

    def kind(self, block: Object) -> str:
        kind = block["type"]
        return call_kind(block["name"]) if kind == _CALL else TEXT if kind == _OUTPUT else str(kind)

    def group(self, block: Object) -> str | None:
        return _THOUGHT if block["type"] == _THOUGHT else None

    def unknown_keys(self, block: Object) -> Object:
        return keys_beyond(_KNOWN_KEYS, block)


_STEPS = _Steps()


def _said(content: Any) -> list[str]:
    """Its text, and its images and other media, which tell two replies apart as well."""
    parts = content if isinstance(content, list) else [{TEXT: content}]
    return [part.get(TEXT) or one_alphabet(part.get("data") or part.get("uri") or "") for part in parts]


def _turn(steps: Sequence[Object], text: Text | list[str]) -> Turn:
    calls = [make_call(step.get("id"), step["name"], step.get("arguments")) for step in steps if step["type"] == _CALL]
    return make_turn(calls, text, _STEPS.fields(steps))


class _Event(Struct, gc=False):
    event_type: str = ""
    index: int = 0
    step: Object | None = None
    delta: Object | None = None
    steps: list[Object] | None = None


_EVENT = decoder(_Event)


class _InteractionsAssembler(Assembler):
    def __init__(self, *, may_tag: bool) -> None:
        super().__init__()
        self._may_tag = may_tag
        self._has_state = False
        self._text = Text()
        self._steps: dict[int, Object] = {}
        self._arguments: dict[int, list[str]] = {}
        """For each call, by its step's index."""
        self._id_places: list[IdPlace] = []

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        self._id_places = []
        for event in self._events(payloads, _EVENT):
            if event.delta and event.index in self._steps:
                self._take_delta(event.index, event.delta)
            elif event.step and event.index not in self._steps:
                self._begin(event.index, event.step, ("step",))
            for index, step in enumerate(event.steps or ()):
                self._begin(index, step, ("steps", index))
            self.ended |= event.event_type == "interaction.completed" or bool(event.steps and self._steps)
        self._text.fold()

    def _begin(self, index: int, step: Object, path: Path) -> None:
        if "type" not in step:  # another service has this path
            return
        self._steps[index] = step
        self._has_state |= bool(_STEPS.group(step) or _STEPS.unknown_keys(step))
        if step["type"] == _OUTPUT:
            self._text.pieces += _said(step.pop("content", None))
        elif step["type"] == _CALL:
            self._id_places.append(IdPlace(0, len(self._arguments), (*path, "id"), step.get("id"), step["name"]))
            self._arguments[index] = []

    def _take_delta(self, index: int, delta: Object) -> None:
        kind, step = delta.get("type"), self._steps[index]
        if step["type"] == _OUTPUT and not delta.get("signature"):
            self._text.pieces += _said([delta])
        elif kind == "arguments_delta" and index in self._arguments:
            self._arguments[index].append(delta.get("arguments") or "")
        elif kind == "thought_summary" and delta.get("content"):
            step["summary"] = step.get("summary") or []
            step["summary"].append(delta["content"])
        elif signature := delta.get("signature"):
            step["signature"], self._has_state = signature, True

    def id_places(self) -> list[IdPlace]:
        return self._id_places if self._may_tag else []

    def has_fields(self) -> bool:
        return self._has_state

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        if not self.ended:
            return {}
        joined = {index: {"arguments": "".join(pieces)} for index, pieces in self._arguments.items() if pieces}
        return {0: _turn([step | joined.get(index, {}) for index, step in self._steps.items()], self._text)}


class Interactions(Dialect):
    name = "gemini-interactions"
    route = re.compile(r"/interactions/?$")
    history_key = "input"
    request_shape = decoder(_Request)
    joins_entries = True
    field_names: ClassVar = {Need.SIGNATURE: (_THOUGHT, "signature")}
    home_family = "gemini"
    turn_bytes = (b'"function_call"', b'"model_output"')

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        kind = "" if isinstance(entry, str) else entry.get("type") or ""
        if kind == _RESULT:
            return Role.TOOL, content_pieces(entry.get("result"))
        if kind in (_THOUGHT, _OUTPUT) or kind.endswith(("_call", "_result")):
            return Role.ASSISTANT, [entry]
        return Role.USER, content_pieces(entry.get("content") if kind == "user_input" else entry)

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        key = {_CALL: "id", _RESULT: "call_id"}.get(entry["type"])
        return {(key,): entry.get(key)} if key else {}

    def read_turn(self, parts: list[Any]) -> Turn:
        outputs = [step.get("content") for step in parts if step["type"] == _OUTPUT]
        return _turn(parts, [piece for content in outputs for piece in _said(content)])

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        return [step if isinstance(step, Raw) else dump(step) for step in _STEPS.write(entries, turn, fields)]

    def assembler(self, request: Request) -> Assembler:
        # A stored reply may be answered by a request that we leave alone, which would keep the tags.
        return _InteractionsAssembler(may_tag=isinstance(request, _Request) and request.store is False)

    def error(self, status: int, message: str) -> Object:
        return {"error": {"message": message, "code": "invalid_request" if status < 500 else "internal"}}
