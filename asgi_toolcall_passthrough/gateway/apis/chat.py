"""The loop's wire shapes for Chat Completions."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ...dialects.chat.assembler import CallDelta, ChatAssembler
from ...dialects.chat.calls import StreamedCall
from ...dialects.turns import content_text
from ...wire import sse
from ...wire.values import Object, dump, parse
from ..calls import Declared, ToolCall
from ..links import citations
from ..tools import Outcome, Tool
from .base import LoopApi
from .composer import Composer
from .declarations import Declaration, Refusal, declared_function

# What makes a frame more than a piece of text. Each starts at a quote, which keeps the search fast.
_NEEDS_READING = re.compile(
    rb'"(?:tool_calls"\s*:\s*\[|finish_reason"\s*:\s*"[^"]|(?:usage|error)"\s*:\s*[{"]|role"\s*:\s*")'
).search


class _ChatComposer(Composer):
    _id: Any = None

    def begin_round(self) -> None:
        super().begin_round()
        self._parts: list[Object] | None = None
        self._assembler = ChatAssembler(keeps_text=True)
        self._unread: list[bytes] = []
        """Payloads that went to the client at once, and that the assembler has yet to take."""
        self._last_event: Object = {}
        self._shown_as: dict[int, int] = {}
        self._waiting: deque[CallDelta] = deque()
        """From the first piece of a call whose name does not yet tell whose it is."""
        self._tail: list[Object] = []
        """The finish and what follows it."""
        self._ids: tuple[bytes, bytes] | None = None

    @property
    def is_whole(self) -> bool:
        return self.stop in ("tool_calls", "stop", "function_call") or (self.stop is None and bool(self._reply))

    def parts(self) -> list[Object]:
        if self._parts is None:
            self._catch_up()
            self._parts = self.api.parts_of([self._assembler.message()])
        return self._parts

    def _catch_up(self) -> None:
        self._assembler.add(self._unread)
        self._unread.clear()

    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        if payload == sse.DONE:
            self.ended = True
            if not (shown := self._release()):
                return b""
            choice = {"index": 0, "delta": {"tool_calls": shown}, "finish_reason": None}
            return sse.frame(dump(self._last_event | {"id": self._id, "choices": [choice]}))
        if self._ids and not self._tail and not _NEEDS_READING(payload):
            self._unread.append(payload)
            return frame if self.rounds == 1 else frame.replace(*self._ids, 1)
        self._catch_up()
        self._assembler.add([payload])
        event = self._last_event = parse(payload)
        if event.get("error"):
            self.failed = True
            return frame
        return self._take_event(frame, event)

    def _take_event(self, frame: bytes, event: Object) -> bytes:
        if event.get("id"):
            self._id = self._id or event["id"]
            self._ids = dump(event["id"]), dump(self._id)
        self.usage = event.get("usage") or self.usage
        choice = (event.get("choices") or [{}])[0]
        self.stop = choice.get("finish_reason") or self.stop
        delta = dict(choice.get("delta") or {})
        if given := delta.pop("tool_calls", None) or []:
            self._waiting += self._assembler.call_deltas
        if shown := self._release():
            delta["tool_calls"] = shown
        if self.is_untouched:
            return frame if shown == given else sse.frame(dump(event | {"choices": [choice | {"delta": delta}]}))
        if self.rounds > 1:
            delta.pop("role", None)
        event = event | {"id": self._id}
        if self.stop:
            self._tail.append(event | {"choices": [choice | {"delta": {}}] if choice else []})
        if not any(value is not None for value in delta.values()):
            return b""
        event.pop("usage", None)
        return sse.frame(dump(event | {"choices": [choice | {"delta": delta, "finish_reason": None}]}))

    def _release(self) -> list[Object]:
        """The pieces of the client's calls that can go out now, in their order."""
        shown = []
        while self._waiting and self._has_known_owner(self._waiting[0].call):
            delta = self._waiting.popleft()
            if delta.call.name in self.declared:
                self.hides_calls = True
                continue
            index = self._shown_as.setdefault(delta.call.position, len(self._shown_as))
            shown.append(delta.value if self.is_untouched else delta.value | {"index": index})
        return shown

    def _has_known_owner(self, call: StreamedCall) -> bool:
        if self.stop or self.ended or not self.may_become_ours(call.name):
            return True
        # A name is whole once arguments follow it: its own, or a later call's.
        latest = self._waiting[-1].call
        return bool(call.name and (call.fragments or (latest.position > call.position and latest.fragments)))

    def take_end_of_body(self) -> None:
        self.ended = self.stop is not None

    def take_document(self, reply: Object) -> None:
        (choice,) = reply["choices"]
        self._parts = self.api.parts_of([choice["message"]])
        self._end_with(reply, choice.get("finish_reason"))

    def _finish_reason(self) -> Any:
        return (self.stop or "length") if not self.is_whole else "tool_calls" if self.has_client_calls() else "stop"

    def _annotations(self, message: Object) -> list[Object]:
        cited = citations("".join(content_text(message.get("content"))), self.sources) if self.sources else []
        return [{"type": "url_citation", "url_citation": each} for each in cited]

    def last_frames(self, shown: list[Object]) -> bytes:
        if self.is_untouched:
            return sse.frame(sse.DONE)
        closing = next((event for event in self._tail if event["choices"]), None) or self._last_event
        choice = (closing.get("choices") or [{"index": 0}])[0] | {"delta": {}, "finish_reason": self._finish_reason()}
        events = [closing | {"id": self._id, "choices": [choice]}]
        if cited := self._annotations(self.api.entries_of(shown)[0]):
            opening = {"index": choice.get("index", 0), "delta": {"annotations": cited}, "finish_reason": None}
            events.insert(0, events[0] | {"choices": [opening]})
        events += [event for event in self._tail if not event["choices"]]
        if usage := self.total_usage():
            events = [event | {"usage": None} if event.get("usage") else event for event in events]
            events[-1]["usage"] = usage
        return b"".join([*(sse.frame(dump(event)) for event in events), sse.frame(sse.DONE)])

    def document(self, shown: list[Object]) -> Object:
        (message,) = self.api.entries_of(shown)
        if message.get("content") is None and "tool_calls" not in message:
            message["content"] = ""
        if cited := self._annotations(message):
            message["annotations"] = [*(message.get("annotations") or ()), *cited]
        choice = self._reply["choices"][0] | {"message": message, "finish_reason": self._finish_reason()}
        return self._reply | {"choices": [choice]} | ({"usage": usage} if (usage := self.total_usage()) else {})

    def error_frames(self, error: Object) -> bytes:
        return sse.frame(dump(error)) + sse.frame(sse.DONE)


