"""500 concurrent streamed conversations through the relay on two workers, on loopback: `python -m benchmarks.load`."""

import asyncio
import gc
import json
import os
import random
import sys
import tempfile
import time
import types
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import quantiles
from typing import Any

import aiohttp
from uvicorn import run

from asgi_toolcall_passthrough.asgi import App, Message, Receive, Scope, Send
from asgi_toolcall_passthrough.cli.relay import Relay
from asgi_toolcall_passthrough.cli.serving import RELAY_SERVER, relay_app
from asgi_toolcall_passthrough.testing import FakeVendor, Say

from .processes import started, uvicorn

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
    """The relay, with a note of the longest step that any request takes, in CPU time without collections."""
    longest, collecting = [0.0], [0.0]
    report = Path(os.environ["REPORTS"], f"{os.getpid()}.stall")
    warm_at = time.time() + 4  # after the imports that the first requests cause

    def on_collection(phase: str, _: object) -> None:
        collecting[0] += time.thread_time() * (1 if phase == "stop" else -1)

    @contextmanager
    def timing() -> Iterator[None]:
        start = time.thread_time() - collecting[0]
        try:
            yield
        finally:
            if (spent := time.thread_time() - collecting[0] - start) > longest[0] and warm_at < time.time():
                longest[0] = spent
                report.write_text(str(spent))

    @types.coroutine
    def in_timed_steps(request: Any) -> Generator[Any, None, None]:
        """uvloop's callbacks cannot be wrapped, so this drives the request from one wait to the next."""
        step = partial(request.send, None)
        with suppress(StopIteration):
            while True:
                with timing():
                    waiting_for = step()
                try:
                    step = partial(request.send, (yield waiting_for))
                except BaseException as error:
                    step = partial(request.throw, error)

    async def timed(scope: Scope, receive: Receive, send: Send) -> None:
        await in_timed_steps(relay(scope, receive, send))

    gc.callbacks.append(on_collection)
    relay = relay_app() if os.environ["WRAPPED"] else Relay(os.environ["TOOLCALL_PASSTHROUGH_UPSTREAM"])
    return timed


def serve_workers(port: int) -> None:
    """With the server settings of the `relay` command."""
    run("benchmarks.load:worker_app", factory=True, port=port, workers=2, log_level="error", **RELAY_SERVER)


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
    print("| Relay | Exact | Frame delay, ms: median | 99% | worst | Longest step, ms |\n|---|--:|--:|--:|--:|--:|")
    with started(*uvicorn("benchmarks.load:vendor_app", "--timeout-keep-alive", 60)) as (vendor, _):
        for name, wrapped in (("bare, echoing clients", ""), ("wrapped, dropping clients", "1")):
            with tempfile.TemporaryDirectory() as folder:
                settings = {
                    "TOOLCALL_PASSTHROUGH_UPSTREAM": f"http://127.0.0.1:{vendor}",
                    "TOOLCALL_PASSTHROUGH_STORE": f"sqlite:///{folder}/records.db",
                    "TOOLCALL_PASSTHROUGH_RECOVER": "false",  # so that only the exact value can pass
                    "TOOLCALL_PASSTHROUGH_LOG_LEVEL": "warning",
                    "REPORTS": folder,
                    "WRAPPED": wrapped,
                }
                program = "from benchmarks.load import serve_workers; serve_workers({port})"
                with started(sys.executable, "-c", program, **settings) as (port, _):
                    time.sleep(2)
                    finished, delays = asyncio.run(drive(port, bool(wrapped)))
                stall = max(float(path.read_text()) for path in Path(folder).glob("*.stall"))
            cuts = quantiles(delays, n=100)
            figures = " | ".join(f"{seconds * 1000:.1f}" for seconds in (cuts[49], cuts[98], max(delays), stall))
            print(f"| {name} | {finished} of {CONVERSATIONS} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
