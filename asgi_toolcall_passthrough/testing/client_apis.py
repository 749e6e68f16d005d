"""The client's side of each API: write a request, and turn a reply into history."""

import json
import secrets
from abc import ABC, abstractmethod
from itertools import groupby
from typing import Any, Literal
from urllib.parse import quote

from .vendor_apis import Object
from .vendor_apis.base import text_of

Habit = Literal["echoes", "drops", "renames"]
"""`drops` keeps only a call's id, name and arguments. `renames` replaces the id too."""

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "The weather in a city."}
_FUNCTIONS = [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}]
_THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
_RESULT = "sunny, 21 degrees"


def _only(value: Object, *keys: str) -> Object:
    return {key: value[key] for key in keys if key in value}


def _rename(calls: list[Object], key: str, habit: Habit) -> None:
    for call in calls if habit == "renames" else ():
        call[key] = f"call_{secrets.token_hex(12)}"


def _accumulate(merged: Object, delta: Object) -> None:
    for key, value in delta.items():
        if merged.get(key) is None or key in ("format", "id", "index", "role", "type"):
            merged[key] = merged.get(key) or ([] if isinstance(value, list) else value)
            if not isinstance(value, list):
                continue
        if isinstance(value, str):
            merged[key] += value
        elif isinstance(value, dict):
            _accumulate(merged[key], value)
        for entry in value if isinstance(value, list) else ():
            index = entry.get("index") if isinstance(entry, dict) else None
            same = (e for e in merged[key] if index is not None and e.get("index") == index)
            earlier = next((e for e in same if not entry.get("id") or e.get("id") == entry["id"]), None)
            _accumulate(earlier, entry) if earlier else merged[key].append(entry)


def _content(pieces: list[Any], habit: Habit) -> Any:
    """Chat content from its pieces. Mistral's are strings and lists of chunks, which a dropping client flattens."""
    text = "".join(map(text_of, pieces))
    chunks = [chunk for piece in pieces if isinstance(piece, list) for chunk in piece]
    thought = "".join(text_of(chunk["thinking"]) for chunk in chunks if chunk["type"] == "thinking")
    if not thought or habit != "echoes":
        return text if pieces else None
    answer = [{"type": "text", "text": text}] if text else []
    return [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}, *answer]


class ClientApi(ABC):
    def user(self, text: str) -> Object:
        return {"role": "user", "content": text}

    @abstractmethod
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        """The path and the body."""

    @abstractmethod
    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        """A reply's history entries, and those for its calls' results. A buffered reply is one event."""


class _Chat(ClientApi):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        return "/v1/chat/completions", {"model": model, "messages": history, "tools": _FUNCTIONS, "stream": stream}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        message: Object = {"role": "assistant", "content": None}
        contents = []
        for choice in (choice for event in events for choice in event["choices"]):
            delta = choice.get("delta") or {}
            contents.append((choice.get("message") or delta).get("content"))
            message = choice.get("message") or message
            _accumulate(message, {key: value for key, value in delta.items() if key != "content"})
        message["content"] = _content([each for each in contents if each is not None], habit)
        message = {key: value for key, value in message.items() if value is not None or key == "content"}
        calls = [{k: v for k, v in call.items() if k != "index"} for call in message.pop("tool_calls", ())]
        if habit != "echoes":
            message, calls = _only(message, "role", "content"), [_only(c, "id", "type", "function") for c in calls]
        _rename(calls, "id", habit)
        results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
        return [message | ({"tool_calls": calls} if calls else {})], results


class _Messages(ClientApi):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        tools = [_TOOL | {"input_schema": _SCHEMA}]
        return "/v1/messages", {
            "model": model,
            "max_tokens": 4096,
            "messages": history,
            "tools": tools,
            "stream": stream,
        }

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        started = {event["index"]: event["content_block"] for event in events if "content_block" in event}
        for event in events:
            if event.get("type") == "content_block_delta":
                _accumulate(started[event["index"]], event["delta"])
        blocks = list(started.values()) or events[0]["content"]
        for block in blocks:
            if arguments := block.pop("partial_json", ""):
                block["input"] = json.loads(arguments)
        blocks = [block for block in blocks if block.get("text") != ""]
        if habit != "echoes":
            blocks = [_only(b, "type", "text", "id", "name", "input") for b in blocks if "thinking" not in b["type"]]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        _rename(calls, "id", habit)
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": _RESULT} for call in calls]
        return [{"role": "assistant", "content": blocks}], [{"role": "user", "content": results}] if calls else []


class _Responses(ClientApi):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        tools = [_TOOL | {"type": "function", "parameters": _SCHEMA}]
        return "/v1/responses", {"model": model, "input": history, "tools": tools, "store": False, "stream": stream}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        items = events[-1].get("response", events[-1])["output"]
        if habit != "echoes":
            keys = ("type", "role", "content", "call_id", "name", "arguments")
            items = [_only(item, *keys) for item in items if item["type"] != "reasoning"]
        calls = [item for item in items if item["type"] == "function_call"]
        _rename(calls, "call_id", habit)
        return items, [{"type": "function_call_output", "call_id": c["call_id"], "output": _RESULT} for c in calls]


