"""What the first events of any API's reply say about the reply as a whole."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from ..wire.framing import Unreadable
from ..wire.values import decoder
from .assembler import decoded

_NAMES_AN_ERROR = re.compile(rb'"error"(?!\s*:\s*null)|:exception-type|:error-code').search


class _Head(Struct, gc=False):
    type: Any = None
    error: Any = None
    model: Any = None
    model_version: Any = field(default=None, name="modelVersion")
    message: "_Head | str | None" = None
    response: "_Head | None" = None


_HEAD = decoder(_Head)


def _heads(payload: bytes) -> list[_Head]:
    outer = decoded([payload], _HEAD)
    return outer + [inner for head in outer for inner in (head.message, head.response) if isinstance(inner, _Head)]


def may_hold_error(run: bytes) -> bool:
    """The plain searches are several times faster than the pattern, and rule out most runs."""
    return (b"error" in run or b":exception" in run) and _NAMES_AN_ERROR(run) is not None


def is_error(payload: bytes) -> bool:
    return any(head.error or head.type == "error" for head in _heads(payload))


def model_in(payload: bytes) -> str:
    names = (name for head in _heads(payload) for name in (head.model, head.model_version))
    return next((name[:200] for name in names if isinstance(name, str)), "")


def fail_on_error(payloads: Iterable[bytes]) -> None:
    """For a stream in which an error is an event like any other."""
    if any(payload.startswith(b'{"error"') for payload in payloads):
        raise Unreadable("the vendor reported a failure inside its stream")
