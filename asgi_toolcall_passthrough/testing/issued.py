"""What a fake vendor has issued, and which of its turns an echoed one is. It never goes by the field's value."""

import json
import re
from dataclasses import dataclass
from typing import Any

from .vendor_apis import Spoken

_LEADING_CD = re.compile(r"\Acd \S+ && ")


@dataclass(frozen=True)
class Issued:
    turn: Spoken
    value: Any
    request: int
    """The position of the request that it answered."""


class IssuedTurns:
    def __init__(self) -> None:
        self._by_content: dict[str, list[Issued]] = {}

    def add(self, issued: Issued) -> None:
        self._by_content.setdefault(_content(issued.turn), []).append(issued)

    def find(self, echo: Spoken) -> list[Issued]:
        """The turn that was echoed: several if the model said the very same again, and none if it is in doubt."""
        if same := self._by_content.get(_content(echo)):
            return same
        if not echo.calls:
            return []
        fitting = [each for each in self._by_content.values() if _could_become(each[0].turn, echo)]
        # Clients add arguments, so a call with fewer of them fits too. The fullest call is the one that was echoed.
        sizes = [len(_arguments(each[0].turn)) for each in fitting]
        fullest = [each for each, size in zip(fitting, sizes, strict=True) if size == max(sizes)]
        return fullest[0] if len(fullest) == 1 else []


def _arguments(turn: Spoken) -> Any:
    """The first call's arguments, parsed."""
    arguments = turn.calls[0][2]
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return {}


def _content(turn: Spoken) -> str:
    if not turn.calls:
        return turn.text.strip()
    return turn.calls[0][1] + json.dumps(_arguments(turn), sort_keys=True)


def _could_become(turn: Spoken, echo: Spoken) -> bool:
    """Whether a client's tidying can turn the one's first call into the other's."""
    if not turn.calls:
        return False
    (call_id, name, _), (echoed_id, echoed_name, _) = turn.calls[0], echo.calls[0]
    arguments, echoed = _arguments(turn), _arguments(echo)
    if not isinstance(arguments, dict) or not isinstance(echoed, dict):
        return False
    if echoed_name == "invalid":  # what opencode makes of a call to a tool that it does not have
        return echoed_id == call_id and echoed.get("tool") == name
    return echoed_name.lower() == name.lower() and _is_tidied(arguments, echoed)


def _is_tidied(value: Any, echoed: Any) -> bool:
    """Clients add defaults, parse numbers in strings, trim the ends of lines, and cut a needless `cd`."""
    if isinstance(value, dict) and isinstance(echoed, dict):
        return all(key in echoed and _is_tidied(each, echoed[key]) for key, each in value.items())
    if isinstance(value, list) and isinstance(echoed, list):
        return len(value) == len(echoed) and all(map(_is_tidied, value, echoed))
    if isinstance(value, str) and isinstance(echoed, str):
        return _trimmed(echoed) in (_trimmed(value), _trimmed(_LEADING_CD.sub("", value)))
    return value in (echoed, json.dumps(echoed))


def _trimmed(text: str) -> list[str]:
    return [line.rstrip() for line in text.splitlines()]
