"""A Gemini-style tool loop through a lossy proxy, bare and then wrapped."""

import json

import anyio
import httpx
from rich import box
from rich.console import Console
from rich.table import Table

from ..asgi import App, Receive, Scope, Send, read_body, send_json
from ..middleware import ToolCallPassthroughMiddleware
from ..testing import Conversation, FakeVendor, Verdict


def _keep_known_keys(message: dict[str, list[dict[str, object]]]) -> None:
    for call in message.get("tool_calls", ()):
        for key in call.keys() - {"id", "type", "function"}:
            del call[key]


def _lossy_proxy(upstream: httpx.AsyncClient) -> App:
    """Keeps only the keys that it knows, as a proxy with typed models does."""

    async def proxy(scope: Scope, receive: Receive, send: Send) -> None:
        request = json.loads(await read_body(receive) or b"")
        for message in request["messages"]:
            _keep_known_keys(message)
        response = await upstream.post(scope["path"], json=request)
        reply = response.json()
        if response.is_success:
            _keep_known_keys(reply["choices"][0]["message"])
        await send_json(send, response.status_code, reply)

    return proxy


async def _run(table: Table, wrapped: bool) -> bool:
    vendor = FakeVendor("extra_content", steps=2, parallel=2, ids="short")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(vendor), base_url="http://vendor") as upstream:
        app = _lossy_proxy(upstream)
        if wrapped:
            app = ToolCallPassthroughMiddleware(app, store="memory://")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://proxy") as http:
            conversation = Conversation(http)
            await conversation.run()
    for turn, (received, response) in enumerate(zip(vendor.requests, conversation.responses, strict=True), 1):
        kept = sum(check.verdict is Verdict.KEPT for check in received.checks)
        if response.is_success:
            message = response.json()["choices"][0]["message"]
            reply = f"[green]200[/] {message['content'] or str(len(message['tool_calls'])) + ' tool calls'}"
        else:
            reply = f"[red]{response.status_code}[/] {response.json()[0]['error']['message']}"
        label = ("wrapped" if wrapped else "bare") if turn == 1 else ""
        table.add_row(label, str(turn), f"{kept} of {len(received.checks)}" if received.checks else "-", reply)
    table.add_section()
    return conversation.is_finished


def show_demo() -> int:
    table = Table("Proxy", "Turn", "Signatures back", "Reply", box=box.SIMPLE_HEAD, pad_edge=False)
    bare, wrapped = (anyio.run(_run, table, each) for each in (False, True))
    console = Console(highlight=False)
    console.print("A fake Gemini 3 behind a proxy that drops the keys it does not know.")
    console.print(table)
    console.print("The only change: [bold]app = ToolCallPassthroughMiddleware(app)[/]")
    return 0 if wrapped and not bare else 1
