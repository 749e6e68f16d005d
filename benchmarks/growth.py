"""Memory over many conversations, and growth with size: `python -m benchmarks.growth`. Linux only.

Words on the command line choose tables: `conversations`, `sizes`, `frames`, `replies`.
"""

import gc
import logging
import random
import resource
import socket
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio
import anyio.lowlevel

from asgi_toolcall_passthrough import MemoryStore, SQLiteStore, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.stores.base import Entry
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .harness import Proxy, cpu_of_request
from .replies import GROWING, HUGE, Exchange
from .traffic import WIRES, opaque, prose

MB = 1_000_000
CHAT, RNG = WIRES["chat"], random.Random(0)
Traffic = tuple[bytes, list[bytes]]


def signed_call() -> Spoken:
    return Spoken(calls=[(f"call_{RNG.randbytes(12).hex()}", "read", {})], state=CHAT.state(opaque(RNG, 400), ""))


def step_of(turn: Spoken, result: str) -> list[dict[str, object]]:
    return CHAT.step(CHAT.api.whole(Spoken(calls=turn.calls), "m"), turn.calls[0][0], result)


def history(calls: int, result_bytes: int) -> Traffic:
    result = prose(RNG, result_bytes)
    entries = [CHAT.ask(opaque(RNG, 40)), *(each for _ in range(calls) for each in step_of(signed_call(), result))]
    return CHAT.request(entries), [CHAT.reply(signed_call())]


def tiny_messages(count: int) -> Traffic:
    pair = [{"role": role, "content": "a" * 40} for role in ("user", "assistant")]
    return CHAT.request(pair * (count // 2)), [CHAT.reply(signed_call())]


def text_stream(frames: int) -> Traffic:
    first, text, *rest = (frame.encode() for frame in CHAT.api.frames(Spoken("Some words. " * 4), "m"))
    return CHAT.request([CHAT.ask("Go.")], stream=True), [first, *[text] * frames, *rest]


SIZES: list[tuple[str, Callable[[int], Traffic], tuple[int, ...]]] = [
    ("calls of 200 B", lambda calls: history(calls, 200), (300, 3000)),
    ("tiny messages", tiny_messages, (2000, 20_000, 300_000)),
    ("MB of history", lambda size: history(100, size * MB // 115), (4, 40)),
]


async def growth_with_size() -> None:
    print("| Never seen before | Added CPU, ms | Peak memory, MB | Longest stall, ms | Without collections |")
    print("|---|--:|--:|--:|--:|")
    for unit, make, sizes in SIZES:
        for size in sizes:
            exchange = Exchange(CHAT.path, *make(size))
            stalls = [await longest_stall(exchange, collects=collects) * 1000 for collects in (True, False)]
            print(f"| {size:,} {unit} | {await cost(exchange)} | {stalls[0]:.0f} | {stalls[1]:.0f} |", flush=True)


async def longest_stall(exchange: Exchange, *, collects: bool) -> float:
    """How late a task that wakes each millisecond and uses a socket, as a stream does, gets to run. In seconds."""
    proxy, delays = Proxy(), [0.0]
    proxy.chunks = exchange.chunks
    app = ToolCallPassthroughMiddleware(proxy, store="memory://")

    async def stream(sender: socket.socket, receiver: socket.socket) -> None:
        while True:
            due = time.perf_counter() + 0.001
            await anyio.sleep(0.001)
            receiver.recv(sender.send(b"x"))
            delays.append(time.perf_counter() - due)

    gc.collect()
    gc.enable() if collects else gc.disable()
    sender, receiver = socket.socketpair()
    with sender, receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stream, sender, receiver)
            await anyio.sleep(0.01)
            await cpu_of_request(app, exchange.path, exchange.request)
            await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
    gc.enable()
    return max(delays)


async def huge_frames() -> None:
    print("| A reply of | Added CPU, ms | Peak memory, MB |\n|---|--:|--:|")
    for name, make in HUGE.items():
        print(f"| 30 MB in one frame, in 1 kB chunks: {name} | {await cost(make(30 * MB))} |", flush=True)
    for count in (10_000, 100_000):
        print(f"| {count:,} text frames | {await cost(Exchange(CHAT.path, *text_stream(count)))} |", flush=True)


async def cost(exchange: Exchange) -> str:
    added, _ = await added_cpu_and_bytes_stored(exchange)
    return f"{added / 1e6:,.0f} | {await peak_memory(exchange) / MB:,.1f}"


async def growing_replies() -> None:
    print("| 4,000 against 1,000 | Added CPU, ms | Its growth | Bytes written | Their growth |\n|---|--:|--:|--:|--:|")
    for name, make in GROWING.items():
        small, large = [min([await added_cpu_and_bytes_stored(make(n)) for _ in range(3)]) for n in (1000, 4000)]
        cpu_growth, bytes_growth = (new / max(old, 1) for old, new in zip(small, large, strict=True))
        print(f"| {name} | {large[0] / 1e6:,.0f} | {cpu_growth:.1f} | {large[1]:,} | {bytes_growth:.1f} |", flush=True)


class CountingStore(MemoryStore):
    written = 0

    def write(self, entries: Sequence[Entry]) -> None:
        self.written += sum(len(value) + sum(map(len, keys)) for keys, value in entries)
        super().write(entries)

    write_nowait = write


async def added_cpu_and_bytes_stored(exchange: Exchange) -> tuple[int, int]:
    proxy, store = Proxy(), CountingStore()
    proxy.chunks = exchange.chunks
    app = ToolCallPassthroughMiddleware(proxy, store=store)
    gc.disable()  # its pauses grow with all that is alive, this script's inputs included
    wrapped, bare = [await cpu_of_request(each, exchange.path, exchange.request) for each in (app, proxy)]
    gc.enable()
    return wrapped - bare, store.written


async def peak_memory(exchange: Exchange) -> int:
    """With the store, which is in memory."""
    proxy = Proxy()
    proxy.chunks = exchange.chunks
    app = ToolCallPassthroughMiddleware(proxy, store="memory://")
    tracemalloc.start()
    try:
        await cpu_of_request(app, exchange.path, exchange.request)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def many_conversations(folder: Path) -> None:
    print("| Conversations | Memory gained, MB | Database and log (bound: 50), MB |\n|--:|--:|--:|")
    proxy, result = Proxy(), prose(RNG, 500)
    app = ToolCallPassthroughMiddleware(proxy, store=SQLiteStore(folder / "records.db", max_bytes=50 * MB))
    before = resident_bytes()
    for number in range(1, 100_001):
        entries = [CHAT.ask(f"Question {number}")]
        for _ in range(2):
            turn = signed_call()
            proxy.chunks = [CHAT.reply(turn)]
            await cpu_of_request(app, CHAT.path, CHAT.request(entries))
            entries += step_of(turn, result)
        await anyio.lowlevel.checkpoint()
        if number in (10_000, 25_000, 50_000, 100_000):
            stored = sum(path.stat().st_size for path in folder.iterdir())  # noqa: ASYNC240
            print(f"| {number:,} | {(resident_bytes() - before) / MB:.0f} | {stored / MB:.0f} |", flush=True)
    app.close()


async def conversations() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        await many_conversations(Path(temporary))


TABLES = {"conversations": conversations, "sizes": growth_with_size, "frames": huge_frames, "replies": growing_replies}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (4000 * MB, resource.RLIM_INFINITY))
    logging.disable(logging.WARNING)  # these histories have no records
    for word in sys.argv[1:] or TABLES:
        anyio.run(TABLES[word])
        print()
