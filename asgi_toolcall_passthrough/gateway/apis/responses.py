"""The loop's wire shapes for OpenAI Responses."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from ...dialects.responses import ENDINGS, ResponsesAssembler
from ...wire import sse
from ...wire.values import Object, decoder, dump, parse, view
from ..calls import Declared, ToolCall
from ..tools import Outcome, Tool
from .base import LoopApi
from .composer import Composer, renumbered
from .declarations import (
    Declaration,
    Refusal,
    declared_function,
)
from .responses_tools import (
    annotated,
    annotations,
    as_functions,
    begun_item,
    declared_native,
    echoed_call,
    ended_item,
)

_TEXT_ENDINGS = ("response.output_text.done", "response.content_part.done", "response.output_item.done")
_UNANSWERED = re.compile(r"No tool output found for (?:function|tool) call ([\w:.-]*\w)")


class _Head(Struct, gc=False):
    type: str = ""
    output_index: int | None = None
    sequence_number: int | None = None
    item: Object | None = None
    response: Object | None = None
    error: Any = None


_HEAD = decoder(_Head)


class _ResponsesComposer(Composer):
    def __init__(self, api: LoopApi, declared: Mapping[str, Declared]) -> None:
        super().__init__(api, declared)
        self._events_sent = 0
        self._first: Object = {}

    def begin_round(self) -> None:
        super().begin_round()
        self._assembler = ResponsesAssembler(keeps_text=True)
        self._shown_as: dict[int, int | None] = {}
        self._waiting: list[tuple[bytes, bytes, _Head]] = []
        """The frames since a call began whose name may be only the start of one of ours."""
        self._held = b""

    @property
    def is_whole(self) -> bool:
        return self.stop in ("completed", None)

    def parts(self) -> list[Object]:
        return self._assembler.items()

    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        if payload == sse.DONE:  # some proxies end every stream with it
            return b""
        event = view(payload, _HEAD)
        if not self._waiting and not self._opens_unnamed_call(event):
            return self._take_event(frame, payload, event)
        self._waiting.append((frame, payload, event))
        opening = self._waiting[0][2]
        if event is not opening and event.item and event.output_index == opening.output_index:
            opening.item = event.item
        elif event.response is None and not event.error and event.type != "error":
            return b""
        (first, *rest), self._waiting = self._waiting, []
        return b"".join([self._take_event(*first), *(self.take_frame(each[0], each[1]) for each in rest)])

    def _opens_unnamed_call(self, event: _Head) -> bool:
        if event.type != "response.output_item.added" or not event.item or event.item.get("type") != "function_call":
            return False
        name = event.item.get("name") or ""
        return name not in self.declared and self.may_become_ours(name)

    def _take_event(self, frame: bytes, payload: bytes, event: _Head) -> bytes:
        if event.response is not None:
            return self._take_lifecycle(frame, payload, event.type, event.response)
        if event.error or event.type == "error":
            self.failed = True
        index = shown_as = event.output_index
        if index is not None:
            if index not in self._shown_as:
                is_ours = bool(event.item and self.is_ours(event.item))
                self.hides_calls |= is_ours
                self._shown_as[index] = None if is_ours else self._next_index()
            if event.item:
                self._assembler.add([payload])
            if (shown_as := self._shown_as[index]) is None:
                return b""
        if self.is_untouched:
            self._events_sent = max(self._events_sent, event.sequence_number or 0) + 1
            return frame
        if self.sources and event.type in _TEXT_ENDINGS:
            return self._with_citations(parse(payload) | {"output_index": shown_as})
        if event.item:  # it may hold the same keys deeper down
            return self._event(parse(payload) | {"output_index": shown_as})
        self._events_sent += 1
        frame = renumbered(frame, b"sequence_number", event.sequence_number, self._events_sent - 1)
        return renumbered(frame, b"output_index", index, shown_as or 0)

    def _take_lifecycle(self, frame: bytes, payload: bytes, kind: str, response: Object) -> bytes:
        self._first = self._first or response
        if kind in ENDINGS:
            self._assembler.add([payload])
            self._held = frame
            self._end_with(response, response.get("status"))
            return b""
        self.failed |= kind == "response.failed"
        if self.is_untouched:
            self._events_sent += 1
            return frame
        return self._event(parse(payload) | {"response": response | {"id": self._first["id"]}}) if self.failed else b""

    def take_document(self, reply: Object) -> None:
        self._first = self._first or {key: reply[key] for key in ("tool_choice",) if key in reply}
        self._assembler.take_output(reply["output"])
        self._end_with(reply, reply.get("status"))

    def _event(self, event: Object) -> bytes:
        self._events_sent += 1
        return sse.frame(dump(event | {"sequence_number": self._events_sent - 1}), event["type"])

    def _native_event(self, kind: str) -> bytes:
        item = self.earlier[-1]
        subject = {"item": item} if kind.startswith("output_item") else {"item_id": item["id"]}
        return self._event({"type": f"response.{kind}", "output_index": self._parts_sent - 1, **subject})

    def native_call_begins(self, call: ToolCall) -> bytes:
        self.earlier.append(item := begun_item(self.api.new_native_id(), call, self.declared[call.name].tool))
        self._next_index()
        stages = ["in_progress", "searching"] if item["type"] == "web_search_call" else ["in_progress"]
        return b"".join(map(self._native_event, ["output_item.added", *(f"{item['type']}.{each}" for each in stages)]))

    def native_call_ends(self, outcome: Outcome) -> bytes:
        item = self.earlier[-1] = ended_item(self.earlier[-1], outcome)
        has_event = item["type"] == "mcp_call" or not outcome.error_code  # a search has none for a failure
        kinds = [f"{item['type']}.{item['status']}"] if has_event else []
        return b"".join(map(self._native_event, [*kinds, "output_item.done"]))

    def _with_citations(self, event: Object) -> bytes:
        """For an event that ends a text, its part or its item. The text has gone out by then, so none of it waits."""
        if event["type"] != "response.output_text.done":
            key = "item" if "item" in event else "part"
            return self._event(event | {key: annotated(event[key], self.sources)})
        place = {key: event.get(key) for key in ("item_id", "output_index", "content_index")}
        added = [
            {"type": "response.output_text.annotation.added", **place, "annotation_index": at, "annotation": each}
            for at, each in enumerate(annotations(event.get("text"), self.sources))
        ]
        return b"".join(map(self._event, [*added, event]))

    def last_frames(self, shown: list[Object]) -> bytes:
        if self.is_untouched:
            return self._held
        kind = "response.completed" if self.is_whole else "response.incomplete"
        return self._event({"type": kind, "response": self.document(shown)})

    def document(self, shown: list[Object]) -> Object:
        # The last round may have had another choice, and a stream has announced the first round's id.
        first = {key: self._first[key] for key in ("id", "tool_choice") if key in self._first}
        output = [annotated(item, self.sources) for item in shown] if self.sources else shown
        return self._reply | first | {"output": output, "usage": self.total_usage() or None}

    def total_usage(self) -> Object:
        """Codex compacts its history by `input_tokens`, so those are the last round's."""
        usage = super().total_usage()
        if self.rounds > 1 and type(last := self.usage.get("input_tokens")) is int:
            if type(usage.get("total_tokens")) is int:
                usage["total_tokens"] -= usage["input_tokens"] - last
            usage |= {key: value for key, value in self.usage.items() if key.startswith("input_tokens")}
        return usage

    def error_frames(self, error: Object) -> bytes:
        stated = error["error"]
        flat = {"code": stated["code"] or stated["type"], "message": stated["message"], "param": stated["param"]}
        return self._event({"type": "error", **flat, "error": stated})  # the SDKs raise only for the nested form

    def reply_ids(self) -> tuple[str, str] | None:
        last = self._reply.get("id")
        return (self._first.get("id") or last, last) if last else None


