"""What the loop needs to know of an API: its wire shapes, and nothing else.

A *part* is a block, an item or a call: one piece of an assistant turn. A *result* answers one call.
"""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from msgspec import Raw, Struct

from ...wire.values import REMOVE, UNREADABLE, Object, decoder, dump, parse, view
from ..calls import Declared, ToolCall
from ..search import Domains, WebSearch
from ..tools import Outcome, Tool

SEARCH_NAME = "web_search"


class _Named(Struct, gc=False):
    """Enough of a declaration to tell that it is not ours."""

    type: Any = None
    name: Any = None
    function: "_Named | None" = None


_NAMES = decoder(list[_Named])


class Declaration(NamedTuple):
    name: str
    """For the model."""
    terms: Declared
    spec: Object
    """The entry of `tools` to send."""


class Refusal(Exception):
    """The request asks for something that the loop cannot do. The client gets a 400 with this message."""


class Composer(ABC):
    """Joins the rounds' replies into the one reply that the client sees."""

    ping: ClassVar[bytes] = b": ping\n\n"

    def __init__(self, api: "LoopApi", declared: Mapping[str, Declared]) -> None:
        self.api, self.declared = api, declared
        self.rounds = 0
        self.earlier: list[Object] = []
        """The parts of earlier rounds that the client is shown, and the native searches."""
        self.shows_searches = False
        self._parts_sent = 0
        self._earlier_usage: Object = {}
        self.usage: Object = {}

    def begin_round(self) -> None:
        self.rounds += 1
        self._earlier_usage, self.usage = self.total_usage(), {}
        self.ended = False
        """The protocol's own end marker has come."""
        self.failed = False
        """The stream held an error, which the client has been sent."""
        self.hides_calls = False
        self.stop: Any = None
        self._reply: Object = {}

    def _next_index(self) -> int:
        self._parts_sent += 1
        return self._parts_sent - 1

    def _end_with(self, reply: Object, stop: Any) -> None:
        """End the round on a whole reply, once its parts have been taken."""
        self._reply, self.stop, self.usage = reply, stop, reply.get("usage") or {}
        self.hides_calls, self.ended = any(map(self.is_ours, self.parts())), True

    def total_usage(self) -> Object:
        return _add(self._earlier_usage, self.usage)

    def is_ours(self, part: Object) -> bool:
        call = self.api.call_of(part)
        return call is not None and call.name in self.declared

    def visible_parts(self) -> list[Object]:
        return [part for part in self.parts() if not self.is_ours(part)]

    def has_client_calls(self) -> bool:
        return any(map(self.api.call_of, self.visible_parts()))

    @property
    def is_untouched(self) -> bool:
        return self.rounds == 1 and not self.hides_calls

    @property
    @abstractmethod
    def is_whole(self) -> bool:
        """The model stopped by itself, so its calls are complete."""

    @abstractmethod
    def parts(self) -> list[Object]:
        """This round's parts."""

    @abstractmethod
    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        """Return what the client gets now."""

    def take_end_of_body(self) -> None:  # noqa: B027
        """For a protocol whose streams may end without a marker."""

    @abstractmethod
    def take_document(self, reply: Object) -> None: ...

    def search_begins(self, call: ToolCall) -> bytes:
        """Add a native search to `earlier`, and return its frames."""
        raise NotImplementedError

    def search_ends(self, outcome: Outcome) -> bytes:
        raise NotImplementedError

    @abstractmethod
    def last_frames(self, shown: list[Object]) -> bytes: ...

    @abstractmethod
    def document(self, shown: list[Object]) -> Object: ...

    @abstractmethod
    def error_frames(self, error: Object) -> bytes: ...

    def reply_ids(self) -> tuple[str, str] | None:
        """If a later request can name this reply: the id that the client has, and the last round's."""
        return None


