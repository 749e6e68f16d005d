"""Ollama's own `/api/chat`. Its requests are like those of Chat Completions, and it streams one object on each line."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field

from ..wire.framing import Framing, Unreadable
from ..wire.json_lines import JsonLines
from ..wire.values import REMOVE, Object, decoder, is_object
from .assembler import Assembler, IdPlace
from .base import Request, Role
from .chat import ChatMessages
from .chat.calls import extra_keys, name_and_arguments
from .heads import fail_on_error
from .refusals import Need
from .turns import Call, Field, Text, Turn, content_pieces, make_call, make_turn

_THINKING = "thinking"
_IS_URGENT = re.compile(rb'"(?:done"\s*:\s*true|tool_calls"\s*:\s*\[|error")').search
_IS_SPREAD_OVER_LINES = re.compile(rb"\s*\{\s*\n").match


class _Request(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")
    think: Any = None

    @property
    def is_for_a_model(self) -> bool:
        """Many web apps have a route of this name."""
        return bool(self.model)

    @property
    def asks_for_state(self) -> bool:
        return bool(self.think)


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Object] | None = None


class _Line(Struct, gc=False):
    done: bool
    message: _Message | None = None


_LINE = decoder(_Line)


class _OllamaAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._text = Text()
        self._thinking: list[str] = []
        self._calls: list[Call] = []
        self._call_fields: list[Field] = []
        self._id_places: list[IdPlace] = []
        self._is_ollama = False

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        self._id_places = []
        lines = self._events(payloads, _LINE)
        self._is_ollama |= bool(lines)
        if self._is_ollama and len(lines) < len(payloads):
            fail_on_error(payloads)
            if not all(map(is_object, filter(None, payloads))):
                raise Unreadable("a line of a stream is not JSON")
        for line in lines:
            if message := line.message:
                self._text.pieces.append(message.content or "")
                self._thinking += [message.thinking] if message.thinking else ()
                for place, call in enumerate(message.tool_calls or ()):
                    if "function" in call:  # or another service has this path
                        self._take_call(place, call)
            self.ended |= line.done
        self._text.fold()

    def _take_call(self, place: int, call: Object) -> None:
        position = len(self._calls)
        self._calls.append(made := make_call(call.get("id"), *name_and_arguments(call)))
        self._call_fields += [Field(key, value, position) for key, value in extra_keys(call).items()]
        self._id_places.append(IdPlace(0, position, ("message", "tool_calls", place, "id"), made.id, made.name))

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return bool(self._thinking or self._call_fields)

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        if not self.ended:
            return {}
        thinking = [Field(_THINKING, "".join(self._thinking))] if self._thinking else []
        return {0: make_turn(self._calls, self._text, [*thinking, *self._call_fields])}


class Ollama(ChatMessages):
    name = "ollama-chat"
    route = re.compile(r"/api/chat/?$")
    request_shape = decoder(_Request)
    field_names: ClassVar = {Need.REASONING: (_THINKING,)}
    no_id = REMOVE

    def __init__(self) -> None:
        super().__init__((_THINKING,))

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        role, content = super().read_entry(entry)
        return role, content if role is Role.ASSISTANT else content + content_pieces(entry.get("images"))

    def framing(self, opening: bytes, limit: int) -> Framing | None:
        is_lines = opening[:1] == b"{" and not _IS_SPREAD_OVER_LINES(opening)
        return JsonLines(limit) if is_lines else super().framing(opening, limit)

    def assembler(self, request: Request) -> Assembler:
        return _OllamaAssembler()

    def error(self, status: int, message: str) -> Object:
        return {"error": message}
