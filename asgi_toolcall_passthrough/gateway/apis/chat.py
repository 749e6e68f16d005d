"""The loop's wire shapes for Chat Completions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...dialects.base import decoded
from ...dialects.chat.assembler import DONE, REPLY, ChatAssembler, Reply
from ...dialects.chat.calls import CallTracker
from ...dialects.turns import content_text
from ...wire import sse
from ...wire.values import Object, dump, parse
from ..calls import Declared, ToolCall
from ..tools import Outcome, Tool
from .base import Composer, LoopApi, Refusal, function_for

# What makes a frame more than a piece of text. Each starts at a quote, which keeps the search fast.
_NEEDS_READING = re.compile(
    rb'"(?:tool_calls"\s*:\s*\[|finish_reason"\s*:\s*"[^"]|(?:usage|error)"\s*:\s*[{"]|role"\s*:\s*")'
).search
_OWN_KEYS = frozenset({"content", "role", "tool_calls"})


class _ChatComposer(Composer):
    _id: Any = None

    def begin_round(self) -> None:
        super().begin_round()
        self._parts: list[Object] | None = None
        self._payloads: list[bytes] = []
        self._tracker = CallTracker()
        self._shown_as: dict[int, int] = {}
        self._tail: list[Object] = []
        """The finish and what follows it."""
        self._ids: tuple[bytes, bytes] | None = None

    @property
    def is_whole(self) -> bool:
        return self.stop in ("tool_calls", "stop", "function_call") or (self.stop is None and bool(self._reply))

    def parts(self) -> list[Object]:
        if self._parts is None:
            choices = [choice for reply in decoded(self._payloads, REPLY) for choice in reply.choices if choice.delta]
            contents = [content for choice in choices if (content := choice.delta and choice.delta.get("content"))]
            text = "".join([each if type(each) is str else "".join(content_text(each)) for each in contents])
            others = [choice for choice in choices if not _OWN_KEYS.issuperset(choice.delta or ())]
            assembler = ChatAssembler(frozenset({key for choice in others for key in choice.delta or ()} - _OWN_KEYS))
            assembler.take([Reply(others)])
            fields = [field for turn in assembler.turns(unfinished=True).values() for field in turn.fields]
            message = {"role": "assistant", "content": text or None} | {
                f.name: f.value for f in fields if f.call is None
            }
            self._parts = [
                message,
                *(_call(c.id, c.name, "".join(c.fragments)) | c.fields for c in self._tracker.calls),
            ]
        return self._parts

    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        if payload == DONE:
            self.ended = True
            return b""
        self._payloads.append(payload)
        if self._ids and not self._tail and not _NEEDS_READING(payload):
            return frame if self.rounds == 1 else frame.replace(*self._ids, 1)
        event = parse(payload)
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
        if deltas := delta.pop("tool_calls", None):
            shown = list(filter(None, map(self._shown_delta, deltas)))
            delta |= {"tool_calls": shown} if shown else {}
        if self.is_untouched:
            return frame
        if self.rounds > 1:
            delta.pop("role", None)
        event = event | {"id": self._id}
        if self.stop:
            self._tail.append(event | {"choices": [choice | {"delta": {}}] if choice else []})
        if not any(value is not None for value in delta.values()):
            return b""
        event.pop("usage", None)
        return sse.frame(dump(event | {"choices": [choice | {"delta": delta, "finish_reason": None}]}))

    def _shown_delta(self, delta: Object) -> Object | None:
        call = self._tracker.add(delta)
        if call.name in self.declared:
            self.hides_calls = True
            return None
        return delta | {"index": self._shown_as.setdefault(call.position, len(self._shown_as))}

    def take_end_of_body(self) -> None:
        self.ended = self.stop is not None

    def take_document(self, reply: Object) -> None:
        (choice,) = reply["choices"]
        self._parts = self.api.parts_of([choice["message"]])
        self._end_with(reply, choice.get("finish_reason"))

    def _finish_reason(self) -> Any:
        return (self.stop or "length") if not self.is_whole else "tool_calls" if self.has_client_calls() else "stop"

    def last_frames(self, shown: list[Object]) -> bytes:
        if self.is_untouched:
            return sse.frame(DONE)
        closing = next((event for event in self._tail if event["choices"]), None) or parse(self._payloads[-1])
        choice = (closing.get("choices") or [{"index": 0}])[0] | {"delta": {}, "finish_reason": self._finish_reason()}
        events = [closing | {"id": self._id, "choices": [choice]}]
        events += [event for event in self._tail if not event["choices"]]
        if usage := self.total_usage():
            events = [event | {"usage": None} if event.get("usage") else event for event in events]
            events[-1]["usage"] = usage
        return b"".join([*(sse.frame(dump(event)) for event in events), sse.frame(DONE)])

    def document(self, shown: list[Object]) -> Object:
        (message,) = self.api.entries_of(shown)
        if message.get("content") is None and "tool_calls" not in message:
            message["content"] = ""
        choice = self._reply["choices"][0] | {"message": message, "finish_reason": self._finish_reason()}
        return self._reply | {"choices": [choice]} | ({"usage": usage} if (usage := self.total_usage()) else {})

    def error_frames(self, error: Object) -> bytes:
        return sse.frame(dump(error)) + sse.frame(DONE)


def _call(call_id: str, name: str, arguments: str) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatLoopApi(LoopApi):
    """The parts of a message are the message without its calls, and then each call."""

    composer = _ChatComposer

    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> tuple[str, Declared, Object] | None:
        function = spec.get("function") or {}
        if not (tool := tools.get(function.get("name") or "")):
            return None
        return tool.name, Declared(tool), spec | {"function": function_for(function, tool, "parameters")}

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
