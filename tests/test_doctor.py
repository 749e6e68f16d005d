"""The doctor and the demo, as commands."""

import itertools
import json
import os
import re
import subprocess

import anyio
import anyio.lowlevel
import httpx
import pytest

from asgi_toolcall_passthrough.asgi import send_json
from asgi_toolcall_passthrough.testing import FakeVendor, Say

from .processes import COMMAND, free_port
from .proxies import example
from .support import CHAT, body_of, chat, receiver, stripped, wrap


def doctor(url, port, *options, model="m"):
    command = [*COMMAND, "doctor", "--url", url, "--model", model, "--vendor-port", str(port), *options]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "80"})


def diagnose(url, port, *options, **more):
    """The exit code, and for each field and API the four results, or one if they agree."""
    done, table = doctor(url, port, "--json", *options, **more), {}
    for each in json.loads(done.stdout)["results"]:
        if each["result"] != "not_served":
            table.setdefault((each["field"], each["api"]), []).append(each["result"])
    return done.returncode, {key: results[0] if len(set(results)) == 1 else results for key, results in table.items()}


@pytest.mark.parametrize(
    ("name", "api"),
    [
        ("fastapi_proxy", "chat"),
        ("starlette_translator", "messages"),
    ],
)
def test_it_tells_a_bare_example_from_a_wrapped_one(servers, monkeypatch, name, api):
    front, port = servers[0], free_port()
    module = example(name, monkeypatch, UPSTREAM_URL=f"http://127.0.0.1:{port}/v1")
    rows = [(field, api) for field in ("extra_content", "reasoning_content", "reasoning_details")]
    for front.app, code, outcome in [(module.proxy, 1, "lost_to_client"), (module.app, 0, "kept")]:
        expected = dict.fromkeys(rows, outcome)
        if api == "chat":  # the translator cannot carry Mistral's list content, so it does not serve that
            expected["thinking_chunks", api] = ["kept", "lost_to_vendor"] * 2 if code else "kept"
        assert diagnose(f"{front.url}/v1/", port) == (code, expected)


def without_state(value):
    """`stripped`, for the APIs that it does not know too."""
    if isinstance(value, list):
        kept = (each for each in stripped(value) if not (isinstance(each, dict) and is_thought(each)))
        return [without_state(each) for each in kept]
    if not isinstance(value, dict):
        return value
    state = ("thinking",) if "role" in value else ("signature",)
    return {key: without_state(member) for key, member in stripped(value).items() if key not in state}


def is_thought(entry):
    return "reasoningContent" in entry or entry.get("type") == "thought"


def forwarding(port, change):
    async def proxy(scope, receive, send):
        body = change((await body_of(receive)).decode())
        async with httpx.AsyncClient(verify=False) as http:
            response = await http.post(
                f"http://127.0.0.1:{port}{scope['path']}", content=body, params=scope["query_string"].decode()
            )
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.headers.raw})
        await send({"type": "http.response.body", "body": response.content})

    return proxy


@pytest.mark.parametrize(
    ("change", "echoed"),
    [
        (str, "kept"),
        (lambda body: json.dumps(without_state(json.loads(body))), "lost_to_vendor"),
        (lambda body: body.replace("+//+", "AAAA"), "altered"),
        (lambda body: re.sub(r'\+//\+[^"]+', "skip_thought_signature_validator", body), "dummy"),
    ],
)
def test_it_names_each_kind_of_loss(servers, change, echoed):
    front, port = servers[0], free_port()
    front.app = forwarding(port, change)
    code, table = diagnose(front.url, port)
    assert (code, len(table)) == (1, 12)
    for key in [
        ("extra_content", "chat"),
        ("thoughtSignature", "gemini"),
        ("thinking", "messages"),
        ("encrypted_content", "responses"),
        ("thinking_chunks", "chat"),
        ("reasoningContent", "converse"),
        ("thinking", "invoke"),
        ("thinking", "ollama"),
        ("signature", "interactions"),
        ("thoughtSignature", "code-assist"),
    ]:
        assert table[key] == (echoed if echoed == "lost_to_vendor" else [echoed, "lost_to_vendor"] * 2)


def test_its_table_fits_80_columns_and_ends_in_advice(servers):
    front, port = servers[0], free_port()
    front.app = forwarding(port, str)
    lines = doctor(front.url, port).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert ["reasoning_content", "chat", "kept", "lost>vendor", "kept", "lost>vendor"] in [
        line.split() for line in lines
    ]
    assert any("ToolCallPassthroughMiddleware(app)" in line for line in lines)


def test_it_exits_with_2_and_the_cause_when_it_cannot_check(servers):
    async def refusing(scope, receive, send):
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body", "body": b'{"error": {"message": "Wrong key."}}'})

    front, taken = servers[0], servers[1].url.rpartition(":")[2]
    front.app = refusing
    for url, port, causes in [
        (f"http://127.0.0.1:{free_port()}", free_port(), ["Cannot reach the proxy"]),
        (front.url, free_port(), ["never reached the fake vendor", "HTTP 401 Wrong key."]),
        (front.url, taken, ["Cannot start the fake vendor"]),
        ("localhost:4000", free_port(), ["--url"]),
        ("http://127.0.0.1:99999", free_port(), ["--url"]),
    ]:
        done = doctor(url, port)
        assert done.returncode == 2 and all(cause in done.stderr for cause in causes)


