"""A proxy over a scripted vendor, and builders for what they exchange."""

import base64
import hashlib
import json
import re
from collections import Counter
from pathlib import Path

import anyio
import httpx

from asgi_toolcall_passthrough import MemoryStore, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing import FakeVendor

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
GEMINI = "/v1beta/models/gemini-3-pro:generateContent"
TAG = re.compile(r"_tp[A-Za-z0-9]{17}")


def http_for(app, key="key"):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://proxy", headers=headers)


def wrap(app, **options):
    return ToolCallPassthroughMiddleware(app, **{"store": "memory://", **options})


async def body_of(receive):
    chunks, more = [], True
    while more:
        message = await receive()
        chunks.append(message.get("body", b""))
        more = message.get("more_body")
    return b"".join(chunks)


def http_scope(method="POST", path=CHAT):
    return {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}


def receiver(request, hung_up=None):
    """Gives the request, and then a disconnect once the event is set."""
    pending = [{"type": "http.request", "body": json.dumps(request).encode()}]

    async def receive():
        if pending:
            return pending.pop()
        await (hung_up or anyio.Event()).wait()
        return {"type": "http.disconnect"}

    return receive


def answering(reply, status=200):
    """An app that answers by itself, as one does whose upstream call no tap sees. `got` has its requests."""

    async def app(scope, receive, send):
        if receive:
            app.got.append(json.loads(await body_of(receive)))
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    app.got = []
    return app


class Forwarder:
    """A proxy that streams both ways, with a hook on each direction."""

    def __init__(self, transport, host="vendor.test", on_request=None, on_reply=None):
        transport = transport if isinstance(transport, httpx.AsyncBaseTransport) else httpx.ASGITransport(transport)
        self.http = httpx.AsyncClient(transport=transport)
        self.host, self.on_request, self.on_reply = host, on_request, on_reply
        self.path = None
        self.received = []

    async def __call__(self, scope, receive, send):
        body = await body_of(receive)
        self.received.append(body)
        if self.on_request:
            body = json.dumps(self.on_request(json.loads(body))).encode()
        url = httpx.URL(f"https://{self.host}{self.path or scope['path']}", query=scope.get("query_string") or None)
        async with self.http.stream("POST", url, content=body) as response:
            headers = [(b"content-type", response.headers.get("content-type", "application/json").encode())]
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            if self.on_reply and response.is_success:
                await send({"type": "http.response.body", "body": self.on_reply(await response.aread())})
                return
            async for chunk in response.aiter_bytes():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class Rig:
    """The middleware around a `Forwarder`, whose vendor gives the replies that each `post` brings along."""

    def __init__(self, on_request=None, on_reply=None, **options):
        self.proxy = Forwarder(httpx.MockTransport(self._vendor), on_request=on_request, on_reply=on_reply)
        self.events = []
        self.app = wrap(self.proxy, on_event=self.events.append, **options)
        self.sent, self._replies = [], []

    def _vendor(self, request):
        self.sent.append(request.content)
        assert int(request.headers["content-length"]) == len(request.content)
        reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        reply = reply(json.loads(request.content)) if callable(reply) else reply
        if isinstance(reply, dict):
            return httpx.Response(200, json=reply)
        if isinstance(reply, tuple):
            return httpx.Response(reply[0], content=chunked([json.dumps(reply[1]).encode()]))
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=chunked(reply))

    async def post(self, body, *replies, path=CHAT, key="key"):
        """A reply is a JSON object, a list of stream chunks, a status and an error, or a function giving one."""
        self.sent, self._replies = [], list(replies) or [{}]
        self.events.clear()
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return await http_for(self.app, key).post(path, content=content, headers={"content-type": "application/json"})

    async def upstream(self, body, *replies, **options):
        """What the vendor last got for this request."""
        await self.post(body, *replies, **options)
        return json.loads(self.sent[-1])

    async def shown(self, body, *replies, **options):
        """The message that a Chat Completions client is given."""
        return (await self.post(body, *replies, **options)).json()["choices"][0]["message"]

    @property
    def counts(self):
        counts = Counter()
        for event in self.events:
            counts[event.kind.value] += event.count
        return counts


class Lenient(FakeVendor):
    """Judges each turn, and refuses none."""

    def _refusal(self, *request):
        super()._refusal(*request)


class LaggingStore(MemoryStore):
    """While `held` is a list, writes go there, and show only after `catch_up`."""

    held = None

    def write(self, entries):
        if self.held is None:
            super().write(entries)
        else:
            self.held += entries

    write_nowait = write

    def catch_up(self):
        entries, self.held = self.held or [], None
        self.write(entries)


async def chunked(chunks):
    for chunk in chunks:
        yield chunk


def sig(name):
    return base64.b64encode(b"\xfb\xff\xfe" + hashlib.sha512(str(name).encode()).digest()).decode()


def long_id(name):
    return "call_" + hashlib.sha256(str(name).encode()).hexdigest()[:24]


def google(name):
    return {"google": {"thought_signature": sig(name)}}


def call(call_id=None, name="weather", arguments='{"city":"Paris"}', **fields):
    call_id = long_id(1) if call_id is None else call_id
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def assistant(*calls, content=None, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def system(text):
    return {"role": "system", "content": text}


def user(text="Weather?"):
    return {"role": "user", "content": text}


def result(text="sunny", call_id="x"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def chat(*messages, model="gemini-3-pro", **more):
    return {"model": model, "messages": list(messages), **more}


def completion(*messages):
    finishes = ["tool_calls" if each.get("tool_calls") else "stop" for each in messages]
    return {
        "choices": [{"index": at, "message": each, "finish_reason": finishes[at]} for at, each in enumerate(messages)]
    }


def delta(finish=None, index=0, **keys):
    return {"id": "c", "choices": [{"index": index, "delta": keys, "finish_reason": finish}]}


def sse(*events):
    return [b"data: %s\n\n" % (e.encode() if isinstance(e, str) else json.dumps(e).encode()) for e in events]


def stream(*events):
    return sse(*events, delta("tool_calls" if "tool_calls" in str(events) else "stop"), "[DONE]")


def events_of(body):
    lines = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def error(message, status=400):
    return status, {"error": {"message": message}}


VENDOR_KEYS = {"extra_content", "reasoning_content", "reasoning_details", "thoughtSignature", "thought_signature"}


def stripped(value):
    """JSON of any dialect without its vendor fields."""
    if isinstance(value, dict):
        return {key: stripped(member) for key, member in value.items() if key not in VENDOR_KEYS}
    if isinstance(value, list):
        kinds = ("thinking", "redacted_thinking", "reasoning")
        return [stripped(each) for each in value if not (isinstance(each, dict) and each.get("type") in kinds)]
    return value


def stripped_reply(body):
    if body.startswith(b"{"):
        return json.dumps(stripped(json.loads(body))).encode()
    return b"".join(sse(*map(stripped, events_of(body)), "[DONE]"))
