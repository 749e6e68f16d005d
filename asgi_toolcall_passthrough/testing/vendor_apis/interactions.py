"""Gemini's Interactions, without state on the server."""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .base import Object, Refusals, Spoken, VendorApi, halves, spelled, sse, text_of

_INVALID = "Request contains an invalid argument."


class InteractionsApi(VendorApi):
    """The field's value is the thought step. It counts as kept only if the first call has its own signature too."""

    fields = ("signature",)

    def issue(self, name: str, thought: str, secret: str) -> Any:
        summary = {"summary": [{"type": "text", "text": thought}]} if thought else {}
        return [{"type": "thought", "signature": secret, **summary}]

    def refusals(self, name: str) -> Refusals:
        return Refusals(_INVALID, _INVALID)

    def turns(self, request: Object) -> Iterator[Spoken]:
        def is_models(step: Object) -> bool:
            return step["type"] in ("thought", "model_output", "function_call")

        for spoken, steps in groupby([] if isinstance(request["input"], str) else request["input"], key=is_models):
            if spoken:
                yield _turn(list(steps))

    def whole(self, turn: Spoken, model: str) -> Object:
        thoughts = turn.state.get("signature", [])
        said = [{"type": "model_output", "content": [{"type": "text", "text": turn.text}]}] if turn.text else []
        calls = [{"type": "function_call", "id": i, "name": name, "arguments": given} for i, name, given in turn.calls]
        if thoughts and calls:
            calls[0]["signature"] = _call_signature(thoughts[0])
        return {
            "object": "interaction",
            "model": model,
            "status": turn.stop or ("requires_action" if calls else "completed"),
            "created": "2027-01-01T00:00:00Z",
            "updated": "2027-01-01T00:00:00Z",
            "usage": {"total_input_tokens": 10, "total_output_tokens": 5, "total_tokens": 15},
            "steps": [*thoughts, *said, *calls],
        }

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        reply = self.whole(turn, model)
        yield _frame("interaction.created", interaction={"object": "interaction", "model": model})
        yield _frame("interaction.status_update", status="in_progress")
        for index, step in enumerate(reply.pop("steps")):
            start = step | {"arguments": {}} if step["type"] == "function_call" else {"type": step["type"]}
            yield _frame("step.start", index=index, step=start)
            yield from (_frame("step.delta", index=index, delta=delta) for delta in _deltas(step))
            yield _frame("step.stop", index=index)
        yield _frame("interaction.completed", interaction=reply)
        yield "event: done\ndata: [DONE]\n\n"

    def error(self, message: str, name: str) -> Any:
        return {"error": {"message": message, "code": "invalid_request"}}


def _turn(steps: list[Object]) -> Spoken:
    thoughts = [step for step in steps if step["type"] == "thought"]
    calls = [step for step in steps if step["type"] == "function_call"]
    text = "".join(text_of(step["content"]) for step in steps if step["type"] == "model_output")
    turn = Spoken(text, [(call["id"], call["name"], call["arguments"]) for call in calls])
    if thoughts:
        signatures = [call.get("signature") for call in calls]
        is_whole = not calls or (signatures[0] == _call_signature(thoughts[0]) and not any(signatures[1:]))
        is_first = thoughts == steps[: len(thoughts)]
        turn.state["signature"] = [_joined(each) for each in thoughts] if is_whole and is_first else [*steps, "broken"]
    return turn


def _joined(thought: Object) -> Object:
    """A stream cuts the summary anywhere, so only its text counts."""
    summary = text_of(thought.get("summary"))
    return thought | {"summary": [{"type": "text", "text": summary}] if summary else None}


def _call_signature(thought: Object) -> str | None:
    """Google's is the thought's signature without the first four bytes."""
    try:
        return base64.b64encode(base64.b64decode(thought.get("signature") or "")[4:]).decode()
    except ValueError:
        return None


def _deltas(step: Object) -> list[Object]:
    if step["type"] == "function_call":
        return [{"type": "arguments_delta", "arguments": piece} for piece in halves(spelled(step["arguments"]))]
    if step["type"] == "model_output":
        return [{"type": "text", "text": piece} for piece in halves(text_of(step["content"]))]
    summary: list[Object] = [{"type": "thought_summary", "content": part} for part in step.get("summary", ())]
    return [*summary, {"type": "thought_signature", "signature": step["signature"]}]


def _frame(name: str, **payload: Any) -> str:
    return sse(payload | {"event_type": name}, named_by="event_type")
