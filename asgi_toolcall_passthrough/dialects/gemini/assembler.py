"""Assemble a Gemini reply into one turn for each candidate."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from ...wire.values import (
    Object,
    Path,
    decoder,
)
from ..assembler import Assembler, IdPlace
from ..turns import Turn
from .parts import CALL_KEYS, TurnBuilder

_IS_URGENT = re.compile(rb'"f(?:inishReason|unctionCall|unction_call)"').search


class _Content(Struct, gc=False):
    parts: list[Object] | None = None


class _Candidate(Struct, gc=False):
    index: int = 0
    content: _Content | None = None
    finish_reason: Any = field(default=None, name="finishReason")


class _Reply(Struct, gc=False):
    candidates: list[_Candidate] | None = None
    response: "_Reply | None" = None
    """Code Assist puts the reply in here."""


_REPLY = decoder(_Reply)


class GeminiAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._builders: dict[int, TurnBuilder] = {}
        self._id_places: list[IdPlace] = []

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        builders = self._builders
        self._id_places = []
        for reply in self._events(payloads, _REPLY):
            path = ("response", "candidates") if reply.response else ("candidates",)
            for place, candidate in enumerate((reply.response or reply).candidates or ()):
                builder = builders.get(candidate.index) or builders.setdefault(candidate.index, TurnBuilder())
                for at, part in enumerate((candidate.content and candidate.content.parts) or ()):
                    if builder.is_in_text and len(part) == 1 and part.get("text"):  # as most are
                        builder.text.pieces.append(part["text"])
                        continue
                    builder.add(part)
                    self._note_id(candidate.index, (*path, place, "content", "parts", at), part)
                if candidate.finish_reason:
                    builder.ended = True
        self.ended = bool(builders)
        for builder in builders.values():
            self.ended &= builder.ended
            builder.text.fold()

    def _note_id(self, choice: int, path: Path, part: Object) -> None:
        for key in CALL_KEYS:
            # A piece with no name goes on with the call before it.
            if (call := part.get(key)) and (call.get("name") or call.get("id")):
                position = len(self._builders[choice].calls) - 1
                self._id_places.append(IdPlace(choice, position, (*path, key, "id"), call.get("id"), call.get("name")))

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return any(builder.has_fields for builder in self._builders.values())

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        return {index: builder.turn() for index, builder in self._builders.items() if builder.ended or unfinished}
