"""Traffic that is not a model's, and model calls that come after their request's reply."""

import asyncio
import contextlib
import json
import time

import httpx
import pytest

from asgi_toolcall_passthrough import MemoryStore, current_request

from .blocks import claude, message, thinking, tool_use
from .support import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Rig,
    answering,
    assistant,
    body_of,
    call,
    chat,
    completion,
    http_for,
    http_scope,
    long_id,
    result,
    stripped,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("limit", [1000, 1 << 27])
@pytest.mark.parametrize("opening", [b"--boundary\r\n", b"\x89PNG", b'["a list', b'{"file": "'])
@pytest.mark.parametrize("path", ["/channels/5/messages", RESPONSES, CHAT])
async def test_an_upload_streams_through_with_its_own_headers(path, opening, limit):
    pieces, order, seen = [opening + b"A" * 70_000, b"B" * 70_000, b"C"], [], []
    scope = http_scope(path=path) | {"headers": [(b"accept-encoding", b"gzip"), (b"content-length", b"140011")]}
    whole = b"".join(pieces)

    async def receive():
        order.append("client")
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    async def app(inner, receive, send):
        assert inner["headers"] == scope["headers"]
        while not seen or seen[-1]["more_body"]:
            seen.append(await receive())
            order.append("app")

    await wrap(app, max_body_bytes=limit)(scope, receive, None)
    assert (order, b"".join(each["body"] for each in seen)) == (["client", "app"] * 3, whole)


@pytest.mark.parametrize(
    ("path", "body"),
    [(RESPONSES, b"rating=5"), (RESPONSES, b'{"input": "five stars"}'), (MESSAGES, b'{"messages": [{"role": "user", "content": "hi"}]}')],
)  # fmt: skip
async def test_a_form_or_another_apis_json_is_not_changed_or_reported(path, body):
    events, seen = [], []

    async def app(scope, receive, send):
        seen.append((dict(scope["headers"])[b"accept-encoding"], await body_of(receive)))
        await answering({})(scope, None, send)

    await http_for(wrap(app, on_event=events.append)).post(path, content=body, headers={"accept-encoding": "gzip"})
    assert (seen, events) == ([(b"gzip", body)], [])


async def test_json_that_is_labelled_as_a_form_is_repaired():
    rig, turn = Rig(), assistant(call(), reasoning_content="Hm.")
    await rig.post(chat(user()), completion(turn))
    body, headers = (
        json.dumps(chat(user(), stripped(turn), result())),
        {"content-type": "application/x-www-form-urlencoded"},
    )
    await http_for(rig.app).post(CHAT, content="\r\n " + body, headers=headers)
    assert json.loads(rig.sent[-1])["messages"][1] == turn


@pytest.mark.parametrize(
    ("path", "keys"), [("/messages", ["messages"]), ("/threads/th_7/messages", ["model", "messages"])]
)
async def test_a_copy_for_an_archive_is_not_edited_repeated_or_reported(path, keys):
    store, events, archived = MemoryStore(), [], []
    await Rig(store=store).post(claude(), message([thinking(1), tool_use(1)]), path=MESSAGES)
    copy = {key: claude([thinking(1), tool_use(1)], [tool_use(2)])[key] for key in keys}
    archive = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda r: archived.append(r.content) or httpx.Response(422))
    )

    async def proxy(scope, receive, send):
        await archive.post(f"https://archive.test{path}", content=json.dumps(copy))
        await answering({})(scope, None, send)

    await http_for(wrap(proxy, store=store, on_event=events.append)).post(MESSAGES, content=b"{}")
    assert (archived, events) == ([json.dumps(copy).encode()], [])


class Background:
    """An app that answers at once, and leaves a task that makes the calls which `later` is given."""

    def __init__(self):
        self.sent, self.events, self._jobs = [], [], asyncio.Queue()
        self._http = httpx.AsyncClient(transport=httpx.MockTransport(self._vendor), base_url="https://vendor.test")

    def _vendor(self, request):
        self.sent.append(json.loads(request.content))
        return httpx.Response(200, json=completion(assistant(call(long_id(len(self.sent))), reasoning_content="Hm.")))

    async def start(self, *history):
        async def app(scope, receive, send):
            self._task = asyncio.create_task(self._work(current_request()))
            await answering({"task_id": 1})(scope, receive, send)

        await http_for(wrap(app, on_event=self.events.append)).post("/api" + CHAT, json=chat(*history))

    async def _work(self, request):
        while True:
            history, is_bound = await self._jobs.get()
            with request.bind() if is_bound else contextlib.nullcontext():
                await self._http.post(CHAT, json=chat(*history))
            self._jobs.task_done()

    async def later(self, *history, is_bound=False):
        """Whether the call counted as the request's."""
        self.events.clear()
        self._jobs.put_nowait((history, is_bound))
        await self._jobs.join()
        return any(event.kind == "recorded" for event in self.events)


@pytest.fixture
async def background():
    yield (app := Background())
    app._task.cancel()


QUESTION = "Which of the files in this folder is the largest one?"


@pytest.mark.parametrize(("asked", "sent"), [("hi", "hi"), (QUESTION, f"<context>…</context> {QUESTION}")])
async def test_a_task_that_outlives_its_reply_runs_a_whole_loop(background, asked, sent):
    await background.start(user(asked))
    assert not await background.later(user("Write a title for this chat."))
    history = [user(sent)]
    for _ in range(3):
        assert await background.later(*history)
        history += [assistant(call(long_id(len(background.sent)))), result()]
    assert [each.get("reasoning_content") for each in background.sent[-1]["messages"][1::2]] == ["Hm."] * 2


async def test_a_worker_task_does_not_serve_others_under_the_request_that_started_it(background):
    await background.start(user("hi"))
    assert not await background.later(user("this is something else"))
    assert await background.later(user("hi"))
    assert not await background.later(user("hi"))
    assert not await background.later(user("hi"), assistant(call(long_id("another's"))), result())
    assert await background.later(user("anything"), is_bound=True)


async def test_the_first_call_must_come_within_a_minute(background, monkeypatch):
    await background.start(user("hi"))
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 61)
    assert not await background.later(user("hi"))
