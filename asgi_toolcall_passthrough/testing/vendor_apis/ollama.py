"""Ollama's /api/chat."""

import json
from collections.abc import Iterator
from typing import Any

from .base import Object, Refusals, Spoken, VendorApi, halves


class OllamaApi(VendorApi):
    fields = ("thinking",)
    stream_type = "application/x-ndjson"

    def issue(self, name: str, thought: str, secret: str) -> Any:
        return f"{thought} {secret}"

    def refusals(self, name: str) -> Refusals:
        # Ollama loses its reasoning without an error, so these words are our own.
        return Refusals("the thinking was not sent back", "the thinking is not what was issued")

    def can_go_without(self, name: str, request: Object) -> bool:
        return True

    def is_streamed(self, path: str, request: Object) -> bool:
        return request.get("stream") is not False

    def turns(self, request: Object) -> Iterator[Spoken]:
        for message in request["messages"]:
            if message["role"] == "assistant":
                calls = message.get("tool_calls") or ()
                made = [(call.get("id"), call["function"]["name"], call["function"]["arguments"]) for call in calls]
                state = {"thinking": message["thinking"]} if message.get("thinking") else {}
                yield Spoken(message.get("content") or "", made, state)

    def whole(self, turn: Spoken, model: str) -> Object:
        calls = _calls(turn)
        return _last_line(turn, model, content=turn.text, **turn.state, **({"tool_calls": calls} if calls else {}))

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        lines = [_line(model, thinking=piece) for piece in halves(turn.state.get("thinking", ""))]
        lines += [_line(model, content=piece) for piece in halves(turn.text)]
        lines += [_line(model, tool_calls=[call]) for call in _calls(turn)]
        return (json.dumps(line, separators=(",", ":")) + "\n" for line in (*lines, _last_line(turn, model)))

    def error(self, message: str, name: str) -> Any:
        return {"error": message}


def _calls(turn: Spoken) -> list[Object]:
    return [
        ({"id": call_id} if call_id else {}) | {"function": {"index": index, "name": name, "arguments": arguments}}
        for index, (call_id, name, arguments) in enumerate(turn.calls)
    ]


def _line(model: str, **said: Any) -> Object:
    message = {"role": "assistant", "content": "", **said}
    return {"model": model, "created_at": "2027-01-01T00:00:00.000000Z", "message": message, "done": False}


def _last_line(turn: Spoken, model: str, **said: Any) -> Object:
    counts = {"total_duration": 1, "prompt_eval_count": 10, "eval_count": 5}
    return _line(model, **said) | {"done": True, "done_reason": turn.stop or "stop", **counts}
