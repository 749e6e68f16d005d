"""The loop's wire shapes for Anthropic Messages."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...dialects.messages import EVENT, MessagesAssembler, StreamEvent, blocks_of
from ...wire import sse
from ...wire.values import Object, dump, parse, splice, view
from ..calls import Declared, ToolCall
from ..tools import Outcome, Tool
from .base import LoopApi, stated_error
from .composer import Composer, renumbered
from .declarations import (
    Declaration,
    declared_function,
)
from .messages_tools import declared_native, echoed_outcome, native_name, shown_content

_FALLBACK = "fallback"


def _frame(kind: str, **data: Any) -> bytes:
    return sse.frame(dump({"type": kind, **data}), kind)


class _MessagesComposer(Composer):
    ping = _frame("ping")
    required_counts = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")

    def __init__(self, api: LoopApi, declared: Mapping[str, Declared]) -> None:
        super().__init__(api, declared)
        self._uses = {"web_search_requests": 0, "web_fetch_requests": 0}
        self._container: Object = {}
        self._shown_id = self._last_id = ""

    def begin_round(self) -> None:
        super().begin_round()
        self._assembler = MessagesAssembler(keeps_text=True)
        self._shown_as: dict[int, int] = {}
        self._open: set[int] = set()
        self._held = bytearray()

    @property
    def is_whole(self) -> bool:
        return self.stop in ("tool_use", "end_turn") and not self._open

    def parts(self) -> list[Object]:
        return self._assembler.blocks()

    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        if payload == sse.DONE:  # some proxies end every stream with it
            return b""
        event = view(payload, EVENT)
        self._assembler.add([payload])
        if event.content_block:
            if event.content_block["type"] == _FALLBACK:  # the declined model may have been cut off in a block
                self._open.clear()
            self._open.add(event.index)
            self.hides_calls |= (is_ours := self.is_ours(event.content_block))
            if is_ours:
                return b""
            index = self._shown_as[event.index] = self._next_index()
            return frame if index == event.index else sse.with_data(frame, splice(payload, {"index": index}))
        if event.type == "content_block_stop":
            self._open.discard(event.index)
        elif event.type != "content_block_delta":
            return self._take_lifecycle(frame, event.type, parse(payload))
        shown_as = self._shown_as.get(event.index)
        return b"" if shown_as is None else renumbered(frame, b"index", event.index, shown_as)

    def _take_lifecycle(self, frame: bytes, kind: str, event: Object) -> bytes:
        if kind == "error" or "error" in event:
            self.failed = True  # the SDK raises only for a frame with this name
            return self.error_frames({"type": "error", "error": {"type": "api_error"} | stated_error(dump(event))})
        if kind == "message_start":
            self.usage = event["message"].get("usage") or {}
            self._note(event["message"])
            self._shown_id = self._shown_id or self._last_id
            return frame if self.rounds == 1 else b""
        if kind not in ("message_delta", "message_stop"):
            return frame
        if kind == "message_delta":
            self._reply, self.stop = event, event["delta"].get("stop_reason") or self.stop
            self._note(event["delta"])
            self.usage = self.usage | {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
        self.ended = kind == "message_stop"
        self._held += frame
        return b""

    def take_document(self, reply: Object) -> None:
        self._assembler.take(StreamEvent(content=reply["content"]))
        self._note(reply)
        self._end_with(reply, reply.get("stop_reason"))

    def _note(self, message: Object) -> None:
        self._last_id = message.get("id") or self._last_id
        if isinstance(container := message.get("container"), dict) and container.get("id"):
            self._container = container

    def next_round_edits(self, settings: Object) -> Object:
        """A program that called our tool waits for the result in its container."""
        if not self._container:
            return {}
        asked, name = settings["container"], self._container["id"]
        return {"container": asked | {"id": name} if isinstance(asked, dict) else name}

    def reply_ids(self) -> tuple[str, str] | None:
        return (self._shown_id or self._last_id, self._last_id) if self._last_id else None

    def _show(self, block: Object, start: Object, *deltas: Object) -> bytes:
        self.earlier.append(block)
        index = self._next_index()
        frames = [_frame("content_block_start", index=index, content_block=start)]
        frames += [_frame("content_block_delta", index=index, delta=delta) for delta in deltas]
        return b"".join([*frames, _frame("content_block_stop", index=index)])

    def native_call_begins(self, call: ToolCall) -> bytes:
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        block = {"type": "server_tool_use", "id": self.api.new_native_id(), "name": call.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": dump(arguments).decode()}
        return self._show(block | {"input": arguments}, block, delta)

    def native_call_ends(self, outcome: Outcome) -> bytes:
        call = self.earlier[-1]
        name = native_name(self.declared[call["name"]].tool)
        self._uses[f"{name}_requests"] += not outcome.error_code
        block = {"type": f"{name}_tool_result", "tool_use_id": call["id"], "content": shown_content(name, outcome)}
        return self._show(block, block)

    def _ending(self) -> tuple[Object, Object]:
        stop, usage = self.stop, self.total_usage()
        if stop in ("tool_use", "end_turn"):
            stop = "tool_use" if self.has_client_calls() else "end_turn"
        if self.shows_native_calls:
            counts = usage.get("server_tool_use") or {}
            usage["server_tool_use"] = counts | {key: n + (counts.get(key) or 0) for key, n in self._uses.items()}
        return {"stop_reason": stop} | ({"container": self._container} if self._container else {}), usage

    def last_frames(self, shown: list[Object]) -> bytes:
        if self.is_untouched:
            return bytes(self._held)
        stop, usage = self._ending()
        delta = self._reply | {"type": "message_delta", "delta": self._reply.get("delta", {}) | stop, "usage": usage}
        return sse.frame(dump(delta), "message_delta") + _frame("message_stop")

    def document(self, shown: list[Object]) -> Object:
        stop, usage = self._ending()
        return self._reply | stop | {"content": shown, "usage": usage}

    def error_frames(self, error: Object) -> bytes:
        return sse.frame(dump(error), "error")


class MessagesLoopApi(LoopApi):
    composer = _MessagesComposer
    native_id_prefix = "srvtoolu_gateway_"
    continuation_key = "thread"
    setting_keys = ("container", "thread")
    no_tool_choice: ClassVar = {"type": "none"}

    def declare(self, spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
        is_function = spec.get("type") in (None, "", "custom")
        return declared_function(spec, tools, "input_schema") if is_function else declared_native(spec, tools)

    def forced_name(self, choice: Any) -> str | None:
        kind = choice.get("type") if isinstance(choice, dict) else None
        return "" if kind == "any" else choice.get("name") if kind == "tool" else None

    def relaxed(self, choice: Any) -> Any:
        return {key: value for key, value in choice.items() if key != "name"} | {"type": "auto"}

    def call_of(self, part: Object) -> ToolCall | None:
        return ToolCall(part["id"], part["name"], part.get("input")) if part["type"] == "tool_use" else None

    def standing(self, parts: Sequence[Object]) -> list[Object]:
        """Before a `fallback` block, a model declined. Its thinking and its unanswered calls are void."""
        cut = max((at for at, part in enumerate(parts) if part["type"] == _FALLBACK), default=0)
        answered = {part.get("tool_use_id") for part in parts}

        def is_void(part: Object) -> bool:
            kind: str = part["type"]
            return kind.endswith("thinking") or (kind.endswith("tool_use") and part.get("id") not in answered)

        return [part for at, part in enumerate(parts) if at >= cut or not is_void(part)]

    def entries_for_calls(self, calls: Sequence[ToolCall]) -> list[Object]:
        return self.entries_of(
            [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments or {}} for call in calls]
        )

    def with_empty_input(self, call: Object) -> Object:
        return call | {"input": {}}

    def parts_of(self, entries: Sequence[Object]) -> list[Object]:
        return [block for entry in entries for block in blocks_of(entry["content"])]

    def entries_of(self, parts: Sequence[Object]) -> list[Object]:
        # The API refuses empty text, although a model can produce it.
        blocks = [part for part in parts if part["type"] != "text" or part["text"].strip()]
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def result(self, call_id: str, outcome: Outcome) -> Object:
        result = {"type": "tool_result", "tool_use_id": call_id, "content": outcome.text}
        return result | ({"is_error": True} if outcome.error_code else {})

    def answers(self, entry: Object) -> str | None:
        return entry.get("tool_use_id") if entry.get("type") == "tool_result" else None

    def shortened(self, entry: Object) -> Object:
        if entry.get("role") == "user":
            return entry | {"content": list(map(super().shortened, entry["content"]))}
        return super().shortened(entry)

    def can_be_continued(self, request: Object) -> bool:
        return bool(request["thread"])

    def continued_id(self, setting: Any) -> Any:
        return setting.get("previous_message_id") if isinstance(setting, dict) else None

    def continuing(self, setting: Any, reply_id: str) -> Any:
        return setting | {"previous_message_id": reply_id}

    def with_results(self, results: Sequence[Object], following: list[Any], order: Sequence[str]) -> list[Any]:
        joins = following and following[0].get("role") == "user"
        message, rest = (following[0], following[1:]) if joins else ({"role": "user"}, following)
        return [message | {"content": super().with_results(results, blocks_of(message.get("content")), order)}, *rest]

    def unshow(self, part: Object) -> tuple[Object | None, Object | None] | None:
        shown_id = str(part.get("tool_use_id") or part.get("id"))
        if not shown_id.startswith(self.native_id_prefix):
            return None
        call_id = "toolu_" + shown_id.removeprefix(self.native_id_prefix)
        if part["type"] == "server_tool_use":
            return {"type": "tool_use", "id": call_id, "name": part["name"], "input": part["input"]}, None
        return None, self.result(call_id, echoed_outcome(part["content"]))
