"""The client's request, as each round sends it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct

from ..dialects.refusals import CAN_BE_OUR_DOING
from ..ledger.history import History
from ..ledger.visit import Visit
from ..wire.values import REMOVE, UNREADABLE, Object, decoder, elements, members, parse, splice, view
from .apis.base import LoopApi, Refusal
from .calls import Declared, ToolCall
from .hidden_rounds import HiddenRounds, thinking_marks
from .tools import Outcome, Tool

_SETTINGS = ("background", "conversation", "max_tool_calls", "n", "tool_choice")


class _Named(Struct, gc=False):
    """Enough of a declaration to tell that it is not ours. Clients declare dozens, with long schemas."""

    type: Any = None
    name: Any = None
    function: "_Named | None" = None


_NAMES = decoder(list[_Named])


class LoopRequest:
    def __init__(self, visit: Visit, history: History, api: LoopApi) -> None:
        self.api, self.dialect = api, history.dialect
        self.hidden_rounds = HiddenRounds(visit, history, api)
        self.declared: dict[str, Declared] = {}
        self.hidden: list[Object] = []
        """The entries that the rounds so far have added."""
        self.is_streamed = bool(history.document.view.stream)
        self.first_body = history.document.body
        """The first round's body, unless that is also the last round."""
        self._history = history
        self._edits: Object = {}
        self._client_tools: list[Raw] = []
        self._settings: Object = {}
        self._newest: list[Object] = []
        self._choice: Any = None
        self._gaps_filled = 0

    async def prepare(self, tools: Mapping[str, Tool]) -> None:
        """Raises `Refusal`."""
        self._declare(tools)
        await self._set_history(with_hidden=bool(self.declared))

    async def _set_history(self, *, with_hidden: bool) -> None:
        api, key, continues = self.api, self.dialect.history_key, self._history.document.view.continues
        self._edits.pop(key, None)
        if (entries := await self.hidden_rounds.entries(with_hidden=with_hidden)) is not None:
            self._edits[key] = entries
        if api.continuation_key and continues and (rounds := await self.hidden_rounds.continued()):
            if self._setting(api.continuation_key) not in (None, rounds["last_id"]):
                self._edits[api.continuation_key] = rounds["last_id"]
            order = api.call_ids(rounds["last"])
            if any(call_id.encode() in self._history.document.body for call_id in order):
                self._prepend(rounds["pending"], order)
        self.first_body = self._build(is_last=False)

    @property
    def forbids_tools(self) -> bool:
        return self._choice in ("none", {"type": "none"})

    def _setting(self, name: str) -> Any:
        if not self._settings:
            self._settings = members(self._history.document.body)
        return parse(self._settings[name]) if name in self._settings else None

    def _loop_settings(self) -> Object:
        return {name: self._setting(name) for name in _SETTINGS}

    def _declare(self, tools: Mapping[str, Tool]) -> None:
        declarations = self._history.document.view.tools
        try:
            names = view(declarations, _NAMES)
            suspects = [(each.function or each).name in tools or "web_search" in str(each.type) for each in names]
            specs: list[Any] = elements(declarations) if any(suspects) else []
            found = [self.api.declare(parse(spec), tools) if suspects[at] else None for at, spec in enumerate(specs)]
        except UNREADABLE:  # no tools, or malformed ones: that is for the vendor to judge
            return
        if not any(found):
            return
        self.declared = {ours[0]: ours[1] for ours in found if ours}
        self._client_tools = [spec for spec, ours in zip(specs, found, strict=True) if not ours]
        taken = [(name.function or name).name for name, ours in zip(names, found, strict=True) if not ours]
        if clash := self.declared.keys() & taken or (len(self.declared) + len(taken) < len(specs) and self.declared):
            raise Refusal(f"Two tools have the same name, and this gateway runs one of them ({', '.join(clash)}).")
        self.api.check(self._loop_settings(), self.declared)
        if any(ours and ours[2] != parse(spec) for spec, ours in zip(specs, found, strict=True)):
            self._edits["tools"] = [ours[2] if ours else spec for spec, ours in zip(specs, found, strict=True)]
        choice = self._setting("tool_choice")
        self._choice = self.api.model_choice(choice, self.declared)
        if self._choice != choice:
            self._edits["tool_choice"] = self._choice

    def _entries(self) -> list[Any]:
        document = self._history.document
        if isinstance(document.view.entries, str):
            return self._edits.get(self.dialect.history_key) or [{"role": "user", "content": document.view.entries}]
        return list(self._edits.get(self.dialect.history_key, document.entries))

    def _prepend(self, results: Sequence[Object], order: Sequence[str]) -> None:
        if results:
            entries = [parse(entry) if isinstance(entry, Raw) else entry for entry in self._entries()]
            self._edits[self.dialect.history_key] = self.api.with_results(results, entries, order)

    async def amend(self, status: int, read_error: Callable[[], Object]) -> bool:
        """After the first round: whether it was refused for something of ours, and can be sent again."""
        if status not in CAN_BE_OUR_DOING:
            return False
        if self.hidden_rounds.has_put_back:  # the client cannot trim what it cannot see, and the context may be full
            await self._set_history(with_hidden=False)
            return True
        # The app keeps a call of ours whose result we no longer have. Say so to the model, and go on.
        call_id = self.api.unanswered_call(read_error())
        if not call_id or self._gaps_filled >= 5 or not self._history.document.view.continues:
            return False
        self._gaps_filled += 1
        is_new = call_id.encode() not in self.first_body
        if is_new:
            self._prepend([self.api.result(call_id, Outcome("This result is no longer available."))], [])
            self.first_body = self._build(is_last=False)
        return is_new

    def extend(self, parts: Sequence[Object], calls: Sequence[ToolCall], results: Sequence[Object]) -> None:
        """Add a round that called only our tools."""
        api, said = self.api, self.api.entries_of(parts)
        self._newest = api.with_results(results, [], [call.id for call in calls])
        self.hidden += said + self._newest
        self.hidden_rounds.our_blocks |= thinking_marks(self.dialect, said)
        if api.forced_name(self._choice) in ("", *(call.name for call in calls)):
            self._edits["tool_choice"] = self._choice = api.relaxed(self._choice)

    def body(self, *, is_last: bool) -> bytes:
        return self._build(is_last=is_last) if self.hidden or is_last else self.first_body

    def _build(self, *, is_last: bool) -> bytes:
        edits = dict(self._edits)
        if self.hidden:
            is_kept = self.api.keeps_history(self._loop_settings())
            edits[self.dialect.history_key] = self._newest if is_kept else self._entries() + self.hidden
        if is_last and not self._client_tools:
            edits |= dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"), REMOVE)
        elif is_last:
            edits["tools"] = self._client_tools
            if self.api.forced_name(self._choice) in self.declared or "allowed_tools" in str(self._choice):
                edits["tool_choice"] = REMOVE
        body = self._history.document.body
        return splice(body, edits) if edits else body
