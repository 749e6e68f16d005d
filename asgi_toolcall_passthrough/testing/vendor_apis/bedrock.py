"""Claude on Bedrock. Both APIs hold its thinking in the form of Messages, so that it can move between the three."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import aws_frames
from .base import Object, Refusals, Spoken, VendorApi, halves, spelled
from .messages import MessagesApi, thinking_is_disabled

_CLAUDE = MessagesApi()
_REASONING = "reasoningContent"


class _BedrockApi(VendorApi):
    stream_type = aws_frames.CONTENT_TYPE
    error_headers = ((b"x-amzn-errortype", b"ValidationException"),)

    def issue(self, name: str, thought: str, secret: str) -> Any:
        return _CLAUDE.issue(name, thought, secret)

    def refusals(self, name: str) -> Refusals:
        return Refusals(*(f"The model returned the following errors: {words}" for words in _CLAUDE.refusals(name)))

    def model(self, path: str, request: Object) -> str:
        return path.partition("/model/")[2].rpartition("/")[0]

    def is_streamed(self, path: str, request: Object) -> bool:
        return path.endswith("-stream")

    def error(self, message: str, name: str) -> Any:
        return {"message": message}


class InvokeApi(_BedrockApi):
    fields, call_prefix = _CLAUDE.fields, "toolu_bdrk"

    def can_go_without(self, name: str, request: Object) -> bool:
        return thinking_is_disabled(request)

    def turns(self, request: Object) -> Iterator[Spoken]:
        if "anthropic_version" not in request:
            raise ValueError("anthropic_version: Field required")
        if extras := request.keys() & {"model", "stream"}:
            raise ValueError(f"{min(extras)}: Extra inputs are not permitted")
        return _CLAUDE.turns(request)

    def whole(self, turn: Spoken, model: str) -> Object:
        return _CLAUDE.whole(turn, model)

    def frames(self, turn: Spoken, model: str) -> Iterator[bytes]:
        for event in _CLAUDE.events(turn, model):
            yield _frame("chunk", bytes=base64.b64encode(_compact(event)).decode())


class ConverseApi(_BedrockApi):
    fields, call_prefix = (_REASONING,), "tooluse"

    def can_go_without(self, name: str, request: Object) -> bool:
        settings = request.get("additionalModelRequestFields") or {}
        switches = [settings[key] for key in ("thinking", "reasoning_config") if settings.get(key)]
        return all(switch == {"type": "disabled"} for switch in switches)

    def unwanted(self, place: str) -> tuple[int, str]:
        return 400, "User messages cannot contain reasoning content. Please remove the reasoning content and try again."

    def turns(self, request: Object) -> Iterator[Spoken]:
        for at, message in enumerate(request["messages"]):
            if not message["content"]:
                raise ValueError(f"The content field in the Message object at messages.{at} is empty.")
        messages = [each | {"content": list(map(_claude_block, each["content"]))} for each in request["messages"]]
        for turn in _CLAUDE.turns({"messages": messages}):
            yield replace(turn, state={_REASONING: turn.state["thinking"]} if turn.state else {})

    def whole(self, turn: Spoken, model: str) -> Object:
        blocks: list[Object] = [
            {_REASONING: {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
            for block in turn.state.get(_REASONING, ())
        ]
        blocks += [{"text": turn.text}] if turn.text else []
        blocks += [{"toolUse": {"toolUseId": i, "name": name, "input": given}} for i, name, given in turn.calls]
        return {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": turn.stop or ("tool_use" if turn.calls else "end_turn"),
            "usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15},
            "metrics": {"latencyMs": 1},
        }

    def frames(self, turn: Spoken, model: str) -> Iterator[bytes]:
        reply = self.whole(turn, model)
        yield _frame("messageStart", role="assistant")
        for index, block in enumerate(reply["output"]["message"]["content"]):
            if call := block.get("toolUse"):  # the only kind of block that has a start event
                start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
                yield _frame("contentBlockStart", contentBlockIndex=index, start=start)
            yield from (_frame("contentBlockDelta", contentBlockIndex=index, delta=each) for each in _deltas(block))
            yield _frame("contentBlockStop", contentBlockIndex=index)
        yield _frame("messageStop", stopReason=reply["stopReason"])
        yield _frame("metadata", usage=reply["usage"], metrics=reply["metrics"])


def _claude_block(block: Object) -> Object:
    if len(block) != 1:
        raise ValueError(f"A content block must have exactly one key, not {sorted(block)}.")
    ((kind, value),) = block.items()
    if kind == "toolUse":
        return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
    if kind != _REASONING:
        return {"type": kind, kind: value}
    if "redactedContent" in value:
        return {"type": "redacted_thinking", "data": value["redactedContent"]}
    reasoning = value["reasoningText"]
    return {"type": "thinking", "thinking": reasoning["text"], "signature": reasoning.get("signature")}


def _deltas(block: Object) -> list[Object]:
    if "toolUse" in block:
        return [{"toolUse": {"input": piece}} for piece in halves(spelled(block["toolUse"]["input"]))]
    if "text" in block:
        return [{"text": piece} for piece in halves(block["text"])]
    reasoning = block[_REASONING]["reasoningText"]
    pieces = [*({"text": piece} for piece in halves(reasoning["text"])), {"signature": reasoning["signature"]}]
    return [{_REASONING: piece} for piece in pieces]


def _compact(value: Object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _frame(name: str, /, **payload: Any) -> bytes:
    return aws_frames.encode(name, _compact(payload | {"p": "abcdefgh"}))  # Bedrock pads every event
