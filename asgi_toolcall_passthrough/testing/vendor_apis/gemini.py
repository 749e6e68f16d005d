"""Gemini's generateContent, plain and in Code Assist's envelope."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .base import Object, Refusals, Spoken, VendorApi, halves, sse

SIGNATURE_REFUSALS = Refusals(
    "Function call is missing a thought_signature in functionCall parts.", "Corrupted thought signature."
)


class GeminiApi(VendorApi):
    fields = ("thoughtSignature",)

    def refusals(self, name: str) -> Refusals:
        return SIGNATURE_REFUSALS

    def is_streamed(self, path: str, request: Object) -> bool:
        return "streamGenerate" in path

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
        parts = [*({"text": piece} for piece in halves(turn.text)), *self._parts(turn)[bool(turn.text) :]]
        yield from (sse(self._reply([part], model)) for part in parts)
        yield sse(self._reply([{"text": "", **({} if turn.calls else turn.state)}], model, finishReason="STOP"))

    def error(self, message: str, name: str) -> Any:
        return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}


class CodeAssistApi(GeminiApi):
    def turns(self, request: Object) -> Iterator[Spoken]:
        return super().turns(request["request"])

    def _reply(self, parts: list[Object], model: str, **more: Any) -> Object:
        return {"response": super()._reply(parts, model, **more), "traceId": "0123456789abcdef"}
