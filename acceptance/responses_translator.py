"""Streamed Responses in, Chat Completions out, for Codex. Like most translators, it knows text and calls only."""

import os

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from asgi_toolcall_passthrough.testing.vendor_apis import Object, ResponsesApi, Spoken
from asgi_toolcall_passthrough.testing.vendor_apis.base import text_of

upstream = httpx.AsyncClient(base_url=os.environ["UPSTREAM_URL"])


def chat_messages(request: Object) -> list[Object]:
    messages: list[Object] = [{"role": "system", "content": request.get("instructions", "")}]
    for item in request["input"]:
        if item["type"] == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": text_of(item["content"])})
        elif item["type"] == "function_call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item["type"] == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item["output"])})
    return messages


async def responses(request: Request) -> Response:
    body = await request.json()
    tools = [{"type": "function", "function": tool} for tool in body.get("tools", ()) if tool["type"] == "function"]
    chat = {"model": body["model"], "messages": chat_messages(body), "tools": tools}
    reply = (await upstream.post("/chat/completions", json=chat)).raise_for_status().json()
    message = reply["choices"][0]["message"]
    calls = [
        (call["id"], call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]
    turn = Spoken(message["content"] or "", calls, id=reply["id"])
    return StreamingResponse(ResponsesApi().frames(turn, body["model"]), media_type="text/event-stream")


proxy = Starlette(routes=[Route("/v1/responses", responses, methods=["POST"])])