class ChatLoopApi(LoopApi):
    """The parts of a message are the message without its calls, and then each call."""

    composer = _ChatComposer
    setting_keys = ("n",)

    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
        found = declared_function(spec.get("function") or {}, tools, "parameters")
        return [each._replace(spec=spec | {"function": each.spec}) for each in found]

    def check(self, request: Object, declared: Mapping[str, Declared]) -> None:
        if request.get("n") not in (None, 1):
            raise Refusal("n must be 1 in a request that declares a tool which this gateway runs.")

    def forced_name(self, choice: Any) -> str | None:
        if not isinstance(choice, dict):
            return "" if choice in ("required", "any") else None
        if allowed := choice.get("allowed_tools"):
            return "" if allowed.get("mode") == "required" else None
        name: str | None = (choice.get("function") or choice.get("custom") or {}).get("name")
        return name

    def relaxed(self, choice: Any) -> Any:
        allowed = isinstance(choice, dict) and choice.get("allowed_tools")
        return choice | {"allowed_tools": allowed | {"mode": "auto"}} if allowed else "auto"

    def call_of(self, part: Object) -> ToolCall | None:
        if "role" in part or not (function := part.get("function") or part.get("custom")):
            return None
        return ToolCall(part.get("id") or "", function["name"], function.get("arguments") or "")

    def entries_for_calls(self, calls: Sequence[ToolCall]) -> list[Object]:
        functions = [{"name": call.name, "arguments": dump(call.arguments or {}).decode()} for call in calls]
        made = [
            {"id": call.id, "type": "function", "function": each} for call, each in zip(calls, functions, strict=True)
        ]
        return [{"role": "assistant", "content": None, "tool_calls": made}]

    def with_empty_input(self, call: Object) -> Object:
        return call | {"function": call["function"] | {"arguments": "{}"}}

    def parts_of(self, entries: Sequence[Object]) -> list[Object]:
        (message,) = entries
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return [{"role": "assistant"} | rest, *(message.get("tool_calls") or ())]

    def entries_of(self, parts: Sequence[Object]) -> list[Object]:
        messages = [part for part in parts if "role" in part]
        text = "".join([piece for message in messages for piece in content_text(message.get("content"))])
        message = {key: value for key, value in messages[-1].items() if value is not None or key == "content"}
        calls = [{key: part[key] for key in part if key != "index"} for part in parts if "role" not in part]
        return [message | ({"content": text} if messages[1:] else {}) | ({"tool_calls": calls} if calls else {})]

    def result(self, call_id: str, outcome: Outcome) -> Object:
        return {"role": "tool", "tool_call_id": call_id, "content": outcome.marked_text}

    def answers(self, entry: Object) -> str | None:
        return entry.get("tool_call_id") if entry.get("role") == "tool" else None
