"""Anthropic's Messages."""

from collections.abc import Iterator
from typing import Any

from .base import Object, Refusals, Spoken, VendorApi, halves, spelled, sse, text_of


def thinking_is_disabled(request: Object) -> bool:
    return (request.get("thinking") or {}).get("type") == "disabled"


class MessagesApi(VendorApi):
    fields = ("thinking",)
    call_prefix = "toolu"

    def issue(self, name: str, thought: str, secret: str) -> Any:
        return [{"type": "thinking", "thinking": thought, "signature": secret}]

    def refusals(self, name: str) -> Refusals:
        missing = "Expected `thinking` or `redacted_thinking`, but found `tool_use`."
        return Refusals(missing, "Invalid `signature` in `thinking` block")

    def can_go_without(self, name: str, request: Object) -> bool:
        return thinking_is_disabled(request)

    def turns(self, request: Object) -> Iterator[Spoken]:
        for message in request["messages"]:
            if message["role"] == "assistant":
                blocks = [] if isinstance(message["content"], str) else message["content"]
                calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
                thinking = [block for block in blocks if "thinking" in block["type"]]
                # Thinking must open the message, so any that stands later shows as a different value.
                value = thinking if thinking == blocks[: len(thinking)] else ["misplaced"]
                yield Spoken(text_of(message["content"]), calls, {"thinking": value} if thinking else {})

    def whole(self, turn: Spoken, model: str) -> Object:
        blocks = [*turn.state.get("thinking", ()), *([{"type": "text", "text": turn.text}] if turn.text else ())]
        blocks += [{"type": "tool_use", "id": i, "name": name, "input": arguments} for i, name, arguments in turn.calls]
        stop = turn.stop or ("tool_use" if turn.calls else "end_turn")
        head = {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": model, "content": blocks}
        return head | {"stop_reason": stop, "stop_sequence": None, "usage": {"input_tokens": 10, "output_tokens": 5}}

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        return map(sse, self.events(turn, model))

    def events(self, turn: Spoken, model: str) -> Iterator[Object]:
        message = self.whole(turn, model)
        start: Object = message | {
            "content": [],
            "stop_reason": None,
            "usage": {"input_tokens": 10, "output_tokens": 1},
        }
        yield {"type": "message_start", "message": start}
        for index, block in enumerate(message["content"]):
            kind = block["type"]
            if kind == "tool_use":
                empty: Object = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(spelled(block["input"]))]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{kind}_delta", kind: piece} for piece in halves(block[kind])]
                deltas += [{"type": "signature_delta", "signature": block["signature"]}] if kind == "thinking" else []
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}
        yield {"type": "message_stop"}

    def error(self, message: str, name: str) -> Any:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
