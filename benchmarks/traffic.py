"""Requests and replies of each dialect, for the benchmarks."""

import base64
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from asgi_toolcall_passthrough.testing.vendor_apis import (
    ChatApi,
    CodeAssistApi,
    ConverseApi,
    GeminiApi,
    InteractionsApi,
    InvokeApi,
    MessagesApi,
    OllamaApi,
    ResponsesApi,
    Spoken,
)

Object = dict[str, Any]
_WORDS = ["def", "return", "the", "value", "self.items", "=", '"name"', "if", "not", "für", "(x, y):\n   ", "\n", "0.5"]


def prose(rng: random.Random, size: int) -> str:
    return " ".join(rng.choices(_WORDS, k=size // 4))[:size]


def opaque(rng: random.Random, size: int) -> str:
    return base64.b64encode(rng.randbytes(size * 3 // 4)).decode()


@dataclass(frozen=True)
class Wire:
    api: Any
    path: str
    key: str
    ask: Callable[[str], Object]
    state: Callable[[str, str], Object]
    """The vendor fields for a signature and a thought."""
    step: Callable[[Object, str, str], list[Object]]
    """The history entries for a reply without fields, its call's id and its result."""
    envelope: Callable[[Object], Object] = lambda body: {"model": "model-1", **body}
    stream_path: str = ""
    """For an API that asks for a stream by its path."""

    def request(self, entries: list[Object], **more: Any) -> bytes:
        return json.dumps(self.envelope({self.key: entries, **more}), separators=(",", ":")).encode()

    def reply(self, turn: Spoken) -> bytes:
        return json.dumps(self.api.whole(turn, "model-1")).encode()


def _user(text: str) -> Object:
    return {"role": "user", "content": text}


WIRES = {
    "chat": Wire(
        ChatApi(),
        "/v1/chat/completions",
        "messages",
        _user,
        lambda signature, thought: (
            {"reasoning_content": thought}
            if thought
            else {"extra_content": {"google": {"thought_signature": signature}}}
        ),
        lambda reply, i, result: [
            reply["choices"][0]["message"],
            {"role": "tool", "tool_call_id": i, "content": result},
        ],
    ),
    "messages": Wire(
        MessagesApi(),
        "/v1/messages",
        "messages",
        _user,
        lambda signature, thought: {"thinking": [{"type": "thinking", "thinking": thought, "signature": signature}]},
        lambda reply, i, result: [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i, "content": result}]},
        ],
    ),
    "gemini": Wire(
        GeminiApi(),
        "/v1beta/models/model-1:generateContent",
        "contents",
        lambda text: {"role": "user", "parts": [{"text": text}]},
        lambda signature, _: {"thoughtSignature": signature},
        lambda reply, i, result: [
            reply["candidates"][0]["content"],
            {"role": "user", "parts": [{"functionResponse": {"id": i, "name": "read", "response": {"text": result}}}]},
        ],
    ),
    "responses": Wire(
        ResponsesApi(),
        "/v1/responses",
        "input",
        _user,
        lambda signature, _: {"encrypted_content": signature},
        lambda reply, i, result: [*reply["output"], {"type": "function_call_output", "call_id": i, "output": result}],
    ),
}
_BEDROCK = "/model/us.anthropic.claude-model-1-v1:0"
WIRES |= {
    "converse": Wire(
        ConverseApi(),
        f"{_BEDROCK}/converse",
        "messages",
        lambda text: {"role": "user", "content": [{"text": text}]},
        lambda signature, thought: {"reasoningContent": WIRES["messages"].state(signature, thought)["thinking"]},
        lambda reply, i, result: [
            reply["output"]["message"],
            {"role": "user", "content": [{"toolResult": {"toolUseId": i, "content": [{"text": result}]}}]},
        ],
        envelope=lambda body: body,
        stream_path=f"{_BEDROCK}/converse-stream",
    ),
    "invoke": replace(
        WIRES["messages"],
        api=InvokeApi(),
        path=f"{_BEDROCK}/invoke",
        envelope=lambda body: {"anthropic_version": "bedrock-2023-05-31", **body},
        stream_path=f"{_BEDROCK}/invoke-with-response-stream",
    ),
    "ollama": Wire(
        OllamaApi(),
        "/api/chat",
        "messages",
        _user,
        lambda signature, thought: {"thinking": thought or signature},
        lambda reply, _, result: [reply["message"], {"role": "tool", "tool_name": "read", "content": result}],
        envelope=lambda body: {"model": "model-1", "stream": False, **body},
    ),
    "mistral": replace(WIRES["chat"], state=lambda signature, thought: {"thinking_chunks": thought or signature}),
    "interactions": Wire(
        InteractionsApi(),
        "/v1beta/interactions",
        "input",
        lambda text: {"type": "user_input", "content": [{"type": "text", "text": text}]},
        lambda signature, _: {"signature": [{"type": "thought", "signature": signature}]},
        lambda reply, i, result: [
            *reply["steps"],
            {"type": "function_result", "call_id": i, "name": "read", "result": result},
        ],
        envelope=lambda body: {"model": "model-1", "store": False, **body},
    ),
    "code-assist": replace(
        WIRES["gemini"],
        api=CodeAssistApi(),
        path="/v1internal:generateContent",
        step=lambda reply, i, result: WIRES["gemini"].step(reply["response"], i, result),
        envelope=lambda body: {"model": "gemini-model-1", "project": "project-1", "request": body},
    ),
}
