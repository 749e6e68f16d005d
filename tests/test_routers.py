"""Routers that move a conversation between hosts, between families, and between calls that a tap sees and does not."""

import contextlib
import json
import random

import httpx
import pytest

from asgi_toolcall_passthrough import MemoryStore
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .blocks import claude, message, thinking, tool_use
from .support import (
    CHAT,
    GEMINI,
    MESSAGES,
    Forwarder,
    answering,
    assistant,
    body_of,
    call,
    chat,
    completion,
    http_for,
    receiver,
    result,
    sig,
    stripped,
    stripped_reply,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
MODELS = {"chat": "deepseek-v4", "messages": "claude-opus-5", "responses": "gpt-5", "gemini": "gemini-3-pro"}
THOUGHT = "A thought for its own vendor alone."


class Router:
    route = None

    async def __call__(self, scope, receive, send):
        await self.route(scope, receive, send)


def tapped(reply, **options):
    """A route whose `sent` has what its vendor got."""

    def vendor(request):
        route.sent.append(json.loads(request.content))
        return httpx.Response(200, json=reply)

    route = Forwarder(httpx.MockTransport(vendor), **options)
    route.sent = []
    return route


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("habit", ["drops", "renames"])
@pytest.mark.parametrize("api", MODELS)
@pytest.mark.parametrize("seed", range(3))
async def test_a_conversation_moves_freely_between_hosts_and_untapped_routes(seed, api, habit, streamed):
    rng, vendor, router, store = random.Random(seed), FakeVendor("reasoning_content", steps=8), Router(), MemoryStore()
    routes = [vendor, Forwarder(vendor, "east.test"), Forwarder(vendor, "west.test", on_request=stripped)]
    workers = [http_for(wrap(router, store=store, recover=False)) for _ in range(2)]
    conversation = Conversation(None, api, model=MODELS[api], stream=streamed, habit=habit)
    while not conversation.is_finished:
        router.route, conversation.http = rng.choice(routes), rng.choice(workers)
        assert await conversation.step()
    assert (vendor.verdicts, len(vendor.requests)) == ([Verdict.KEPT] * 8, 9)


@pytest.mark.parametrize(
    "earlier", [[], [None], [None, stripped_reply]], ids=["first reply", "after relaying", "after hiding"]
)
async def test_a_route_that_no_tap_sees_gets_nothing_that_the_client_was_not_shown(earlier):
    router, turn = Router(), assistant(call(), reasoning_content=THOUGHT)
    http = http_for(wrap(router))
    for number, on_reply in enumerate(earlier):
        router.route = tapped(completion(assistant(content="Hi.", reasoning_content="Hm.")), on_reply=on_reply)
        await http.post(CHAT, json=chat(user(str(number))))
    router.route = tapped(completion(turn), on_reply=stripped_reply)
    await http.post(CHAT, json=chat(user()))
    router.route = untapped = answering(completion(assistant(content="Done.")))
    await http.post(CHAT, json=chat(user(), assistant(call()), result()))
    assert untapped.got == [chat(user(), assistant(call()), result())]


def thought_of(request):
    return "".join(block.get("thinking", "") for block in request["messages"][1]["content"])


TRANSLATIONS = {
    "the same API": (MESSAGES, lambda request: request | {"model": "deepseek-v4"}),
    "a field": (CHAT, lambda r: chat(user(), assistant(call(tool_use(1)["id"], arguments='{"n":1}'), reasoning_content=thought_of(r), thinking_blocks=r["messages"][1]["content"][:-1]), result("ok"), model="deepseek-v4")),
    "text": (CHAT, lambda r: chat(user(), assistant(call("call_0", arguments='{"n":1}'), content=f"<think>{thought_of(r)}</think>"), result("ok"), model="qwen")),
    "a thought part": (GEMINI, lambda r: {"contents": [{"role": "user", "parts": [{"text": "?"}]}, {"role": "model", "parts": [{"text": thought_of(r), "thought": True, "thoughtSignature": sig(1)}, {"functionCall": {"name": "weather", "args": {"n": 1}}}]}]}),
}  # fmt: skip


@pytest.mark.parametrize("first_is_tapped", [False, True])
@pytest.mark.parametrize("form", TRANSLATIONS)
async def test_what_edge_1_restored_does_not_follow_a_fallback_to_another_family(form, first_is_tapped):
    router, reply = Router(), message([thinking(1, THOUGHT), tool_use(1)])
    http = http_for(wrap(router))
    router.route = tapped(reply) if first_is_tapped else answering(reply)
    await http.post(MESSAGES, json=claude())
    router.route = other = tapped({}, host="other.test", on_request=TRANSLATIONS[form][1])
    other.path = TRANSLATIONS[form][0]
    await http.post(MESSAGES, json=claude([tool_use(1)]))
    assert THOUGHT.encode() in other.received[0], "the proxy must have had it, or this test shows nothing"
    assert THOUGHT not in str(other.sent) and sig(1) not in str(other.sent) and "weather" in str(other.sent)


async def test_reasoning_that_the_client_itself_sent_is_not_taken_out():
    router, turn = Router(), assistant(call(), reasoning_content=THOUGHT)
    http = http_for(wrap(router))
    router.route = answering(completion(turn))
    await http.post(CHAT, json=chat(user(), model="deepseek-v4"))
    router.route = tapped({}, on_request=lambda request: request | {"model": "kimi-k3"})
    await http.post(CHAT, json=chat(user(), turn, result(), model="deepseek-v4"))
    assert router.route.sent[0]["messages"][1] == turn


@pytest.mark.parametrize(("named", "is_given"), [("claude-opus-5", True), ("smart", True), ("deepseek-v4", False)])
async def test_under_an_alias_the_reply_tells_whose_thinking_it_is(named, is_given):
    router, blocks = Router(), [thinking(1), tool_use(1)]
    http = http_for(wrap(router))
    router.route = answering(message(blocks) | {"model": named})
    await http.post(MESSAGES, json=claude() | {"model": "smart"})
    router.route = tapped({}, on_request=lambda request: request | {"model": "claude-opus-5"})
    await http.post(MESSAGES, json=claude([tool_use(1)]) | {"model": "smart"})
    assert router.route.sent == [claude(blocks if is_given else blocks[1:])]


def typed_proxy(vendor, status):
    """It passes replies on as they are, and takes no reasoning in a request."""
    forwarder = Forwarder(vendor)

    async def app(scope, receive, send):
        body = await body_of(receive)
        app.calls += 1
        if json.loads(body) == stripped(json.loads(body)):
            await forwarder(scope, receiver(json.loads(body)), send)
        elif status:
            await answering({"detail": "Input tag does not match any of the expected tags"}, status)(scope, None, send)
        else:
            raise KeyError("thinking")

    app.calls = 0
    return app


@pytest.mark.parametrize("habit", ["echoes", "drops"])
@pytest.mark.parametrize("api", MODELS)
async def test_a_typed_proxy_that_refuses_what_it_returned_still_gives_the_vendor_all_of_it(api, habit):
    vendor = FakeVendor("reasoning_content", steps=5)
    proxy = typed_proxy(vendor, 422)
    assert await Conversation(http_for(wrap(proxy)), api, habit=habit).run()
    assert (vendor.verdicts, len(vendor.requests)) == ([Verdict.KEPT] * 5, 6)
    assert habit == "echoes" or proxy.calls == 7


async def test_a_proxy_that_crashes_on_what_edge_1_restored_works_on_the_clients_retry():
    vendor = FakeVendor("reasoning_content", steps=4)
    conversation = Conversation(http_for(wrap(typed_proxy(vendor, None))))
    assert await conversation.step()
    with pytest.raises(KeyError):
        await conversation.step()
    assert await conversation.run()
    assert vendor.verdicts == [Verdict.KEPT] * 4


@pytest.mark.parametrize(
    ("first", "second", "is_given"),
    [
        ("databricks-claude-sonnet-4-5", "databricks-gpt-oss-120b", False),
        ("us.anthropic.claude-opus-5", "us.amazon.nova-pro", False),
        ("us.amazon.nova-pro", "us.writer.palmyra-x5", False),
        ("prod-claude", "prod-deepseek", False),
        ("claude-opus-5", "global.anthropic.claude-opus-5-v1:0", True),
        ("claude-opus-5", "databricks-claude-opus-5", True),
    ],
)
async def test_what_a_host_puts_before_a_models_name_is_not_its_family(first, second, is_given):
    router, blocks = Router(), [thinking(1), tool_use(1)]
    http = http_for(wrap(router))
    router.route = tapped(message(blocks))
    await http.post(MESSAGES, json=claude() | {"model": first})
    router.route = tapped({}, host="other.test")
    await http.post(MESSAGES, json=claude(blocks[1:]) | {"model": second})
    assert router.route.sent[0]["messages"][1]["content"] == blocks[not is_given :]


RETELLINGS = {
    "trimmed": lambda r: [user(), assistant(call(arguments='{"n":1}'), reasoning_content=thought_of(r).strip())],
    "as JSON": lambda r: [user(), assistant(call(arguments='{"n":1}'), content=json.dumps(r["messages"][1]))],
    "in one prompt": lambda r: [user(f"Assistant: {thought_of(r)}")],
}


@pytest.mark.parametrize("form", RETELLINGS)
async def test_thinking_that_a_translator_retells_does_not_follow_a_fallback(form):
    router = Router()
    http = http_for(wrap(router))
    router.route = tapped(message([thinking(1, f'"{THOUGHT}"\nÉt voilà.\n'), tool_use(1)]))
    await http.post(MESSAGES, json=claude())
    router.route = other = tapped({}, host="other.test", on_request=lambda r: chat(*RETELLINGS[form](r), model="qwen"))
    other.path = CHAT
    await http.post(MESSAGES, json=claude([tool_use(1)]))
    assert THOUGHT.encode() in other.received[0] and THOUGHT not in str(other.sent)


@pytest.mark.parametrize("failure", ["raises after its 200", "sends an error event", "401"])
async def test_the_clients_retry_works_after_a_failure_that_edge_1_cannot_retry(failure):
    reply = message([thinking(1), tool_use(1)])
    route, got = answering(reply) if failure == "401" else tapped(reply), []

    async def proxy(scope, receive, send):
        got.append(body := await body_of(receive))
        if b'"signature"' not in body:
            await route(scope, receiver(json.loads(body)), send)
            return
        await send({"type": "http.response.start", "status": 401 if failure == "401" else 200})
        if failure == "raises after its 200":
            raise KeyError("thinking")
        words = b"The encrypted content could not be verified." if failure == "401" else b"No such block."
        await send({"type": "http.response.body", "body": b'data: {"error": {"message": "%s"}}\n\n' % words})

    http = http_for(wrap(proxy))
    await http.post(MESSAGES, json=claude())
    with contextlib.suppress(KeyError):
        await http.post(MESSAGES, json=claude([tool_use(1)]))
    assert (await http.post(MESSAGES, json=claude([tool_use(1)]))).json()["content"][0] == thinking(1)
    assert [b'"signature"' in body for body in got] == [False, True, False]


@pytest.mark.parametrize(("prompt", "is_given"), [("Be kind. Call me Ann.", True), ("Call me [NAME].", False)])
async def test_an_untapped_turn_goes_to_a_tapped_call_whose_system_prompt_only_grew(prompt, is_given):
    router, blocks = Router(), [thinking(1), tool_use(1)]
    http = http_for(wrap(router))
    router.route = answering(message(blocks))
    await http.post(MESSAGES, json=claude(system="Call me Ann."))
    router.route = tapped({}, on_request=lambda request: request | {"system": prompt})
    await http.post(MESSAGES, json=claude(blocks[1:], system="Call me Ann."))
    assert router.route.sent[0] == claude(blocks[not is_given :], system=prompt)