class _Gemini(ClientApi):
    def user(self, text: str) -> Object:
        return {"role": "user", "parts": [{"text": text}]}

    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        tools = [{"functionDeclarations": [_TOOL | {"parameters": _SCHEMA}]}]
        return f"/v1beta/models/{model}:{method}", {"contents": history, "tools": tools}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        contents = [candidate.get("content") or {} for event in events for candidate in event.get("candidates", ())]
        parts = [part for content in contents for part in content.get("parts") or ()]
        if habit != "echoes":
            parts = [_only(part, "text", "functionCall") for part in parts if not part.get("thought")]
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        _rename(calls, "id", habit)
        results = [{"functionResponse": _only(c, "id", "name") | {"response": {"result": _RESULT}}} for c in calls]
        turn = {"role": "model", "parts": [part for part in parts if part not in ({"text": ""}, {})]}
        return [turn], [{"role": "user", "parts": results}] if calls else []


class _CodeAssist(_Gemini):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        path, body = super().request(model, history, stream)
        return f"/v1internal:{path.rpartition(':')[2]}", {"model": model, "project": "weather", "request": body}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        return super().answer([event["response"] for event in events], habit)


class _Invoke(_Messages):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        body = _only(super().request(model, history, stream)[1], "max_tokens", "messages", "tools")
        path = f"/model/{quote(model, safe='')}/invoke{'-with-response-stream' if stream else ''}"
        return path, {"anthropic_version": "bedrock-2023-05-31", **body, **_THINKING}


class _Converse(ClientApi):
    def user(self, text: str) -> Object:
        return {"role": "user", "content": [{"text": text}]}

    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        tools = {"tools": [{"toolSpec": _TOOL | {"inputSchema": {"json": _SCHEMA}}}]}
        path = f"/model/{quote(model, safe='')}/converse{'-stream' if stream else ''}"
        return path, {"messages": history, "toolConfig": tools, "additionalModelRequestFields": _THINKING}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        blocks = self._merged(events) if "messageStart" in events[0] else events[0]["output"]["message"]["content"]
        blocks = [block for block in blocks if habit == "echoes" or "reasoningContent" not in block]
        calls = [block["toolUse"] for block in blocks if "toolUse" in block]
        _rename(calls, "toolUseId", habit)
        results = [{"toolResult": _only(call, "toolUseId") | {"content": [{"text": _RESULT}]}} for call in calls]
        return [{"role": "assistant", "content": blocks}], [{"role": "user", "content": results}] if calls else []

    def _merged(self, events: list[Object]) -> list[Object]:
        blocks: dict[int, Object] = {}
        for payload in (payload for event in events for payload in event.values()):
            if piece := payload.get("start") or payload.get("delta"):
                _accumulate(blocks.setdefault(payload["contentBlockIndex"], {}), piece)
        for block in blocks.values():
            if "toolUse" in block:
                block["toolUse"]["input"] = json.loads(block["toolUse"].get("input") or "{}")
            elif "reasoningContent" in block and "redactedContent" not in block["reasoningContent"]:
                block["reasoningContent"] = {"reasoningText": {"text": ""} | block["reasoningContent"]}
        return [block for block in blocks.values() if block != {"text": ""}]


class _Ollama(ClientApi):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        return "/api/chat", {"model": model, "messages": history, "tools": _FUNCTIONS, "think": True, "stream": stream}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        message: Object = {"role": "assistant"}
        for event in events:
            _accumulate(message, event["message"])
        calls = message.pop("tool_calls", None) or []
        if habit != "echoes":  # Ollama's own SDK drops even the id
            message = _only(message, "role", "content")
            calls = [{"function": _only(call["function"], "name", "arguments")} for call in calls]
        _rename(calls, "id", habit)
        results = [{"role": "tool", "tool_name": call["function"]["name"], "content": _RESULT} for call in calls]
        return [message | ({"tool_calls": calls} if calls else {})], results


class _Interactions(ClientApi):
    def user(self, text: str) -> Object:
        return {"type": "user_input", "content": [{"type": "text", "text": text}]}

    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        return "/v1beta/interactions", _Responses().request(model, history, stream)[1]

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        steps = self._merged(events) or events[0]["steps"]
        if habit != "echoes":
            keys = ("type", "content", "id", "name", "arguments")
            steps = [_only(step, *keys) for step in steps if step["type"] != "thought"]
        calls = [step for step in steps if step["type"] == "function_call"]
        _rename(calls, "id", habit)
        return steps, [
            {"type": "function_result", "call_id": c["id"], "name": c["name"], "result": _RESULT} for c in calls
        ]

    def _merged(self, events: list[Object]) -> list[Object]:
        steps = {event["index"]: event["step"] for event in events if "step" in event}
        deltas = sorted((event for event in events if "delta" in event), key=lambda event: event["index"])
        for (index, kind), group in groupby(deltas, key=lambda event: (event["index"], event["delta"]["type"])):
            step, pieces = steps[index], [event["delta"] for event in group]
            if kind == "arguments_delta":
                step["arguments"] = json.loads("".join(piece["arguments"] for piece in pieces))
            elif kind == "thought_signature":
                step["signature"] = pieces[-1]["signature"]
            elif kind == "thought_summary":
                step.setdefault("summary", []).extend(piece["content"] for piece in pieces)
            elif kind == "text":
                step.setdefault("content", []).append({"type": "text", "text": text_of(pieces)})
        return list(steps.values())


APIS: dict[str, ClientApi] = {
    "chat": _Chat(),
    "messages": _Messages(),
    "responses": _Responses(),
    "gemini": _Gemini(),
    "converse": _Converse(),
    "invoke": _Invoke(),
    "ollama": _Ollama(),
    "interactions": _Interactions(),
    "code-assist": _CodeAssist(),
}
