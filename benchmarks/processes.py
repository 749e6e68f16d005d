"""Cases that need other processes. They read /proc, so they run on Linux."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import anyio

from asgi_toolcall_passthrough.asgi import App, Receive, Scope, Send, read_body, send_json
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .cases import History
from .traffic import WIRES, Object, opaque, prose


class Unavailable(Exception):
    """What the case needs is not installed."""


@contextmanager
def started(*command: object, quiet: bool = False, **environment: str) -> Iterator[tuple[int, int]]:
    """Yield the port and the process id of a server. `{port}` in the command stands for its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word).replace("{port}", str(port)) for word in command]
    try:
        log = subprocess.DEVNULL if quiet else None
        process = subprocess.Popen(words, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=log)
    except FileNotFoundError:
        raise Unavailable(f"needs {words[0]}") from None
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield port, process.pid
    finally:
        process.terminate()
        process.wait()


def uvicorn(factory: str, *options: object) -> list[object]:
    return [sys.executable, "-m", "uvicorn", "--factory", factory, "--port", "{port}", "--log-level", "error", *options]


async def signing_vendor(scope: Scope, receive: Receive, send: Send) -> None:
    """Answers with a signed call, and checks nothing, so that a bare proxy can be timed too."""
    if scope["type"] == "http":
        await read_body(receive)
        rng, wire = random.Random(), WIRES["chat"]
        calls = [(f"call_{rng.randbytes(12).hex()}", "read", {"path": opaque(rng, 12)})]
        await send_json(
            send, 200, wire.api.whole(Spoken(calls=calls, state=wire.state(opaque(rng, 400), "")), "model-1")
        )


def take_step(entries: list[Object], reply: Object) -> None:
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    bare = {key: call[key] for key in ("id", "type", "function")}
    entries.append({"role": "assistant", "content": None, "tool_calls": [bare]})
    entries.append({"role": "tool", "tool_call_id": call["id"], "content": prose(random.Random(), 4000)})


class OnRedis:
    async def measure(self) -> tuple[float, float]:
        with started("redis-server", "--bind", "127.0.0.1", "--port", "{port}", "--save", "") as (port, _):
            return await replace(History(), store=f"redis://127.0.0.1:{port}", workers=2).measure()


def cpu_of(pid: int) -> int:
    return time.clock_gettime_ns((~pid << 3) | 2)  # Linux's CPU clock of another process


class ImportTime:
    """Beside `import fastapi`, which a proxy pays anyway."""

    async def measure(self) -> tuple[float, float]:
        script = "import time; t = time.process_time_ns(); import {}; print(time.process_time_ns() - t)"
        samples: dict[str, list[int]] = {"asgi_toolcall_passthrough": [], "fastapi": []}
        with tempfile.TemporaryDirectory() as folder:  # with bytecode, as an installed package has
            environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
            for name in [*samples] * 7:
                done = await anyio.run_process([sys.executable, "-c", script.format(name)], env=environment)
                samples[name].append(int(done.stdout))
        ours, theirs = map(median, samples.values())
        return ours, theirs


class InLiteLLM:
    async def measure(self) -> tuple[float, float]:
        python = Path(os.environ.get("LITELLM_ENV", ".venv-litellm"), "bin/python")
        if not await anyio.Path(python).exists():
            raise Unavailable("needs .ci/litellm to have run")
        with started(*uvicorn(f"{__name__}:vendor_app")) as (port, _):
            done = await anyio.run_process([python, "-m", "benchmarks.in_litellm", str(port)])
        added, bare = json.loads(done.stdout.splitlines()[-1])
        return added, bare


def vendor_app() -> App:
    return signing_vendor
