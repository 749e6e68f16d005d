"""Chat Completions, as Google, DeepSeek, OpenRouter and Mistral serve it."""

import json
from collections.abc import Iterator
from typing import Any

from .base import Object, Refusals, Spoken, VendorApi, halves, spelled, sse, text_of
from .gemini import SIGNATURE_REFUSALS, GeminiApi
from .messages import thinking_is_disabled

_KEYS = ("extra_content", "reasoning_content", "reasoning_details")
_CHUNKS = "thinking_chunks"
_NO_REASONING = "The `reasoning_content` in the thinking mode must be passed back to the API."
_NO_DETAILS = "Gemini models require OpenRouter reasoning details to be preserved in each request."
_REFUSALS = {
    "extra_content": SIGNATURE_REFUSALS,
    "reasoning_content": Refusals(_NO_REASONING, _NO_REASONING),
    "reasoning_details": Refusals(f"{_NO_DETAILS} {SIGNATURE_REFUSALS.missing}", SIGNATURE_REFUSALS.wrong),
    # Mistral loses its reasoning without an error, so these words are our own.
    _CHUNKS: Refusals("The thinking chunk was not sent back.", "The thinking chunk is not the one that was issued."),
}


class ChatApi(VendorApi):
    fields = (*_KEYS, _CHUNKS)

    def issue(self, name: str, thought: str, secret: str) -> Any:
        if name == "extra_content":
            return {"google": {"thought_signature": secret}}
        if name == "reasoning_details":
            return [{"type": "reasoning.text", "text": thought, "signature": secret, "format": "unknown", "index": 0}]
        return f"{thought} {secret}"

    def refusals(self, name: str) -> Refusals:
        return _REFUSALS[name]

    def can_go_without(self, name: str, request: Object) -> bool:
        return name == _CHUNKS or thinking_is_disabled(request)

    def turns(self, request: Object) -> Iterator[Spoken]:
        for message in request["messages"]:
            if message["role"] == "assistant":
                calls = message.get("tool_calls") or []
                state = {key: message[key] for key in _KEYS if message.get(key) is not None}
                state |= _chunked_thinking(message.get("content"))
                for position, call in enumerate(calls):
                    if call.get("extra_content"):
                        state["sibling signature" if position else "extra_content"] = call["extra_content"]
                made = [(call.get("id"), call["function"]["name"], call["function"]["arguments"]) for call in calls]
                yield Spoken(text_of(message.get("content")), made, state)

    def _message(self, turn: Spoken) -> Object:
        message = {"role": "assistant", "content": turn.text or None, **turn.state}
        if thought := message.pop(_CHUNKS, None):
            message["content"] = [_thinking_chunk(thought), *_text_chunks(turn.text)]
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": spelled(arguments)}}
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
        deltas += [{"reasoning_content": piece} for piece in halves(message.get("reasoning_content", ""))]
        for detail in message.get("reasoning_details", ()):
            unsigned = {key: value for key, value in detail.items() if key not in ("text", "signature")}
            deltas += [{"reasoning_details": [unsigned | {"text": piece}]} for piece in halves(detail["text"])]
            deltas.append({"reasoning_details": [unsigned | {"signature": detail["signature"]}]})
        deltas += [{"content": content} for content in _streamed_content(turn)]
        for index, call in enumerate(message.get("tool_calls", ())):
            if is_gemini:  # whole calls, and no index
                deltas.append({"tool_calls": [call]})
                continue
            if _CHUNKS in turn.state:  # Mistral's SDK takes only whole calls
                deltas.append({"tool_calls": [call | {"index": index}]})
                continue
            deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
            pieces = halves(call["function"]["arguments"])
            deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
        for delta in deltas:
            yield sse(self._envelope(turn, model, "chat.completion.chunk", delta=delta, finish_reason=None))
        last = {"extra_content": message["extra_content"]} if "extra_content" in message else {}
        finish = turn.stop or ("tool_calls" if turn.calls and not is_gemini else "stop")
        end = self._envelope(turn, model, "chat.completion.chunk", delta=last, finish_reason=finish)
        yield sse(end)
        yield sse(end | {"choices": [], "usage": self.whole(turn, model)["usage"]})
        yield "data: [DONE]\n\n"

    def error(self, message: str, name: str) -> Any:
        if name == "extra_content":
            return [GeminiApi().error(message, name)]
        if name == "reasoning_details":
            raw = json.dumps(GeminiApi().error(message, name))
            return {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
        return super().error(message, name)


def _thinking_chunk(thought: str) -> Object:
    return {"type": "thinking", "thinking": _text_chunks(thought), "closed": True}


def _text_chunks(text: str) -> list[Object]:
    return [{"type": "text", "text": text}] if text else []


def _streamed_content(turn: Spoken) -> list[Any]:
    texts = halves(turn.text)
    lists = [[_thinking_chunk(piece)] for piece in halves(turn.state.get(_CHUNKS, ""))]
    if lists and texts:  # Mistral puts the last thinking and the first text in one list
        lists[-1] += _text_chunks(texts.pop(0))
    return [*lists, *texts]


def _chunked_thinking(content: Any) -> Object:
    """Only the text counts: a stream cuts it anywhere, and `closed` is optional."""
    parts = content if isinstance(content, list) else []
    chunks = [part for part in parts if part.get("type") == "thinking" and isinstance(part.get("thinking"), list)]
    if chunks != parts[: len(chunks)]:
        return {_CHUNKS: "misplaced"}
    return {_CHUNKS: "".join(text_of(chunk["thinking"]) for chunk in chunks)} if chunks else {}
