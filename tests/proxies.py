"""Proxies that lose fields in the ways that real ones do, and the examples."""

import importlib.util
import json

import httpx
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict

from asgi_toolcall_passthrough.testing.vendor_apis import ChatApi, GeminiApi, MessagesApi, ResponsesApi, Spoken

from .support import CHAT, MESSAGES, RESPONSES, ROOT, body_of, events_of, sse, stripped


def example(name, monkeypatch, **environment):
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _StrictCall(_Strict):
    id: str
    type: str
    function: dict
    index: int | None = None


def chat_gateway(vendor_url, loses):
    """`loses` is where: `request`, `reply` (rendered, or replayed from its own merge) or `forbids` (both, strictly)."""
    app = FastAPI()

    @app.post(CHAT)
    async def completions(request: Request):
        body = await request.json()
        if loses == "forbids":
            try:
                [_StrictCall(**call) for message in body["messages"] for call in message.get("tool_calls") or ()]
            except ValueError:
                return Response("unknown key", 422)
        streamed = body.get("stream")
        if loses == "replay":
            body["stream"] = True
        async with httpx.AsyncClient(verify=False) as client:
            response = await client.post(vendor_url + CHAT, json=stripped(body) if loses == "request" else body)
        if loses == "request" or response.is_error:
            return Response(response.content, response.status_code, media_type=response.headers["content-type"])
        if not body.get("stream"):
            return stripped(response.json())
        if loses != "replay":
            return Response(
                b"".join(sse(*stripped(events_of(response.content)), "[DONE]")), media_type="text/event-stream"
            )
        deltas = [choice["delta"] for event in events_of(response.content) for choice in event["choices"]]
        calls = [
            (c["id"], c["function"]["name"], c["function"]["arguments"])
            for d in deltas
            for c in d.get("tool_calls", ())
        ]
        turn = Spoken("".join(each.get("content") or "" for each in deltas), calls)
        return (
            Response("".join(ChatApi().frames(turn, "m")), media_type="text/event-stream")
            if streamed
            else ChatApi().whole(turn, "m")
        )

    return app


APIS = {"chat": ChatApi(), "messages": MessagesApi(), "responses": ResponsesApi(), "gemini": GeminiApi()}
_PATHS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES, "gemini": "/v1beta/models/m:generateContent"}


class Translator:
    """Any client API over any vendor API. It renumbers ids, respells arguments, and drops text beside calls.

    With `previous_response_id` it keeps the history itself.
    """

    def __init__(self, client_api, vendor_api, http):
        self.client_api, self.vendor_api, self.http, self.kept = client_api, vendor_api, http, {}

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request, client, vendor = json.loads(await body_of(receive)), APIS[self.client_api], APIS[self.vendor_api]
        turns = [*self.kept.get(request.get("previous_response_id"), ()), *client.turns(request)]
        response = await self.http.post(_PATHS[self.vendor_api], json=self._request(turns))
        body, content_type = response.content, b"application/json"
        if response.is_success:
            reply = response.json()
            said = {
                "messages": [reply.get("choices", [{"message": reply}])[0]["message"]],
                "input": reply.get("output"),
            }
            (turn,) = vendor.turns(said | {"contents": [each["content"] for each in reply.get("candidates", ())]})
            calls = [(f"call_{n}", name, _parsed(arguments)) for n, (_, name, arguments) in enumerate(turn.calls)]
            turn = Spoken(turn.text, calls, id=str(len(self.kept)))
            self.kept[f"resp_{turn.id}"] = [*turns, turn]
            body = json.dumps(client.whole(turn, "m")).encode()
            if request.get("stream") or "streamGenerate" in scope["path"]:
                body, content_type = "".join(client.frames(turn, "m")).encode(), b"text/event-stream"
        await send(
            {
                "type": "http.response.start",
                "status": response.status_code,
                "headers": [(b"content-type", content_type)],
            }
        )
        await send({"type": "http.response.body", "body": body})

    def _request(self, turns):
        api, is_gemini = APIS[self.vendor_api], self.vendor_api == "gemini"
        history = [{"role": "user", "parts": [{"text": "Go."}]} if is_gemini else {"role": "user", "content": "Go."}]
        for turn in turns:
            calls = [(f"t{n}", name, dict(reversed(_parsed(a).items()))) for n, (_, name, a) in enumerate(turn.calls)]
            reply = stripped(api.whole(Spoken("" if calls else turn.text, calls), "m"))
            history += {
                "chat": lambda r: [r["choices"][0]["message"], {"role": "tool", "content": "ok"}],
                "messages": lambda r: [
                    {"role": "assistant", "content": r["content"]},
                    {"role": "user", "content": [{"type": "tool_result"}]},
                ],
                "responses": lambda r: [*r["output"], {"type": "function_call_output", "output": "ok"}],
                "gemini": lambda r: [
                    r["candidates"][0]["content"],
                    {"role": "user", "parts": [{"functionResponse": {"response": {}}}]},
                ],
            }[self.vendor_api](reply)
        return {"model": "m", {"responses": "input", "gemini": "contents"}.get(self.vendor_api, "messages"): history}


def _parsed(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments
