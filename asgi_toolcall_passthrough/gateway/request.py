"""The client's request, as each round sends it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from ..ledger.history import History
from ..wire.values import REMOVE, UNREADABLE, Object, elements, parse, splice
from .apis.base import LoopApi
from .apis.composer import Composer
from .apis.declarations import Declaration, Refusal
from .calls import Declared, ToolCall
from .hidden_rounds import Detail, HiddenRounds, thinking_marks
from .tools import Outcome, Tool

_ABOUT_CHOICE = re.compile(r"tool[_ ]?choice|forc\w+ (?:tool|function)", re.IGNORECASE).search
_ABOUT_LENGTH = re.compile(
    r"context[_ ]?(?:length|window|size|limit)|(?:prompt|input|request)[_ ](?:is[_ ])?too[_ ](?:long|large)"
    r"|too many (?:input )?tokens|token (?:limit|count)|maximum (?:prompt|model|input) length",
    re.IGNORECASE,
).search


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
        self._closes_tools = False
        """Whether the last round forbids every tool."""
        self._settings: Object = {}
        self._newest: list[Object] = []
        self._choice: Any = None
        self._gaps_filled = 0

    async def prepare(self, tools: Mapping[str, Tool]) -> None:
        """Raises `Refusal`."""
        self._declare(tools)
        await self._set_history(Detail.WHOLE if self.declared else Detail.NONE)

    async def _set_history(self, detail: Detail) -> None:
        api, key = self.api, self.dialect.history_key
        self._edits.pop(key, None)
        self.hidden_rounds.detail = detail
        if (entries := await self.hidden_rounds.entries()) is not None:
            self._edits[key] = entries
        setting = self._setting(api.continuation_key) if api.continuation_key else None
        named = api.continued_id(setting)
        continues = named or self._history.document.view.continues
        if api.continuation_key and continues and (rounds := await self.hidden_rounds.continued(continues)):
            if named and named != rounds["last_id"]:
                self._edits[api.continuation_key] = api.continuing(setting, rounds["last_id"])
            order = api.call_ids(rounds["last"])
            if any(call_id.encode() in self._history.document.body for call_id in order):
                self._prepend(rounds["pending"], order)
        self.first_body = self._build(is_last=False)

    @property
    def forbids_tools(self) -> bool:
        return self.api.forbids_tools(self._choice)

    @property
    def can_be_continued(self) -> bool:
        return self.api.can_be_continued(self._loop_settings())

    def _setting(self, name: str) -> Any:
        if not self._settings:
            self._settings = self._history.document.settings()
        return parse(self._settings[name]) if name in self._settings else None

    def _loop_settings(self) -> Object:
        return {name: self._setting(name) for name in self.api.setting_keys}

    def _declare(self, tools: Mapping[str, Tool]) -> None:
        api, declarations = self.api, self._history.document.view.tools
        try:
            names = api.may_be_ours(declarations, tools)
            specs = elements(declarations) if any(may_be for _, may_be in names) else []
            found = [
                api.declare(parse(spec), tools) if may_be else []
                for spec, (_, may_be) in zip(specs, names, strict=False)
            ]
        except UNREADABLE:  # no tools, or malformed ones: that is for the vendor to judge
            return
        if not any(found):
            return
        taken = {name for name, _ in names if isinstance(name, str)}
        found = [[each for each in group if not (each.is_optional and each.name in taken)] for group in found]
        ours = [each for group in found for each in group if each.spec]
        self.declared = {each.name: each.terms for each in ours}
        clients_names = [name for (name, _), each in zip(names, found, strict=True) if not each]
        self._closes_tools = not clients_names
        if clash := self.declared.keys() & clients_names or (self.declared if len(self.declared) < len(ours) else ()):
            raise Refusal(f"Two tools have the same name, and this gateway runs one of them ({', '.join(clash)}).")
        if ours:
            api.check(self._loop_settings(), self.declared)
        pairs = list(zip(specs, found, strict=True))
        if any(group and [each.spec for each in group] != [parse(spec)] for spec, group in pairs):
            sent = [[each.spec for each in group if each.spec] if group else [spec] for spec, group in pairs]
            self._edits[api.tools_key] = [spec for group in sent for spec in group]
        self._choose([each for group in found for each in group])
        if not (ours or clients_names):
            self._edits |= dict.fromkeys((api.tools_key, api.choice_key, "parallel_tool_calls"), REMOVE)

    def _choose(self, declarations: Sequence[Declaration]) -> None:
        api, asked = self.api, self._setting(self.api.choice_key)
        self._choice = api.model_choice(asked, {each.name: each.terms for each in declarations})
        if api.forced_name(self._choice) in [each.name for each in declarations if not each.spec]:
            self._relax()
        elif self._choice != asked:
            self._edits[api.choice_key] = self._choice

    def _relax(self) -> None:
        self._edits[self.api.choice_key] = self._choice = self.api.relaxed(self._choice)

    @property
    def _may_force_ours(self) -> bool:
        return self.api.forced_name(self._choice) in ("", *self.declared)

    def _entries(self) -> list[Any]:
        document = self._history.document
        if isinstance(document.view.entries, str):
            return self._edits.get(self.dialect.history_key) or [self.api.user_entry(document.view.entries)]
        return list(self._edits.get(self.dialect.history_key, document.entries))

    def entries_so_far(self) -> list[Any]:
        """The whole conversation, as the model has it."""
        return [parse(entry) if isinstance(entry, Raw) else entry for entry in self._entries()] + self.hidden

    def _prepend(self, results: Sequence[Object], order: Sequence[str]) -> None:
        if results:
            entries = [parse(entry) if isinstance(entry, Raw) else entry for entry in self._entries()]
            self._edits[self.dialect.history_key] = self.api.with_results(results, entries, order)

    async def amend(self, status: int, error: Object, *, is_last: bool) -> bool:
        """Whether a round was refused for something of ours, and can now be sent in another form."""
        words = " ".join(error.values())
        # OpenRouter says 404 when none of its hosts takes the choice.
        if status in (400, 404, 422) and _ABOUT_CHOICE(words) and self._loosen_choice(is_last=is_last):
            return True
        if status not in (400, 413, 422):
            return False
        if status == 413 or _ABOUT_LENGTH(words):  # the client cannot trim what it cannot see
            return await self._shorten()
        if self.hidden:  # the first round was accepted with the same history
            return False
        return await self._put_back_less(Detail.CALLS, Detail.NONE) or self._fill_gap(error)

    def _loosen_choice(self, *, is_last: bool) -> bool:
        if is_last:
            was_closed, self._closes_tools = self._closes_tools, False
            return was_closed
        if not self._may_force_ours:
            return False
        self._relax()
        self.first_body = self._build(is_last=False)
        return True

    async def _shorten(self) -> bool:
        """One step for each refusal, the oldest results first. The calls always stay."""
        if await self._put_back_less(Detail.SHORT_RESULTS):
            return True
        for end in (len(self.hidden) - len(self._newest), len(self.hidden)):
            if (shorter := list(map(self.api.shortened, self.hidden[:end]))) != self.hidden[:end]:
                self.hidden[:end] = shorter
                self._newest = self.hidden[-len(self._newest) :]
                return True
        return await self._put_back_less(Detail.CALLS)

    async def _put_back_less(self, *details: Detail) -> bool:
        """Go on to the first of these that changes the request."""
        before = self._edits.get(self.dialect.history_key)
        for detail in details:
            if self.hidden_rounds.has_put_back and detail.value > self.hidden_rounds.detail.value:
                await self._set_history(detail)
                if self._edits.get(self.dialect.history_key) != before:
                    return True
        return False

    def _fill_gap(self, error: Object) -> bool:
        """The app keeps a call of ours whose result we no longer have. Say so to the model, and go on."""
        call_id = self.api.unanswered_call(error)
        if not call_id or self._gaps_filled >= 5 or not self._history.document.view.continues:
            return False
        self._gaps_filled += 1
        is_new = call_id.encode() not in self.first_body
        if is_new:
            self._prepend([self.api.result(call_id, Outcome("This result is no longer available."))], [])
            self.first_body = self._build(is_last=False)
        return is_new

    def extend(
        self, composer: Composer, parts: Sequence[Object], calls: Sequence[ToolCall], results: Sequence[Object]
    ) -> None:
        """Add a round that called only our tools."""
        api, said = self.api, self.api.entries_of(parts)
        self._edits |= composer.next_round_edits(self._loop_settings())
        self._newest = api.with_results(results, [], [call.id for call in calls])
        self.hidden += said + self._newest
        self.hidden_rounds.our_thinking |= thinking_marks(self.dialect, said)
        if api.forced_name(self._choice) in ("", *(call.name for call in calls)):
            self._relax()

    def body(self, *, is_last: bool) -> bytes:
        return self._build(is_last=is_last) if self.hidden or is_last else self.first_body

    def _build(self, *, is_last: bool) -> bytes:
        edits = dict(self._edits)
        if self.hidden:
            is_kept = self.api.keeps_history(self._loop_settings())
            edits[self.dialect.history_key] = self._newest if is_kept else self._entries() + self.hidden
        # The tools stay: Bedrock refuses a history of calls without them, and Claude's thinking is bound to them.
        if is_last and self._closes_tools:
            edits[self.api.choice_key] = self.api.no_tool_choice
        elif is_last and self._may_force_ours:
            edits[self.api.choice_key] = self.api.relaxed(self._choice)
        body = self._history.document.body
        return splice(body, edits) if edits else body
