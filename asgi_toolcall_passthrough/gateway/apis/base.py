"""What the loop needs to know of an API: its wire shapes, and nothing else.

A *part* is a block, an item or a call: one piece of an assistant turn. A *result* answers one call.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct

from ...wire.values import UNREADABLE, Object, decoder, parse, view
from ..calls import Declared, ToolCall
from ..tools import Outcome, Tool
from .composer import Composer
from .declarations import FETCH_NAME, SEARCH_NAME, Declaration

_KEPT_CHARACTERS = 1000
_SHORTENED = "\n[The call was made. The rest of its result was left out here, because the context is full.]"


class _Named(Struct, gc=False):
    """Enough of a declaration to tell that it is not ours."""

    type: Any = None
    name: Any = None
    function: "_Named | None" = None


_NAMES = decoder(list[_Named])


class LoopApi(ABC):
    composer: ClassVar[type[Composer]]
    native_id_prefix: ClassVar[str] = ""
    """Opens the id of each native call that we showed."""
    continuation_key: ClassVar[str] = ""
    """The request key that names an earlier reply."""
    tools_key: ClassVar[str] = "tools"
    choice_key: ClassVar[str] = "tool_choice"
    setting_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a request that the methods here are given."""
    result_key: ClassVar[str] = "content"
    """Holds the text of a result."""
    no_tool_choice: ClassVar[Any] = "none"

    @abstractmethod
    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
        """The tools of ours that this entry of `tools` stands for."""

    def may_be_ours(self, declarations: Raw, tools: Mapping[str, Tool]) -> list[tuple[Any, bool]]:
        """Each declaration's name, and whether `declare` should see it. Clients declare dozens, with long schemas."""
        names = [((each.function or each).name, each.type) for each in view(declarations, _NAMES)]
        return [(name, name in tools or str(kind).startswith((SEARCH_NAME, FETCH_NAME, "mcp"))) for name, kind in names]

    def check(self, request: Object, declared: Mapping[str, Declared]) -> None:  # noqa: B027
        """Apply the request's other settings. Raise `Refusal` for one that a loop cannot honour."""

    @abstractmethod
    def forced_name(self, choice: Any) -> str | None:
        """The tool that `tool_choice` forces: empty for any tool, and None if it forces none."""

    def model_choice(self, choice: Any, declared: Mapping[str, Declared]) -> Any:
        """`tool_choice` as the model must get it."""
        return choice

    def forbids_tools(self, choice: Any) -> bool:
        return choice in ("none", {"type": "none"})

    def user_entry(self, text: str) -> Object:
        return {"role": "user", "content": text}

    def relaxed(self, choice: Any) -> Any:
        return "auto"

    @abstractmethod
    def call_of(self, part: Object) -> ToolCall | None: ...

    def call_ids(self, parts: Sequence[Object]) -> list[str]:
        return [call.id for call in map(self.call_of, parts) if call]

    def standing(self, parts: Sequence[Object]) -> list[Object]:
        """The parts of a turn that count, and that may go back to the vendor."""
        return list(parts)

    def open_calls(self, parts: Sequence[Object]) -> dict[int, ToolCall]:
        """The calls that wait for a result, by position. One that the vendor ran has its result in the same turn."""
        standing, answered = set(map(id, self.standing(parts))), set(map(self.answers, parts))
        calls = {at: self.call_of(part) for at, part in enumerate(parts) if id(part) in standing}
        return {at: call for at, call in calls.items() if call and call.id not in answered}

    def calls_in(self, entry: Object) -> list[ToolCall]:
        return [call for call in map(self.call_of, self.parts_of([entry])) if call]

    @abstractmethod
    def entries_for_calls(self, calls: Sequence[ToolCall]) -> list[Object]:
        """A turn that makes these calls, whose arguments are parsed, and says nothing."""

    def with_cache_marker(self, part: Object, echo: Object) -> Object:
        """The part, with any marker that the client put on its own copy."""
        return part | {key: echo[key] for key in ("cache_control",) if key in echo}

    @abstractmethod
    def with_empty_input(self, call: Object) -> Object:
        """Vendors refuse a history with input that is no JSON object, although their models write such input."""

    @abstractmethod
    def parts_of(self, entries: Sequence[Object]) -> list[Object]: ...

    @abstractmethod
    def entries_of(self, parts: Sequence[Object]) -> list[Object]: ...

    @abstractmethod
    def result(self, call_id: str, outcome: Outcome) -> Object: ...

    @abstractmethod
    def answers(self, entry: Object) -> str | None:
        """The id of the call that a result answers. None if it is no result."""

    def shortened(self, entry: Object) -> Object:
        """An entry or a result of ours, with only the start of each long result."""
        text = entry.get(self.result_key)
        if self.answers(entry) is None or not isinstance(text, str) or len(text) <= _KEPT_CHARACTERS + len(_SHORTENED):
            return entry
        return entry | {self.result_key: text[:_KEPT_CHARACTERS] + _SHORTENED}

    def with_results(self, results: Sequence[Object], following: list[Any], order: Sequence[str]) -> list[Any]:
        """Put our results among the client's, which open `following`, in the order of the calls."""
        theirs = next((at for at, each in enumerate(following) if self.answers(each) is None), len(following))
        rank = {call_id: position for position, call_id in enumerate(order)}
        merged = sorted([*results, *following[:theirs]], key=lambda each: rank.get(self.answers(each) or "", len(rank)))
        return merged + following[theirs:]

    def unshow(self, part: Object) -> tuple[Object | None, Object | None] | None:
        """For a part of a native call of ours: the call and the result that it stands for."""
        return None

    def can_be_continued(self, request: Object) -> bool:
        """A later request may name the reply to this one."""
        return bool(self.continuation_key)

    def continued_id(self, setting: Any) -> Any:
        """The reply that the value of `continuation_key` names."""
        return setting

    def continuing(self, setting: Any, reply_id: str) -> Any:
        """That value, naming another reply."""
        return reply_id

    def keeps_history(self, request: Object) -> bool:
        """The app adds each round to a history of its own, so a round sends only what is new."""
        return False

    def unanswered_call(self, error: Object) -> str | None:
        """The call that an error says has no result, in a history that the app keeps."""
        return None

    def new_native_id(self) -> str:
        return self.native_id_prefix + secrets.token_hex(12)


def stated_error(body: bytes) -> Object:
    """The type and message of an error body of any API."""
    try:
        error = parse(body)
        error = error[0] if isinstance(error, list) else error
        error = error.get("error") or error.get("detail") or error
    except UNREADABLE:
        error = body[:2000].decode(errors="replace")
    if not isinstance(error, dict):
        return {"message": str(error)} if error else {}
    return {key: error[key] for key in ("type", "message", "code", "param") if isinstance(error.get(key), str)}
