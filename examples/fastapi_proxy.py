"""A Chat Completions proxy with typed models. They drop every key that they do not declare, in both directions.

    UPSTREAM_API_KEY=... uvicorn examples.fastapi_proxy:app

`app` is wrapped, and `proxy` is the same proxy bare. UPSTREAM_URL defaults to Gemini's compatible endpoint.
"""

import os
from collections.abc import AsyncIterator
from typing import Any

import httpx
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class ToolCall(BaseModel):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: Function | None = None


class Message(BaseModel):
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(BaseModel):
    model: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    stream: bool = False


class Choice(BaseModel):
    index: int = 0
    message: Message | None = None
    delta: Message | None = None
    finish_reason: str | None = None


class ChatReply(BaseModel):
    id: str = ""
    object: str = ""
    created: int = 0
    model: str = ""
    choices: list[Choice]
    usage: dict[str, Any] | None = None


upstream = httpx.AsyncClient(
    base_url=os.environ.get("UPSTREAM_URL", "https://generativelanguage.googleapis.com/v1beta/openai"),
    headers={"authorization": f"Bearer {os.environ.get('UPSTREAM_API_KEY', 'none')}"},
    timeout=600,
)
proxy = FastAPI()


def retyped(reply: str | bytes) -> str:
    return ChatReply.model_validate_json(reply).model_dump_json(exclude_unset=True)


async def retyped_frames(response: httpx.Response) -> AsyncIterator[str]:
    pending = b""
    try:
        async for chunk in response.aiter_bytes():
            *lines, pending = (pending + chunk).split(b"\n")
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                yield f"data: {retyped(data) if b'choices' in data else data.decode()}\n\n"
    finally:
        await response.aclose()


@proxy.post("/v1/chat/completions")
async def chat(request: ChatRequest) -> Response:
    outgoing = upstream.build_request("POST", "/chat/completions", json=request.model_dump(exclude_unset=True))
    response = await upstream.send(outgoing, stream=True)
    if response.is_success and request.stream:
        return StreamingResponse(retyped_frames(response), media_type="text/event-stream")
    body = await response.aread()
    return Response(retyped(body) if response.is_success else body, response.status_code, media_type="application/json")


app = ToolCallPassthroughMiddleware(proxy)
