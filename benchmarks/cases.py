"""Each case gives the CPU that we add and the CPU that it is compared with, in nanoseconds."""

import json
import random
import tempfile
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .harness import Proxy, cpu_of_request, cpu_of_round_trips
from .traffic import WIRES, opaque, prose


@dataclass(frozen=True)
class History:
    """Conversations that grow by a step a request, timed on the requests around `calls`."""

    calls: int = 100
    result_bytes: int = 4000
    dialect: str = "chat"
    has_fields: bool = True
    thought_bytes: int = 0
    images: int = 0
    positional_ids: bool = False
    echoes: bool = False
    window: bool = False
    """The client drops its oldest step on each request."""
    clock_in_prompt: bool = False
    workers: int = 1
    cold: bool = False
    """Each timed request meets a middleware that has seen nothing."""
    store: str = ""
    against_bare: bool = False

    async def measure(self) -> tuple[float, float]:
        samples: list[tuple[int, int, int]] = []
        with tempfile.TemporaryDirectory() as folder:
            proxy, store = Proxy(), self.store or f"sqlite:///{folder}/records.db"
            apps = [ToolCallPassthroughMiddleware(proxy, store=store) for _ in range(self.workers)]
            while len(samples) < 60:
                samples += await self._converse(proxy, apps, store)
            for app in apps:
                app.close()
        wrapped, bare, stdlib = map(median, zip(*samples, strict=True))
        return wrapped - bare, bare if self.against_bare else stdlib

    async def _converse(self, proxy: Proxy, apps: list[Any], store: str) -> list[tuple[int, int, int]]:
        rng, wire, samples = random.Random(), WIRES[self.dialect], []
        entries, margin, signatures = [wire.ask(prose(rng, 200))], max(1, self.calls // 10), []
        for _ in range(self.images):
            image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + opaque(rng, 300_000)}}
            entries.append({"role": "user", "content": [image]})
        for step in range(self.calls + margin + 1):
            call_id = "call_0" if self.positional_ids else f"call_{rng.randbytes(12).hex()}"
            turn = Spoken(calls=[(call_id, "read", {"path": f"src/module_{step}.py"})], id=f"{step}")
            signatures.append(opaque(rng, 400))
            thought = prose(rng, self.thought_bytes) + signatures[-1] if self.thought_bytes else ""
            issued = replace(turn, state=wire.state(signatures[-1], thought)) if self.has_fields else turn
            is_timed = step >= self.calls - margin
            if self.window and is_timed:
                del entries[1:3]
            system = [{"role": "system", "content": f"It is {step} o'clock."}] if self.clock_in_prompt else []
            body, proxy.chunks = wire.request(system + entries), [wire.reply(issued)]
            app = apps[step % len(apps)]
            if self.cold and is_timed:
                app = ToolCallPassthroughMiddleware(proxy, store=store)
                await cpu_of_request(app, wire.path, wire.request(entries[:1]))  # opens the store
            bare = 0
            if is_timed and step % 2:  # whichever goes first finds the processor's caches cold
                bare = await cpu_of_request(proxy, wire.path, body)
            wrapped = await cpu_of_request(app, wire.path, body)
            if self.has_fields and step and signatures[-2].encode() not in proxy.sent:
                raise AssertionError("the field was not restored, so the figure would mean nothing")
            if is_timed:
                samples.append(
                    (wrapped, bare or await cpu_of_request(proxy, wire.path, body), cpu_of_round_trips([body]))
                )
            if app not in apps:
                app.close()
            echo = wire.api.whole(issued if self.echoes else turn, "model-1")
            entries += wire.step(echo, call_id, prose(rng, self.result_bytes))
        return samples


@dataclass(frozen=True)
class Frames:
    """One frame of a long stream, each in a chunk of its own."""

    dialect: str = "chat"
    kind: str = "text"
    options: Any = None
    request: Any = None

    async def measure(self) -> tuple[float, float]:
        wire, proxy, count = WIRES[self.dialect], Proxy(), 3000
        app = ToolCallPassthroughMiddleware(proxy, store="memory://", **(self.options or {}))
        body = wire.request([wire.ask("Tell a story.")], stream=True, **(self.request or {}))
        calls = [("call_0", "write", "@@")] if self.kind == "arguments" else []
        state = wire.state("c2lnbmF0dXJl", "@@" if self.kind == "reasoning" else "hm")
        turn = Spoken("@@" if self.kind == "text" else "Done.", calls, state, id="B9MHDbslfkBeAs8l4bebGdFOJ6PeG")
        frames = [_compact(frame) for frame in wire.api.frames(turn, "model-1-2027-01-01")]
        at = max(n for n, frame in enumerate(frames) if b"@" in frame and b"@@" not in frame)
        repeated = [frames[at].replace(b"@", b" word%d" % n) for n in range(count)]
        payloads = [frame[frame.index(b"data: ") + 6 : -2] for frame in repeated]
        samples = []
        for _ in range(15):
            added = []
            for proxy.chunks in (frames, [*frames[:at], *repeated, *frames[at:]]):
                added.append(await cpu_of_request(app, wire.path, body) - await cpu_of_request(proxy, wire.path, body))
            samples.append((added[1] - added[0], cpu_of_round_trips(payloads)))
        return median(each for each, _ in samples) / count, median(each for _, each in samples) / count


def _compact(frame: str) -> bytes:
    head, _, payload = frame.partition("data: ")
    return (
        frame if "[DONE]" in payload else f"{head}data: {json.dumps(json.loads(payload), separators=(',', ':'))}\n\n"
    ).encode()
