"""Each case gives the CPU that we add and the CPU that it is compared with, in nanoseconds."""

import base64
import json
import random
import re
import tempfile
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Literal

from asgi_toolcall_passthrough import Tool, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing import aws_frames
from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .harness import ParsingProxy, Proxy, cpu_of_request, cpu_of_round_trips
from .traffic import WIRES, opaque, prose

_TOOL = Tool("look_up", "", {"type": "object"}, lambda: "found")
_DECLARED_IN_CHAT = {"type": "function", "function": {"name": _TOOL.name}}


@dataclass(frozen=True)
class History:
    """Conversations that grow by a step a request, timed on the requests around `calls`."""

    calls: int = 100
    result_bytes: int = 4000
    dialect: str = "chat"
    has_fields: bool = True
    thought_bytes: int = 0
    images: int = 0
    ids: Literal["short", "long", "positional"] = "short"
    """Short ids get tags, which the client sends back. With positional ones it sends `call_0` for every call."""
    proxy: Literal["transparent", "parsing", "lossy"] = "transparent"
    echoes: bool = False
    edit: Literal["none", "window", "clear"] = "none"
    """On each request the client drops its oldest step, or clears one more old result."""
    clock_in_prompt: bool = False
    gateway_tool: bool = False
    """The client declares a tool that the middleware runs, and the model does not call it."""
    workers: int = 1
    cold: bool = False
    """Each timed request meets a middleware that has seen nothing."""
    store: str = ""
    against_bare: bool = False

    async def measure(self) -> tuple[float, float]:
        samples: list[tuple[int, int, int]] = []
        with tempfile.TemporaryDirectory() as folder:
            proxy = Proxy() if self.proxy == "transparent" else ParsingProxy(is_lossy=self.proxy == "lossy")
            store = self.store or f"sqlite:///{folder}/records.db"
            tools = [_TOOL] if self.gateway_tool else []
            apps = [ToolCallPassthroughMiddleware(proxy, store=store, tools=tools) for _ in range(self.workers)]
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
            long_id, short_id = f"call_{rng.randbytes(12).hex()}", f"call_{rng.randrange(10**5, 10**6)}"
            call_id = {"long": long_id, "short": short_id, "positional": "call_0"}[self.ids]
            turn = Spoken(calls=[(call_id, "read", {"path": f"src/module_{step}.py"})], id=f"{step}")
            signatures.append(opaque(rng, 400))
            thought = prose(rng, self.thought_bytes) + signatures[-1] if self.thought_bytes else ""
            issued = replace(turn, state=wire.state(signatures[-1], thought)) if self.has_fields else turn
            is_timed = step >= self.calls - margin
            if self.edit == "window" and step > self.calls - margin - 5:
                del entries[1:3]
            if self.edit == "clear" and step > self.calls - margin - 5:
                entries[2 * (step - self.calls + margin + 5)]["content"] = "[cleared]"
            system = [{"role": "system", "content": f"It is {step} o'clock."}] if self.clock_in_prompt else []
            settings = {"tools": [_DECLARED_IN_CHAT]} if self.gateway_tool else {}
            body, proxy.chunks = wire.request(system + entries, **settings), [wire.reply(issued)]
            app = apps[step % len(apps)]
            if self.cold and is_timed:
                app = ToolCallPassthroughMiddleware(proxy, store=store)
                await cpu_of_request(app, wire.path, wire.request(entries[:1]))  # opens the store
            bare = 0
            if is_timed and step % 2:  # whichever goes first finds the processor's caches cold
                bare = await cpu_of_request(proxy, wire.path, body)
            wrapped = await cpu_of_request(app, wire.path, body, shown := [])
            if self.ids == "short":
                call_id = re.findall(rf'"({call_id}\w*)"', b"".join(shown).decode())[0]
                issued.calls[0] = turn.calls[0] = (call_id, *turn.calls[0][1:])
            sampled = signatures[:-1][-60:][::-29]  # the newest, and two that have been restored many times
            if self.has_fields and not all(each.encode() in proxy.sent for each in sampled):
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

    def set_up(self, proxy: Proxy) -> tuple[Any, bytes, list[list[bytes]]]:
        """The app, the request, and the vendor's replies before the timed one."""
        wire = WIRES[self.dialect]
        body = wire.request([wire.ask("Go.")], **({} if wire.stream_path else {"stream": True}))
        return ToolCallPassthroughMiddleware(proxy, store="memory://"), body, []

    def frames(self, text: str, calls: list[Any], thought: str = "hm") -> list[bytes]:
        wire = WIRES[self.dialect]
        turn = Spoken(text, calls, wire.state("c2lnbmF0dXJl", thought), id=f"{len(calls)}9MHDbslfkBeAs8l4bebGdFOJ6PeG")
        return [compact(frame) for frame in wire.api.frames(turn, "model-1-2027-01-01")]

    def holding(self, piece: str) -> list[bytes]:
        """A stream in which two frames of the timed kind hold this piece."""
        if self.kind == "reasoning":
            return self.frames("Done.", [], piece * 2)
        return self.frames(piece * 2, []) if self.kind == "text" else self.frames("", [("call_0", "write", piece * 2)])

    async def measure(self) -> tuple[float, float]:
        wire, proxy, count = WIRES[self.dialect], Proxy(), 3000
        path, proxy.content_type = wire.stream_path or wire.path, wire.api.stream_type
        app, body, earlier = self.set_up(proxy)
        frames = self.holding("@")
        at = max(n for n, frame in enumerate(frames) if b"@" in _payload(frame) and b"@@" not in _payload(frame))
        repeated = [self.holding(f" word{n}")[at] for n in range(count)]
        payloads = [_payload(frame) for frame in repeated]
        samples = []
        for _ in range(15):
            added = []
            for proxy.chunks in (frames, [*frames[:at], *repeated, *frames[at:]]):
                proxy.earlier = earlier.copy()
                added.append(await cpu_of_request(app, path, body) - await cpu_of_request(proxy, path, body))
            samples.append((added[1] - added[0], cpu_of_round_trips(payloads)))
        added_cpu, stdlib = map(median, zip(*samples, strict=True))
        return added_cpu / count, stdlib / count


class LoopFrames(Frames):
    """The frame is in the second round, where it must be renumbered."""

    def set_up(self, proxy: Proxy) -> tuple[Any, bytes, list[list[bytes]]]:
        wire, tool = WIRES[self.dialect], _TOOL
        declared = {"name": tool.name} if self.dialect == "messages" else {"type": "function", "name": tool.name}
        declared = _DECLARED_IN_CHAT if self.dialect == "chat" else declared
        app = ToolCallPassthroughMiddleware(proxy, store="memory://", tools=[tool])
        body = wire.request([wire.ask("Go.")], stream=True, tools=[declared])
        return app, body, [self.frames("Looking.", [("call_0", tool.name, {})])]


def _payload(frame: bytes) -> bytes:
    """The JSON of the frame's event. InvokeModel's is within base64."""
    if frame.startswith(b"\0"):
        ((_, payload),) = aws_frames.decode(frame)
        return base64.b64decode(json.loads(payload).get("bytes", "")) or payload
    return (frame.partition(b"data: ")[2] or frame).strip()


def compact(frame: str | bytes) -> bytes:
    if isinstance(frame, bytes):
        return frame
    if "data: " not in frame:
        return frame.encode()
    head, _, payload = frame.partition("data: ")
    return (
        frame if "[DONE]" in payload else f"{head}data: {json.dumps(json.loads(payload), separators=(',', ':'))}\n\n"
    ).encode()
