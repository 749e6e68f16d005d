"""Read a client's request, if it is for a model."""

from enum import Enum, auto
from typing import NamedTuple

from ..asgi import Receive, Scope, header
from ..dialects.traffic import Opening


class Verdict(Enum):
    WHOLE = auto()
    NOT_FOR_A_MODEL = auto()
    TOO_LARGE = auto()


class Intake(NamedTuple):
    verdict: Verdict
    body: bytes
    """As much as has been read."""
    has_more: bool


async def take_in(scope: Scope, receive: Receive, limit: int) -> Intake | None:
    """Stops as soon as the body is known to be something else, or too large. None if the client hung up."""
    declared = header(scope, b"content-length").strip()
    is_too_large = declared.isdecimal() and (len(declared) > 20 or int(declared) > limit)
    opening, chunks, size = Opening(), [], 0
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        opening.feed(chunks[-1])
        size += len(chunks[-1])
        is_too_large |= size > limit
        has_more = bool(message.get("more_body"))
        if opening.is_for_a_model is False:
            verdict = Verdict.NOT_FOR_A_MODEL
        elif is_too_large and (opening.is_for_a_model or not has_more):
            verdict = Verdict.TOO_LARGE if opening.is_for_a_model or opening.is_blank else Verdict.NOT_FOR_A_MODEL
        elif has_more:
            continue
        else:
            verdict = Verdict.WHOLE
        return Intake(verdict, b"".join(chunks), has_more)
    return None
