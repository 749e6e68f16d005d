"""Real SDKs and a real server. Each loop is shown to fail through the bare proxy."""

import pytest

from asgi_toolcall_passthrough import MemoryStore
from asgi_toolcall_passthrough.testing import FakeVendor, Verdict

from .proxies import APIS, Translator, chat_gateway, example
from .sdk_loops import API_ERRORS, LOOPS, chat_loop, responses_loop
from .support import TAG, Forwarder, http_for, stripped, wrap


def assert_cured(servers, vendor, bare, loop, wrapped=None):
    front, back = servers
    front.app, back.app = bare, vendor
    with pytest.raises((*API_ERRORS, TypeError)) as raised:
        loop(front.url)
    # The OpenAI SDK's stream helper fails even sooner, on Gemini's deltas with no index.
    assert vendor.verdicts == ([] if raised.type is TypeError else [Verdict.MISSING])
    front.app, before = wrapped or wrap(bare), len(vendor.requests)
    assert loop(front.url).startswith("It is sunny")
    assert vendor.verdicts == [Verdict.KEPT] * 3
    assert len(vendor.requests) - before == 4


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("echoes", [False, True])
@pytest.mark.parametrize("loses", ["request", "reply", "replay", "forbids"])
def test_a_parallel_chat_loop_survives_each_loss_site(servers, loses, echoes, streamed):
    vendor, gateway = FakeVendor(steps=3, parallel=2, ids="short"), chat_gateway(servers[1].url, loses)
    assert_cured(servers, vendor, gateway, lambda url: chat_loop(url, streamed, echoes))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["messages", "responses", "gemini"])
def test_each_sdk_finishes_through_a_lossy_proxy(servers, api, streamed):
    vendor = FakeVendor(steps=3, parallel=2, ids="empty" if api == "gemini" else "long")
    assert_cured(servers, vendor, Forwarder(vendor, on_request=stripped), lambda url: LOOPS[api](url, streamed))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client_api", APIS)
@pytest.mark.parametrize(
    ("vendor_api", "field"),
    [(name, field) for name, api in APIS.items() for field in api.fields],
)
def test_any_sdk_finishes_over_any_vendor_through_a_translator(servers, vendor_api, field, client_api, streamed):
    vendor = FakeVendor(field, steps=3, parallel=2)
    translator = Translator(client_api, vendor_api, http_for(vendor))
    assert_cured(servers, vendor, translator, lambda url: LOOPS[client_api](url, streamed))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize("api", LOOPS)
def test_each_sdk_finishes_on_tagged_ids_and_the_vendor_sees_no_tag(servers, api, is_emptied, streamed):
    vendor = FakeVendor(steps=3, parallel=2, ids="empty" if api == "gemini" else "positional", accepts_dummies=True)
    proxy, store = Forwarder(vendor, on_request=stripped), MemoryStore()

    async def app(scope, receive, send):
        if is_emptied and len(proxy.received) == 2:
            store.purge()
        await wrap(proxy, store=store)(scope, receive, send)

    servers[0].app = app
    assert LOOPS[api](servers[0].url, streamed).startswith("It is sunny")
    assert len(set(TAG.findall(proxy.received[-1].decode()))) == 6
    assert not any(TAG.search(each.body.decode()) for each in vendor.requests)
    assert vendor.verdicts.count(Verdict.KEPT) == 3 or is_emptied


def test_a_proxy_that_keeps_the_history_itself_is_repaired(servers):
    vendor = FakeVendor(steps=3)
    assert_cured(
        servers, vendor, Translator("responses", "chat", http_for(vendor)), lambda url: responses_loop(url, False, True)
    )


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("name", "api"), [("fastapi_proxy", "chat"), ("starlette_translator", "messages")])
def test_the_examples_finish_a_loop(servers, monkeypatch, name, api, streamed):
    module = example(name, monkeypatch, UPSTREAM_URL=f"{servers[1].url}/v1", UPSTREAM_API_KEY="vendor-key")
    vendor = FakeVendor("reasoning_content", steps=3, parallel=2)
    assert_cured(servers, vendor, module.proxy, lambda url: LOOPS[api](url, streamed), module.app)
    assert vendor.requests[-1].headers["authorization"] == "Bearer vendor-key"
    vendor.field = "extra_content"
    assert LOOPS[api](servers[0].url, streamed).startswith("It is sunny")