class LoopApi(ABC):
    composer: ClassVar[type[Composer]]
    search_mark: ClassVar[str] = ""
    """Opens the id of each native search that we showed."""
    continuation_key: ClassVar[str] = ""
    """The request key that names an earlier reply."""
    tools_key: ClassVar[str] = "tools"
    choice_key: ClassVar[str] = "tool_choice"
    setting_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a request that `check` and `keeps_history` are given."""

    @abstractmethod
    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> Declaration | None:
        """None if this entry of `tools` is not ours."""

    def may_be_ours(self, declarations: Raw, tools: Mapping[str, Tool]) -> list[tuple[Any, bool]]:
        """Each declaration's name, and whether `declare` should see it. Clients declare dozens, with long schemas."""
        names = [((each.function or each).name, each.type) for each in view(declarations, _NAMES)]
        return [(name, name in tools or SEARCH_NAME in str(kind)) for name, kind in names]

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

    def last_round_edits(self, client_tools: Sequence[Raw], choice: Any, declared: Mapping[str, Declared]) -> Object:
        """Edits to the request that leave the model only the client's tools."""
        if not client_tools:
            return dict.fromkeys((self.tools_key, self.choice_key, "parallel_tool_calls"), REMOVE)
        names_ours = self.forced_name(choice) in declared or "allowed_tools" in str(choice)
        return {self.tools_key: client_tools} | ({self.choice_key: REMOVE} if names_ours else {})

    def user_entry(self, text: str) -> Object:
        return {"role": "user", "content": text}

    def relaxed(self, choice: Any) -> Any:
        return "auto"

    @abstractmethod
    def call_of(self, part: Object) -> ToolCall | None: ...

    def call_ids(self, parts: Sequence[Object]) -> list[str]:
        return [call.id for call in map(self.call_of, parts) if call]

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

    def with_results(self, results: Sequence[Object], following: list[Any], order: Sequence[str]) -> list[Any]:
        """Put our results among the client's, which open `following`, in the order of the calls."""
        theirs = next((at for at, each in enumerate(following) if self.answers(each) is None), len(following))
        rank = {call_id: position for position, call_id in enumerate(order)}
        merged = sorted([*results, *following[:theirs]], key=lambda each: rank.get(self.answers(each) or "", len(rank)))
        return merged + following[theirs:]

    def unshow(self, part: Object) -> tuple[Object | None, Object | None] | None:
        """For a part of a native search of ours: the call and the result that it stands for."""
        return None

    def keeps_history(self, request: Object) -> bool:
        """The app adds each round to a history of its own, so a round sends only what is new."""
        return False

    def unanswered_call(self, error: Object) -> str | None:
        """The call that an error says has no result, in a history that the app keeps."""
        return None

    def new_search_id(self) -> str:
        return self.search_mark + secrets.token_hex(12)


def function_for(spec: Object, tool: Tool, schema_key: str) -> Object:
    """The client's declaration, with the tool's own description and schema where it gave none."""
    schema = spec.get(schema_key)
    has_schema = isinstance(schema, dict) and schema.get("properties")
    description = spec.get("description") or tool.description
    return spec | {"description": description, schema_key: schema if has_schema else tool.input_schema}


def search_tool(tools: Mapping[str, Tool]) -> WebSearch | None:
    return next((tool for tool in tools.values() if isinstance(tool, WebSearch)), None)


def request_domains(allowed: Any, blocked: Any) -> Domains:
    try:
        return Domains.of(allowed, blocked)
    except ValueError as error:
        raise Refusal(f"{error}.") from None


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


def renumbered(frame: bytes, key: bytes, old: int | None, new: int) -> bytes:
    """For a frame that holds the key once. Within a string its quotes would be escaped."""
    if old is None or old == new:
        return frame
    spelled = b'"%s":%d' % (key, new)
    edited = frame.replace(b'"%s":%d' % (key, old), spelled, 1)
    return edited if edited != frame else re.sub(rb'"%s"\s*:\s*\d+' % key, spelled, frame, count=1)


def _add(earlier: Object, later: Object) -> Object:
    total = dict(earlier)
    for key, value in later.items():
        if type(value) is type(total.get(key)) is int:
            total[key] += value
        elif type(value) is type(total.get(key)) is dict:
            total[key] = _add(total[key], value)
        elif isinstance(value, Raw) and isinstance(total.get(key), Raw | float | int):  # a cost
            total[key] = float(bytes(value)) + float(dump(total[key]))
        elif value is not None or key not in total:
            total[key] = value
    return total
