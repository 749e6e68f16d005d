"""A client that runs tool loops in any of the four APIs, and echoes or drops what it does not know."""

import json
import secrets
from abc import ABC, abstractmethod
from typing import Any, Literal

import httpx

from .vendor_apis import Object

Habit = Literal["echoes", "drops", "renames"]
"""`drops` keeps only a call's id, name and arguments. `renames` replaces the id too."""

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "The weather in a city."}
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


class _ClientApi(ABC):
    def user(self, text: str) -> Object:
        return {"role": "user", "content": text}

    @abstractmethod
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        """The path and the body."""

    @abstractmethod
    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        """A reply's history entries, and those for its calls' results. A buffered reply is one event."""


class _Chat(_ClientApi):
    def request(self, model: str, history: list[Object], stream: bool) -> tuple[str, Object]:
        tools = [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}]
        return "/v1/chat/completions", {"model": model, "messages": history, "tools": tools, "stream": stream}

    def answer(self, events: list[Object], habit: Habit) -> tuple[list[Object], list[Object]]:
        message: Object = {"role": "assistant", "content": None}
        for choice in (choice for event in events for choice in event["choices"]):
            message = choice.get("message") or message
            _accumulate(message, choice.get("delta") or {})
        message = {key: value for key, value in message.items() if value is not None or key == "content"}
        calls = [{k: v for k, v in call.items() if k != "index"} for call in message.pop("tool_calls", ())]
        if habit != "echoes":
            message, calls = _only(message, "role", "content"), [_only(c, "id", "type", "function") for c in calls]
        _rename(calls, "id", habit)
        results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
        return [message | ({"tool_calls": calls} if calls else {})], results


class _Messages(_ClientApi):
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


class _Responses(_ClientApi):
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


class _Gemini(_ClientApi):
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


_APIS: dict[str, _ClientApi] = {
    "chat": _Chat(),
    "messages": _Messages(),
    "responses": _Responses(),
    "gemini": _Gemini(),
}
CLIENT_APIS = tuple(_APIS)


class Conversation:
    """One conversation over `http`, whose base URL is the proxy's root."""

    def __init__(
        self,
        http: httpx.AsyncClient,
        api: str = "chat",
        *,
        model: str = "gemini-3-pro",
        stream: bool = False,
        habit: Habit = "drops",
        prompt: str = "What is the weather?",
    ) -> None:
        self.http, self.model, self.stream, self.habit, self._api = http, model, stream, habit, _APIS[api]
        self.history = [self._api.user(prompt)]
        self.responses: list[httpx.Response] = []
        self.is_finished = False
        """The model has answered without a call."""

    def ask(self, text: str) -> None:
        self.history.append(self._api.user(text))
        self.is_finished = False

    async def step(self) -> bool:
        """Send the history, and add the reply and its calls' results. False if the reply is an error."""
        path, body = self._api.request(self.model, self.history, self.stream)
        response = await self.http.post(path, json=body)
        self.responses.append(response)
        if response.status_code != 200:
            return False
        try:
            events = events_of(response.content)
            if any(event.get("error") or event.get("type") in ("error", "response.failed") for event in events):
                return False
            turn, results = self._api.answer(events, self.habit)
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
        self.history += turn + results
        self.is_finished = not results
        return True

    async def run(self, max_steps: int = 20) -> bool:
        """Step until the model answers. False if that did not happen."""
        for _ in range(max_steps):
            if not await self.step() or self.is_finished:
                break
        return self.is_finished


def events_of(body: bytes) -> list[Any]:
    if body.lstrip().startswith(b"{"):
        return [json.loads(body)]
    payloads = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(payload) for payload in payloads if payload != b"[DONE]"]
