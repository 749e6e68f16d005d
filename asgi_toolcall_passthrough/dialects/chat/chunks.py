"""Mistral's reasoning, which is a `thinking` chunk among the chunks of a message's `content`."""

from itertools import groupby
from typing import Any, ClassVar

from ...wire.values import Object
from ..block_order import TEXT
from ..blocks import Blocks
from ..turns import Field

THINKING_CHUNKS = "thinking chunks"


class _Chunks(Blocks):
    groups: ClassVar = {THINKING_CHUNKS: False}

    def kind(self, block: Object) -> str:
        return str(block.get("type")) if isinstance(block, dict) else TEXT

    def group(self, block: Object) -> str | None:
        """Claude's blocks, which some clients put here, have a string in `thinking`."""
        return THINKING_CHUNKS if isinstance(block, dict) and isinstance(block.get("thinking"), list) else None


CHUNKS = _Chunks()


class StreamedChunks:
    """Joins the fragments of thinking that follow each other. `closed` comes on most of them, and ends nothing."""

    def __init__(self) -> None:
        self._chunks: list[Object] = []

    def take(self, fragments: list[Any]) -> None:
        chunks = self._chunks
        for fragment in fragments:
            if not CHUNKS.group(fragment):
                kind = CHUNKS.kind(fragment)
                is_new = (kind != TEXT or fragment.get(TEXT)) and chunks[-1:] != [{"type": kind}]
                chunks += [{"type": kind}] if is_new else []
            elif chunks and CHUNKS.group(chunks[-1]):
                chunks[-1]["thinking"] += fragment["thinking"]
                chunks[-1] |= {key: value for key, value in fragment.items() if key != "thinking" and value}
            else:
                chunks.append(fragment | {"thinking": list(fragment["thinking"])})

    def fields(self) -> list[Field]:
        return CHUNKS.fields([_joined(chunk) if CHUNKS.group(chunk) else chunk for chunk in self._chunks])


def _joined(chunk: Object) -> Object:
    parts: list[Any] = []
    for is_text, group in groupby(chunk["thinking"], key=_is_text):
        run = list(group)
        parts += [{"type": TEXT, TEXT: "".join(part[TEXT] for part in run)}] if is_text else run
    return chunk | {"thinking": parts}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == TEXT
