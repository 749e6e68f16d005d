"""The vendor's side of each API: read the turns of a request, write a reply, and word a refusal."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

Object = dict[str, Any]


@dataclass
class Spoken:
    """An assistant turn."""

    text: str = ""
    calls: list[tuple[str, str, Any]] = field(default_factory=list)
    """Id, name and arguments. Arguments that are a string are sent as they are."""
    state: Object = field(default_factory=dict)
    """Vendor fields by name."""
    stop: str | None = None
    id: str = ""


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or ())


def _spelled(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _halves(text: str) -> list[str]:
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def _event(payload: Object) -> str:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    return f"{name}data: {json.dumps(payload)}\n\n"


class VendorApi(ABC):
    fields: tuple[str, ...]

    @abstractmethod
    def turns(self, request: Object) -> Iterator[Spoken]: ...

    @abstractmethod
    def whole(self, turn: Spoken, model: str) -> Object: ...

    @abstractmethod
    def frames(self, turn: Spoken, model: str) -> Iterator[str]: ...

    def error(self, message: str, name: str) -> Any:
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


class ChatApi(VendorApi):
    fields = ("extra_content", "reasoning_content", "reasoning_details")

    def turns(self, request: Object) -> Iterator[Spoken]:
        for message in request["messages"]:
            if message["role"] == "assistant":
                calls = message.get("tool_calls") or []
                state = {key: message[key] for key in self.fields if message.get(key) is not None}
                for position, call in enumerate(calls):
                    if call.get("extra_content"):
                        state["sibling signature" if position else "extra_content"] = call["extra_content"]
                made = [(call.get("id"), call["function"]["name"], call["function"]["arguments"]) for call in calls]
                yield Spoken(_text(message.get("content")), made, state)

    def _message(self, turn: Spoken) -> Object:
        message = {"role": "assistant", "content": turn.text or None, **turn.state}
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": _spelled(arguments)}}
            for call_id, name, arguments in turn.calls
        ]
        if calls and "extra_content" in message:
            calls[0]["extra_content"] = message.pop("extra_content")
        return message | ({"tool_calls": calls} if calls else {})

    def _envelope(self, turn: Spoken, model: str, kind: str, **choice: Any) -> Object:
        return {
            "id": f"chatcmpl-{turn.id}",
            "object": kind,
            "created": 1,
            "model": model,
            "choices": [{"index": 0, **choice}],
        }

    def whole(self, turn: Spoken, model: str) -> Object:
        finish = turn.stop or ("tool_calls" if turn.calls else "stop")
        reply = self._envelope(turn, model, "chat.completion", message=self._message(turn), finish_reason=finish)
        return reply | {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        message, is_gemini = self._message(turn), "extra_content" in turn.state
        deltas: list[Object] = [{"role": "assistant"}]
        deltas += [{"reasoning_content": piece} for piece in _halves(message.get("reasoning_content", ""))]
        for detail in message.get("reasoning_details", ()):
            unsigned = {key: value for key, value in detail.items() if key not in ("text", "signature")}
            deltas += [{"reasoning_details": [unsigned | {"text": piece}]} for piece in _halves(detail["text"])]
            deltas.append({"reasoning_details": [unsigned | {"signature": detail["signature"]}]})
        deltas += [{"content": piece} for piece in _halves(turn.text)]
        for index, call in enumerate(message.get("tool_calls", ())):
            if is_gemini:  # whole calls, and no index
                deltas.append({"tool_calls": [call]})
                continue
            deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
            pieces = _halves(call["function"]["arguments"])
            deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
        for delta in deltas:
            yield _event(self._envelope(turn, model, "chat.completion.chunk", delta=delta, finish_reason=None))
        last = {"extra_content": message["extra_content"]} if "extra_content" in message else {}
        finish = turn.stop or ("tool_calls" if turn.calls and not is_gemini else "stop")
        end = self._envelope(turn, model, "chat.completion.chunk", delta=last, finish_reason=finish)
        yield _event(end)
        yield _event(end | {"choices": [], "usage": self.whole(turn, model)["usage"]})
        yield "data: [DONE]\n\n"

    def error(self, message: str, name: str) -> Any:
        if name == "extra_content":
            return [GeminiApi().error(message, name)]
        if name == "reasoning_details":
            raw = json.dumps(GeminiApi().error(message, name))
            return {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
        return super().error(message, name)


class MessagesApi(VendorApi):
    fields = ("thinking",)

    def turns(self, request: Object) -> Iterator[Spoken]:
        for message in request["messages"]:
            if message["role"] == "assistant":
                blocks = [] if isinstance(message["content"], str) else message["content"]
                calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
                thinking = [block for block in blocks if "thinking" in block["type"]]
                # Thinking must open the message, so any that stands later shows as a different value.
                value = thinking if thinking == blocks[: len(thinking)] else ["misplaced"]
                yield Spoken(_text(message["content"]), calls, {"thinking": value} if thinking else {})

    def whole(self, turn: Spoken, model: str) -> Object:
        blocks = [*turn.state.get("thinking", ()), *([{"type": "text", "text": turn.text}] if turn.text else ())]
        blocks += [{"type": "tool_use", "id": i, "name": name, "input": arguments} for i, name, arguments in turn.calls]
        stop = turn.stop or ("tool_use" if turn.calls else "end_turn")
        head = {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": model, "content": blocks}
        return head | {"stop_reason": stop, "stop_sequence": None, "usage": {"input_tokens": 10, "output_tokens": 5}}

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        message = self.whole(turn, model)
        start: Object = message | {
            "content": [],
            "stop_reason": None,
            "usage": {"input_tokens": 10, "output_tokens": 1},
        }
        yield _event({"type": "message_start", "message": start})
        for index, block in enumerate(message["content"]):
            kind = block["type"]
            if kind == "tool_use":
                empty: Object = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in _halves(_spelled(block["input"]))]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _halves(block[kind])]
                deltas += [{"type": "signature_delta", "signature": block["signature"]}] if kind == "thinking" else []
            yield _event({"type": "content_block_start", "index": index, "content_block": block | empty})
            yield from (_event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
            yield _event({"type": "content_block_stop", "index": index})
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield _event({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}})
        yield _event({"type": "message_stop"})

    def error(self, message: str, name: str) -> Any:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


class GeminiApi(VendorApi):
    fields = ("thoughtSignature",)

    def turns(self, request: Object) -> Iterator[Spoken]:
        for role, contents in groupby(request["contents"], key=lambda content: content.get("role")):
            if role == "model":
                turn, parts = Spoken(), [part for content in contents for part in content["parts"]]
                has_calls = any("functionCall" in part or "function_call" in part for part in parts)
                for part in parts:
                    call = part.get("functionCall") or part.get("function_call")
                    signature = part.get("thoughtSignature") or part.get("thought_signature")
                    if signature and (call or not has_calls):
                        name = "sibling signature" if turn.calls else "thoughtSignature"
                        turn.state[name] = signature.replace("-", "+").replace("_", "/")
                    if call:
                        turn.calls.append((call.get("id"), call["name"], call.get("args") or {}))
                    elif not part.get("thought"):
                        turn.text += part.get("text") or ""
                yield turn

    def _parts(self, turn: Spoken) -> list[Object]:
        calls: list[Object] = [
            {"functionCall": {"name": name, "args": arguments} | ({"id": call_id} if call_id else {})}
            for call_id, name, arguments in turn.calls
        ]
        texts: list[Object] = [{"text": turn.text}] if turn.text else []
        (calls or texts or [{}])[0].update(turn.state)
        return texts + calls

    def _reply(self, parts: list[Object], model: str, **more: Any) -> Object:
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **more}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

    def whole(self, turn: Spoken, model: str) -> Object:
        return self._reply(self._parts(turn), model, finishReason=turn.stop or "STOP")

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        parts = [*({"text": piece} for piece in _halves(turn.text)), *self._parts(turn)[bool(turn.text) :]]
        yield from (_event(self._reply([part], model)) for part in parts)
        yield _event(self._reply([{"text": "", **({} if turn.calls else turn.state)}], model, finishReason="STOP"))

    def error(self, message: str, name: str) -> Any:
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}


class ResponsesApi(VendorApi):
    fields = ("encrypted_content",)

    def turns(self, request: Object) -> Iterator[Spoken]:
        def is_assistant(item: Object) -> bool:
            return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")

        for spoken, group in groupby([] if isinstance(request["input"], str) else request["input"], key=is_assistant):
            if spoken:
                items = list(group)
                calls = [(i["call_id"], i["name"], i["arguments"]) for i in items if i.get("type") == "function_call"]
                values = [item.get("encrypted_content") for item in items if item.get("type") == "reasoning"]
                value = values[0] if len(values) == 1 and items[0].get("type") == "reasoning" else "misplaced"
                text = "".join(_text(item["content"]) for item in items if item.get("role"))
                yield Spoken(text, calls, {"encrypted_content": value} if values and value else {})

    def whole(self, turn: Spoken, model: str) -> Object:
        items = [{"type": "reasoning", "id": f"rs_{turn.id}", "summary": [], **turn.state}] if turn.state else []
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            items.append({"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "content": content})
        for position, (call_id, name, arguments) in enumerate(turn.calls):
            call = {"call_id": call_id, "name": name, "arguments": _spelled(arguments)}
            items.append({"type": "function_call", "id": f"fc_{turn.id}{position}", **call})
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 2}}
        head = {"id": f"resp_{turn.id}", "object": "response", "created_at": 1, "model": model}
        output = [item if item["type"] == "reasoning" else item | {"status": "completed"} for item in items]
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return head | settings | {"status": turn.stop or "completed", "output": output, "usage": usage | details}

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        response = self.whole(turn, model)
        begun: Object = response | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Object]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {key: type(item[key])() for key in ("content", "arguments", "encrypted_content") if key in item}
            events.append(("output_item.added", {"output_index": index, "item": item | empty}))
            if item["type"] == "message":
                at, part = at | {"content_index": 0}, item["content"][0]
                events.append(("content_part.added", at | {"part": part | {"text": ""}}))
                events += [("output_text.delta", at | {"delta": piece, "logprobs": []}) for piece in _halves(turn.text)]
                events.append(("output_text.done", at | {"text": turn.text, "logprobs": []}))
                events.append(("content_part.done", at | {"part": part}))
            elif item["type"] == "function_call":
                events += [("function_call_arguments.delta", at | {"delta": p}) for p in _halves(item["arguments"])]
                events.append(("function_call_arguments.done", at | {"arguments": item["arguments"]}))
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((response["status"], {"response": response}))
        for number, (name, event) in enumerate(events):
            yield _event({"type": f"response.{name}", "sequence_number": number, **event})
