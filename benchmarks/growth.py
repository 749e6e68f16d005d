"""Memory over many conversations, and growth with size: `python -m benchmarks.growth`. Linux only."""

import random
import resource
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import anyio
import anyio.lowlevel

from asgi_toolcall_passthrough import SQLiteStore, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .harness import Proxy, cpu_of_request
from .traffic import WIRES, opaque, prose

MB = 1_000_000
CHAT, RNG = WIRES["chat"], random.Random(0)
Traffic = tuple[bytes, list[bytes]]


def signed_call(signature_bytes: int = 400) -> Spoken:
    return Spoken(
        calls=[(f"call_{RNG.randbytes(12).hex()}", "read", {})], state=CHAT.state(opaque(RNG, signature_bytes), "")
    )


def step_of(turn: Spoken, result: str) -> list[dict[str, object]]:
    return CHAT.step(CHAT.api.whole(Spoken(calls=turn.calls), "m"), turn.calls[0][0], result)


def history(calls: int, result_bytes: int) -> Traffic:
    result = prose(RNG, result_bytes)
    entries = [CHAT.ask(opaque(RNG, 40)), *(each for _ in range(calls) for each in step_of(signed_call(), result))]
    return CHAT.request(entries), [CHAT.reply(signed_call())]


def one_frame(size: int) -> Traffic:
    stream = "".join(CHAT.api.frames(signed_call(size), "m")).encode()
    return CHAT.request([CHAT.ask(opaque(RNG, 40))], stream=True), [
        stream[at : at + 1024] for at in range(0, len(stream), 1024)
    ]


def text_stream(frames: int) -> Traffic:
    first, text, *rest = (frame.encode() for frame in CHAT.api.frames(Spoken("Some words. " * 4), "m"))
    return CHAT.request([CHAT.ask("Go.")], stream=True), [first, *[text] * frames, *rest]


SIZES: list[tuple[str, Callable[[int], Traffic], tuple[int, int]]] = [
    ("calls of 200 B", lambda calls: history(calls, 200), (300, 3000)),
    ("MB of history", lambda size: history(100, size * MB // 115), (4, 40)),
    ("MB in one frame, in 1 kB chunks", lambda size: one_frame(size * MB), (3, 30)),
    ("text frames", text_stream, (10_000, 100_000)),
]


async def growth_with_size() -> None:
    print("| Never seen before | Added CPU, ms | Peak memory, MB |\n|---|--:|--:|")
    for unit, make, sizes in SIZES:
        for size in sizes:
            proxy = Proxy()
            body, proxy.chunks = make(size)
            apps = [ToolCallPassthroughMiddleware(proxy, store="memory://") for _ in range(2)]
            added = await cpu_of_request(apps[0], CHAT.path, body) - await cpu_of_request(proxy, CHAT.path, body)
            tracemalloc.start()
            await cpu_of_request(apps[1], CHAT.path, body)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"| {size:,} {unit} | {added / 1e6:,.0f} | {peak / MB:,.1f} |", flush=True)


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


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (4000 * MB, resource.RLIM_INFINITY))
    with tempfile.TemporaryDirectory() as temporary:
        anyio.run(many_conversations, Path(temporary))
    print()
    anyio.run(growth_with_size)
