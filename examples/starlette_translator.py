"""Anthropic Messages in, Chat Completions out: Claude Code on Gemini or DeepSeek. Text and tools only.

    UPSTREAM_API_KEY=... UPSTREAM_MODEL=gemini-3-pro-preview uvicorn examples.starlette_translator:app

Messages has no place for a Gemini signature, so no client can keep one.
`app` is wrapped, and `proxy` is the same proxy bare. UPSTREAM_URL defaults to Gemini's compatible endpoint.
"""

import json
import math
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware

Object = dict[str, Any]

upstream = httpx.AsyncClient(
    base_url=os.environ.get("UPSTREAM_URL", "https://generativelanguage.googleapis.com/v1beta/openai"),
    headers={"authorization": f"Bearer {os.environ.get('UPSTREAM_API_KEY', 'none')}"},
    timeout=600,
)


def text_of(content: str | list[Object] | None) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content or ())


def chat_messages(message: Object) -> Iterator[Object]:
    blocks = [] if isinstance(message["content"], str) else message["content"]
    for block in blocks:
        if block["type"] == "tool_result":
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text_of(block.get("content"))}
    calls = [
        {"id": b["id"], "type": "function", "function": {"name": b["name"], "arguments": json.dumps(b["input"])}}
        for b in blocks
        if b["type"] == "tool_use"
    ]
    if (text := text_of(message["content"])) or calls:
        yield {"role": message["role"], "content": text or None} | ({"tool_calls": calls} if calls else {})


def chat_request(request: Object) -> Object:
    messages = [{"role": "system", "content": text_of(request["system"])}] if request.get("system") else []
    messages += [each for message in request["messages"] for each in chat_messages(message)]
    chat = {"model": os.environ.get("UPSTREAM_MODEL", request["model"]), "messages": messages}
    if tools := [tool for tool in request.get("tools", ()) if "input_schema" in tool]:
        functions = [
            {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
            for tool in tools
        ]
        chat["tools"] = [{"type": "function", "function": function} for function in functions]
    if request.get("stream"):
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
    return chat


def estimated_tokens(chat: Object) -> int:
    """Chat Completions has no route that counts, so this takes a token to be four bytes."""
    text = json.dumps([chat["messages"], chat.get("tools", [])], ensure_ascii=False)
    return math.ceil(len(text.encode(errors="replace")) / 4)


def tool_use(call: Object, arguments: Object) -> Object:
    call_id = call.get("id") or f"toolu_{secrets.token_hex(12)}"
    return {"type": "tool_use", "id": call_id, "name": call["function"]["name"], "input": arguments}


def stop_reason(finish: str | None, has_calls: bool) -> str:
    return "max_tokens" if finish == "length" else "tool_use" if has_calls else "end_turn"


def usage_of(usage: Object | None) -> Object:
    usage = usage or {}
    return {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)}


def message_of(model: str, content: list[Object], stop: str | None, usage: Object | None) -> Object:
    head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    return head | {"content": content, "stop_reason": stop, "stop_sequence": None, "usage": usage_of(usage)}


def event(kind: str, **data: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"


async def chunks(response: httpx.Response) -> AsyncIterator[Object]:
    pending = b""
    try:
        async for data in response.aiter_bytes():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield json.loads(line[5:])
    finally:
        await response.aclose()


async def events(response: httpx.Response, model: str) -> AsyncIterator[str]:
    yield event("message_start", message=message_of(model, [], None, None))
    kinds: list[str] = []
    finish = usage = None

    def begin(block: Object) -> str:
        end = event("content_block_stop", index=len(kinds) - 1) if kinds else ""
        kinds.append(block["type"])
        return end + event("content_block_start", index=len(kinds) - 1, content_block=block)

    async for chunk in chunks(response):
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices", ()):
            delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
            if text := delta.get("content"):
                if kinds[-1:] != ["text"]:
                    yield begin({"type": "text", "text": ""})
                yield event("content_block_delta", index=len(kinds) - 1, delta={"type": "text_delta", "text": text})
            for call in delta.get("tool_calls") or ():
                function = call.get("function") or {}
                if function.get("name"):
                    yield begin(tool_use(call, {}))
                if function.get("arguments"):
                    piece = {"type": "input_json_delta", "partial_json": function["arguments"]}
                    yield event("content_block_delta", index=len(kinds) - 1, delta=piece)
    if kinds:
        yield event("content_block_stop", index=len(kinds) - 1)
    stop = {"stop_reason": stop_reason(finish, "tool_use" in kinds), "stop_sequence": None}
    yield event("message_delta", delta=stop, usage=usage_of(usage))
    yield event("message_stop")


async def messages(request: Request) -> Response:
    body = await request.json()
    chat = chat_request(body) | {"max_tokens": body["max_tokens"]}
    outgoing = upstream.build_request("POST", "/chat/completions", json=chat)
    response = await upstream.send(outgoing, stream=True)
    if response.is_success and body.get("stream"):
        return StreamingResponse(events(response, body["model"]), media_type="text/event-stream")
    await response.aread()
    if not response.is_success:
        error = {"type": "invalid_request_error" if response.is_client_error else "api_error", "message": response.text}
        return JSONResponse({"type": "error", "error": error}, response.status_code)
    reply = response.json()
    choice = reply["choices"][0]
    text, calls = choice["message"].get("content"), choice["message"].get("tool_calls") or []
    content = [{"type": "text", "text": text}] if text else []
    content += [tool_use(call, json.loads(call["function"]["arguments"] or "{}")) for call in calls]
    stop = stop_reason(choice.get("finish_reason"), bool(calls))
    return JSONResponse(message_of(body["model"], content, stop, reply.get("usage")))


async def count_tokens(request: Request) -> Response:
    return JSONResponse({"input_tokens": estimated_tokens(chat_request(await request.json()))})


proxy = Starlette(
    routes=[
        Route("/v1/messages", messages, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
)
app = ToolCallPassthroughMiddleware(proxy)
