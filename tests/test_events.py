"""What a running deployment says about itself."""

import logging
import re

import pytest

from asgi_toolcall_passthrough.testing import Conversation, FakeVendor

from .support import (
    CHAT,
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    chunked,
    completion,
    error,
    google,
    http_for,
    result,
    sig,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("field", ["extra_content", "reasoning_content"])
async def test_the_header_has_the_counts_the_log_is_quiet_and_no_event_holds_a_value(field, caplog):
    caplog.set_level(logging.DEBUG, "asgi_toolcall_passthrough")
    vendor, events = FakeVendor(field), []
    conversation = Conversation(http_for(wrap(Forwarder(vendor), on_event=events.append), "sk-credential"))
    assert await conversation.run()
    headers = [response.headers.get("x-toolcall-passthrough") for response in conversation.responses]
    assert headers == [None, "restored=1", "restored=2"]
    assert [(event.kind, event.count, event.dialect) for event in events[:2]] == [
        ("recorded", 1, "openai-chat"),
        ("restored", 1, "openai-chat"),
    ]
    assert {record.levelno for record in caplog.records if record.name == "asgi_toolcall_passthrough"} == {
        logging.DEBUG
    }
    for secret in ("sk-credential", *(each.secret[:16] for each in vendor.requests)):
        assert secret not in caplog.text + repr(events)


async def test_a_refusal_names_the_origin_that_kept_us_from_restoring_and_does_not_quote_the_vendor(caplog):
    rig = Rig(recover=False)
    await rig.post(chat(user()), completion(assistant(call(extra_content=google(1)))))
    rig.proxy.host = "vertex.test"
    await rig.post(chat(user(), assistant(call()), result()), error(f"Corrupted thought signature. {sig(1)}"))
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "vertex.test:443" in line and "issued by vendor.test:443" in line and sig(1) not in line


async def test_observing_says_so_in_the_header_and_refuses_no_large_request():
    rig, body = Rig(observe=True, max_body_bytes=500), b" " * 501
    response = await rig.post(chat(user(), assistant(call()), result()))
    assert response.headers["x-toolcall-passthrough"] == "observe, not_found=1"
    for content in (body, chunked([body[:499], body[499:]]), chunked([body, b""])):
        assert (await http_for(rig.app).post(CHAT, content=content)).status_code == 200
        assert rig.sent[-1] == body


async def test_a_clients_path_and_model_name_cannot_leak_into_or_forge_a_log_line(caplog):
    request = chat(user(), assistant(call()), result(), model="m\nERROR forged")
    await http_for(wrap(FakeVendor(), recover=False)).post(f"/sk-in-the-path{CHAT}", json=request)
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert line.startswith("refused") and "\n" not in line and "sk-in-the-path" not in line


@pytest.mark.parametrize(
    "headers, expected",
    [
        ({"X-Request-ID": "req-4711"}, "req-4711"),
        ({"x-client-request-id": "a.b/c"}, "a.b/c"),
        ({"x-request-id": "two words) ERROR"}, "[0-9a-f]{16}"),
        ({"x-request-id": "a" * 200}, "[0-9a-f]{16}"),
        ({}, "[0-9a-f]{16}"),
    ],
)
async def test_events_and_the_response_share_a_request_id_which_is_the_clients_if_it_is_plain(headers, expected):
    events = []
    proxy = Forwarder(FakeVendor(), on_request=lambda request: request | {"model": "gemini-3-pro"})
    http = http_for(wrap(proxy, on_event=events.append))
    response = await http.post(CHAT, json=chat(user(), model="smart", stream=True), headers=headers)
    request_id = response.headers["x-toolcall-passthrough-request-id"]
    assert re.fullmatch(expected, request_id)
    assert [(each.request_id, each.model, each.host) for each in events] == [
        (request_id, "gemini-3-pro", "vendor.test:443")
    ]
    assert "x-toolcall-passthrough-request-id" not in (await http.post("/v1/messages", json={"text": "Hi"})).headers


async def test_a_tenants_label_is_stable_and_does_not_show_its_name():
    events = []
    app = wrap(
        Forwarder(FakeVendor()), on_event=events.append, tenant=lambda scope: dict(scope["headers"])[b"authorization"]
    )
    for key in ("ann", "bob", "ann"):
        await http_for(app, key).post(CHAT, json=chat(user()))
    ann, bob, ann_again = (event.tenant for event in events)
    assert ann == ann_again != bob and re.fullmatch("[0-9a-f]{8}", ann)
