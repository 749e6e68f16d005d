"""500 concurrent streamed conversations through the relay on two workers, on loopback: `python -m benchmarks.load`."""

import asyncio
import gc
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import quantiles
from typing import Any

import aiohttp

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.asgi import App, Message, Receive, Scope, Send
from asgi_toolcall_passthrough.testing import FakeVendor, Say

from .processes import bare_relay, started, uvicorn

CONVERSATIONS, STEPS, FRAME_SECONDS = 500, 4, 1.0


def vendor_app() -> App:
    """Strict, with ids that collide. It paces its frames, and stamps each with the time."""
    vendor = FakeVendor(
        ids="positional",
        script=lambda step, request: Say(
            f"Step {step}.", [("work", {"for": request["messages"][0]["content"], "step": step})]
        ),
    )

    async def paced(scope: Scope, receive: Receive, send: Send) -> None:
        async def stamp(message: Message) -> None:
            if message.get("more_body"):
                await asyncio.sleep(random.uniform(0, 2 * FRAME_SECONDS))
                message["body"] = b": %f\n%s" % (time.time(), message["body"])
            await send(message)

        await vendor(scope, receive, stamp)

    return paced


def worker_app() -> App:
    """Notes the longest turn of the event loop, the proxy's code and ours together, in CPU time without collections."""
    run, longest, collecting = asyncio.Handle._run, [0.0], [0.0]
    report = Path(os.environ["REPORTS"], f"{os.getpid()}.stall")

    def on_collection(phase: str, _: object) -> None:
        collecting[0] += time.thread_time() * (1 if phase == "stop" else -1)

    def timed(handle: asyncio.Handle) -> None:
        start = time.thread_time() - collecting[0]
        run(handle)
        if (spent := time.thread_time() - collecting[0] - start) > longest[0] and warm_at < time.time():
            longest[0] = spent
            report.write_text(str(spent))

    warm_at = time.time() + 4  # after the imports that the first requests cause
    gc.callbacks.append(on_collection)
    asyncio.Handle._run = timed
    relay = bare_relay()
    store = f"sqlite:///{os.environ['REPORTS']}/records.db"
    return ToolCallPassthroughMiddleware(relay, store=store, recover=False) if os.environ["WRAPPED"] else relay


async def converse(http: aiohttp.ClientSession, name: str, delays: list[float], drops: bool) -> bool:
    messages: list[Any] = [{"role": "user", "content": name}]
    await asyncio.sleep(random.uniform(0, 5))
    for _ in range(STEPS):
        calls = []
        async with http.post(
            "/v1/chat/completions", json={"model": "m", "messages": messages, "stream": True}
        ) as reply:
            if reply.status != 200:
                return False
            async for line in reply.content:
                if line.startswith(b": "):
                    delays.append(time.time() - float(line[2:]))
                elif b'"tool_calls": [' in line or b'"tool_calls":[' in line:
                    calls += json.loads(line[5:])["choices"][0]["delta"]["tool_calls"]
        calls = [{key: call[key] for key in ("id", "type", "function")} for call in calls] if drops else calls
        messages += [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "x" * 4000}]
    return True


async def drive(port: int, drops: bool) -> tuple[int, list[float]]:
    delays: list[float] = []
    # No connection is kept, so each step goes to either worker.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http, asyncio.timeout(150):
        finished = await asyncio.gather(*(converse(http, f"{drops} {n}", delays, drops) for n in range(CONVERSATIONS)))
    return sum(finished), delays


def main() -> None:
    print(
        "| Relay | Exact | Frame delay, ms: median | 99% | worst | Longest loop turn, ms |\n|---|--:|--:|--:|--:|--:|"
    )
    with started(*uvicorn("benchmarks.load:vendor_app", "--timeout-keep-alive", 60)) as (vendor, _):
        for name, wrapped in (("bare, echoing clients", ""), ("wrapped, dropping clients", "1")):
            with tempfile.TemporaryDirectory() as folder:
                settings = {
                    "TOOLCALL_PASSTHROUGH_UPSTREAM": f"http://127.0.0.1:{vendor}",
                    "REPORTS": folder,
                    "WRAPPED": wrapped,
                }
                with started(
                    *uvicorn("benchmarks.load:worker_app", "--workers", 2, "--loop", "asyncio"), **settings
                ) as (port, _):
                    time.sleep(2)
                    finished, delays = asyncio.run(drive(port, bool(wrapped)))
                stall = max(float(path.read_text()) for path in Path(folder).glob("*.stall"))
            cuts = quantiles(delays, n=100)
            figures = " | ".join(f"{seconds * 1000:.1f}" for seconds in (cuts[49], cuts[98], max(delays), stall))
            print(f"| {name} | {finished} of {CONVERSATIONS} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
