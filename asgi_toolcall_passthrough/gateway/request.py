"""The client's request, as each round sends it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Raw

from ..ledger.history import History
from ..wire.values import UNREADABLE, Object, elements, members, parse, splice
from .apis.base import LoopApi, Refusal
from .calls import Declared, ToolCall
from .hidden_rounds import HiddenRounds, thinking_marks
from .tools import Outcome, Tool


class LoopRequest:
    def __init__(self, history: History, api: LoopApi, hidden_rounds: HiddenRounds) -> None:
        self.api, self.dialect, self.hidden_rounds = api, history.dialect, hidden_rounds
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
        return self.api.forbids_tools(self._choice)

    def _setting(self, name: str) -> Any:
        if not self._settings:
            self._settings = members(self._history.document.body)
        return parse(self._settings[name]) if name in self._settings else None

    def _loop_settings(self) -> Object:
        return {name: self._setting(name) for name in self.api.setting_keys}

    def _declare(self, tools: Mapping[str, Tool]) -> None:
        api, declarations = self.api, self._history.document.view.tools
        try:
            names = api.may_be_ours(declarations, tools)
            specs = elements(declarations) if any(may_be for _, may_be in names) else []
            found = [
                api.declare(parse(spec), tools) if may_be else None
                for spec, (_, may_be) in zip(specs, names, strict=False)
            ]
        except UNREADABLE:  # no tools, or malformed ones: that is for the vendor to judge
            return
        ours = [each for each in found if each]
        if not ours:
            return
        self.declared = {each.name: each.terms for each in ours}
        self._client_tools = [spec for spec, each in zip(specs, found, strict=True) if not each]
        clients_names = [name for (name, _), each in zip(names, found, strict=True) if not each]
        if clash := self.declared.keys() & clients_names or (self.declared if len(self.declared) < len(ours) else ()):
            raise Refusal(f"Two tools have the same name, and this gateway runs one of them ({', '.join(clash)}).")
        api.check(self._loop_settings(), self.declared)
        pairs = list(zip(specs, found, strict=True))
        if any(each and each.spec != parse(spec) for spec, each in pairs):
            self._edits[api.tools_key] = [each.spec if each else spec for spec, each in pairs]
        choice = self._setting(api.choice_key)
        self._choice = api.model_choice(choice, self.declared)
        if self._choice != choice:
            self._edits[api.choice_key] = self._choice

    def _entries(self) -> list[Any]:
        document = self._history.document
        if isinstance(document.view.entries, str):
            return self._edits.get(self.dialect.history_key) or [self.api.user_entry(document.view.entries)]
        return list(self._edits.get(self.dialect.history_key, document.entries))

    def _prepend(self, results: Sequence[Object], order: Sequence[str]) -> None:
        if results:
            entries = [parse(entry) if isinstance(entry, Raw) else entry for entry in self._entries()]
            self._edits[self.dialect.history_key] = self.api.with_results(results, entries, order)

    async def amend(self, status: int, read_error: Callable[[], Object]) -> bool:
        """After the first round: whether it was refused for something of ours, and can be sent again."""
        if status not in (400, 413, 422):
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
        self.hidden_rounds.our_thinking |= thinking_marks(self.dialect, said)
        if api.forced_name(self._choice) in ("", *(call.name for call in calls)):
            self._edits[api.choice_key] = self._choice = api.relaxed(self._choice)

    def body(self, *, is_last: bool) -> bytes:
        return self._build(is_last=is_last) if self.hidden or is_last else self.first_body

    def _build(self, *, is_last: bool) -> bytes:
        edits = dict(self._edits)
        if self.hidden:
            is_kept = self.api.keeps_history(self._loop_settings())
            edits[self.dialect.history_key] = self._newest if is_kept else self._entries() + self.hidden
        if is_last:
            edits |= self.api.last_round_edits(self._client_tools, self._choice, self.declared)
        body = self._history.document.body
        return splice(body, edits) if edits else body
