"""What the vendor's side of every API has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Object = dict[str, Any]


@dataclass
class Spoken:
    """An assistant turn."""

    text: str = ""
    calls: list[tuple[str, str, Any]] = field(default_factory=list)
    """Id, name and arguments. Arguments that are a string are sent as they are."""
    state: Object = field(default_factory=dict)
    """Vendor fields by name."""
    stop: str | None = None
    id: str = ""


class Refusals(NamedTuple):
    """What the vendor says when a field is missing, and when it is wrong."""

    missing: str
    wrong: str


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or ())


def spelled(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def halves(text: str) -> list[str]:
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def sse(payload: Object, named_by: str = "type") -> str:
    name = f"event: {payload[named_by]}\n" if named_by in payload else ""
    return f"{name}data: {json.dumps(payload)}\n\n"


class VendorApi(ABC):
    fields: tuple[str, ...]
    call_prefix = "call"
    stream_type = "text/event-stream"
    error_headers: tuple[tuple[bytes, bytes], ...] = ()

    @abstractmethod
    def turns(self, request: Object) -> Iterator[Spoken]: ...

    @abstractmethod
    def whole(self, turn: Spoken, model: str) -> Object: ...

    @abstractmethod
    def frames(self, turn: Spoken, model: str) -> Iterator[str | bytes]: ...

    @abstractmethod
    def refusals(self, name: str) -> Refusals: ...

    def issue(self, name: str, thought: str, secret: str) -> Any:
        """The field's value, in the form that `turns` gives it."""
        return secret

    def can_go_without(self, name: str, request: Object) -> bool:
        """Whether the real vendor would answer although the field is missing."""
        return False

    def model(self, path: str, request: Object) -> str:
        return str(request.get("model", "gemini-3-pro"))

    def is_streamed(self, path: str, request: Object) -> bool:
        return bool(request.get("stream"))

    def unwanted(self, place: str) -> tuple[int, str]:
        """The status and the words of a model that takes no field."""
        return 422, f"{place}: Extra inputs are not permitted"

    def error(self, message: str, name: str) -> Any:
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