def test_a_rate_limit_is_neither_a_loss_nor_a_pass_and_a_guardrails_call_is_ignored(servers):
    front, port = servers[0], free_port()
    proxy, budget = forwarding(port, str), [999]

    async def guarded(scope, receive, send):
        request = json.loads(await body_of(receive))
        budget[0] -= 1
        if budget[0] < 0 or scope["path"] != CHAT:
            await send({"type": "http.response.start", "status": 429 if scope["path"] == CHAT else 404})
            await send({"type": "http.response.body"})
            return
        await proxy(scope, receiver(request), send)
        await proxy(scope, receiver(chat(request["messages"][0])), lambda _: anyio.lowlevel.checkpoint())

    front.app = wrap(guarded)
    assert diagnose(front.url, port)[0] == 0
    budget[0] = 4
    code, table = diagnose(front.url, port)
    assert (code, table["extra_content", "chat"]) == (2, ["kept", "failed"])


class Router:
    """Serves Chat Completions from the doctor's fake, and falls back to a vendor that charges if that fails."""

    def __init__(self, port, prepare=lambda request: (CHAT, request), paid=None):
        self.base, self.prepare, self.paid = f"http://127.0.0.1:{port}", prepare, paid or FakeVendor(refuses=False)
        self.accepts = lambda response: response.is_success

    async def __call__(self, scope, receive, send):
        request = json.loads(await body_of(receive))
        if scope["path"] != CHAT:
            await send_json(send, 404, {})
            return
        path, body = self.prepare(request)
        async with httpx.AsyncClient(base_url=self.base, verify=False) as http:
            is_up = (await http.get("/v1/models")).is_success
            response = await http.post(path, json=body)
        if not (is_up and self.accepts(response)):
            await self.paid(scope, receiver(request), send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": response.headers.raw})
        await send({"type": "http.response.body", "body": response.content})


def test_finding_a_loss_sets_off_no_fallback(servers):
    front, port = servers[0], free_port()
    router = front.app = Router(port, lambda request: (CHAT, stripped(request)))
    code, table = diagnose(front.url, port)
    assert (code, table["extra_content", "chat"], router.paid.requests) == (1, "lost_to_vendor", [])


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda request: ("/v2/chat", request), "'/v2/chat', which the fake vendor does not serve"),
        (lambda request: (CHAT, request | {"messages": 7}), "that the fake vendor cannot read"),
    ],
)
def test_a_request_that_the_fake_cannot_serve_is_named_and_sets_off_no_fallback(servers, prepare, cause):
    front, port = servers[0], free_port()
    router = front.app = Router(port, prepare)
    done = doctor(front.url, port, "--json")
    assert (done.returncode, cause in json.loads(done.stdout)["error"], router.paid.requests) == (2, True, [])


def test_a_second_turn_that_the_fake_cannot_read_fails_the_loop_and_sets_off_no_fallback(servers):
    front, port = servers[0], free_port()
    router = front.app = Router(
        port, lambda request: (CHAT, request | ({"messages": 7} if request["messages"][1:] else {}))
    )
    done = doctor(front.url, port, "--json")
    assert (done.returncode, "cannot read" in json.loads(done.stdout)["error"], router.paid.requests) == (2, True, [])


@pytest.mark.parametrize("script", [None, lambda *_: Say("It rains.")], ids=["a call", "text"])
@pytest.mark.parametrize("good_answers", [0, 1, 7])
def test_it_stops_at_the_first_answer_from_another_vendor(servers, script, good_answers):
    front, port, answers = servers[0], free_port(), itertools.count()
    router = front.app = Router(port, paid=FakeVendor(refuses=False, script=script))
    router.accepts = lambda response: next(answers) < good_answers
    done = doctor(front.url, port, "--json")
    assert (done.returncode, len(router.paid.requests)) == (2, 1)
    assert "did not come from the fake vendor" in json.loads(done.stdout)["error"]


def test_a_model_that_points_at_another_vendor_gets_one_call(servers):
    paid = servers[0].app = FakeVendor()
    done = doctor(servers[0].url, free_port())
    assert (done.returncode, len(paid.requests), done.stderr.count("Stopped")) == (2, 1, 1)


def test_a_reply_with_only_the_fakes_thought_is_not_taken_for_another_vendors(servers):
    """LiteLLM gives such replies on Interactions."""
    front, port = servers[0], free_port()
    router = Router(port)

    async def proxy(scope, receive, send):
        if scope["path"] != "/v1/messages":
            await router(scope, receive, send)
            return
        async with httpx.AsyncClient(verify=False) as http:
            reply = await http.post(
                router.base + scope["path"], json=json.loads(await body_of(receive)) | {"stream": False}
            )
        await send_json(send, 200, {"content": [{"type": "text", "text": reply.json()["content"][0]["thinking"]}]})

    front.app = proxy
    code, table = diagnose(front.url, port)
    assert (code, {api for _, api in table}) == (1, {"chat"})


def test_a_loss_on_one_step_counts_although_the_next_is_whole(servers):
    front, port = servers[0], free_port()
    front.app = Router(port, lambda request: (CHAT, stripped(request) if len(request["messages"]) == 3 else request))
    assert diagnose(front.url, port)[1]["extra_content", "chat"] == "lost_to_vendor"


def test_a_crash_on_one_api_does_not_fail_the_next(servers):
    front, port = servers[0], free_port()
    proxy = forwarding(port, str)

    async def crashing(scope, receive, send):
        if scope["path"] != "/v1/responses":
            await send_json(send, 500, {})
            await anyio.sleep(0.05)
            raise RuntimeError("uvicorn now closes the connection, and no header has said so")
        await proxy(scope, receive, send)

    front.app = crashing
    assert diagnose(front.url, port) == (1, {("encrypted_content", "responses"): ["kept", "lost_to_vendor"] * 2})


def test_the_demo_fails_bare_and_finishes_wrapped():
    done = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True)
    bare, wrapped = done.stdout.split("wrapped")
    assert (done.returncode, "400 Function call is missing" in bare, "2 of 2" in wrapped) == (0, True, True)