class ResponsesLoopApi(LoopApi):
    composer = _ResponsesComposer
    setting_keys = ("background", "conversation", "max_tool_calls")
    native_id_prefix = "ws_gateway_"
    continuation_key = "previous_response_id"
    result_key = "output"

    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
        is_function = spec.get("type") == "function"
        return declared_function(spec, tools, "parameters") if is_function else declared_native(spec, tools)

    def check(self, request: Object, declared: Mapping[str, Declared]) -> None:
        if request.get("background"):
            raise Refusal("background cannot be used with a tool that this gateway runs.")
        for each in declared.values():
            if each.is_native and type(request.get("max_tool_calls")) is int:
                each.uses_left = request["max_tool_calls"]

    def forced_name(self, choice: Any) -> str | None:
        if not isinstance(choice, dict):
            return "" if choice == "required" else None
        return "" if choice.get("mode") == "required" else choice.get("name")

    def model_choice(self, choice: Any, declared: Mapping[str, Declared]) -> Any:
        kind = choice.get("type") or "" if isinstance(choice, dict) else ""
        if kind == "allowed_tools":
            return choice | {"tools": [entry for each in choice["tools"] for entry in as_functions(each, declared)]}
        if not kind or (functions := as_functions(choice, declared)) == [choice]:
            return choice
        return functions[0] if kind != "mcp" or len(functions) == 1 else "required"

    def relaxed(self, choice: Any) -> Any:
        return choice | {"mode": "auto"} if isinstance(choice, dict) and "mode" in choice else "auto"

    def call_of(self, part: Object) -> ToolCall | None:
        kind = part.get("type") or ""
        if kind == "mcp_approval_request":
            return ToolCall(part["id"], f"({kind})", "")
        if part.get("call_id") is None or not kind.endswith("_call") or part.get("execution") == "server":
            return None
        # Only a plain function can be ours. Any other call is the client's to answer.
        is_plain = kind == "function_call" and not part.get("namespace")
        return ToolCall(part["call_id"], part["name"] if is_plain else f"({kind})", part.get("arguments") or "")

    def calls_in(self, entry: Object) -> list[ToolCall]:
        return super().calls_in(entry) if entry.get("type") == "function_call" else []

    def entries_for_calls(self, calls: Sequence[ToolCall]) -> list[Object]:
        return [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": dump(arguments or {}).decode()}
            for call_id, name, arguments in calls
        ]

    def with_empty_input(self, call: Object) -> Object:
        return call | {"arguments": "{}"}

    def parts_of(self, entries: Sequence[Object]) -> list[Object]:
        return list(entries)

    def entries_of(self, parts: Sequence[Object]) -> list[Object]:
        return [{key: value for key, value in part.items() if value is not None} for part in parts]

    def result(self, call_id: str, outcome: Outcome) -> Object:
        return {"type": "function_call_output", "call_id": call_id, "output": outcome.marked_text}

    def answers(self, entry: Object) -> str | None:
        return entry.get("call_id") if str(entry.get("type")).endswith("_output") else None

    def unshow(self, part: Object) -> tuple[Object | None, Object | None] | None:
        _, mark, random = str(part.get("id")).partition(self.native_id_prefix)
        if not mark:
            return None
        call, outcome = echoed_call(f"call_{random}", part)
        return self.entries_for_calls([call])[0], self.result(call.id, outcome)

    def keeps_history(self, request: Object) -> bool:
        return bool(request.get("conversation"))

    def unanswered_call(self, error: Object) -> str | None:
        found = _UNANSWERED.search(error.get("message", ""))
        return found[1] if found else None
