"""Tenants that are named without code, and the secret that joins their keys."""

import base64
import json
import logging
from functools import partial

import httpx
import pytest

from asgi_toolcall_passthrough import MemoryStore
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from . import stored_kinds
from .support import Forwarder, Rig, wrap
from .test_format import opened

pytestmark = pytest.mark.anyio
SECRET, OTHER_SECRET = "hunter2-" * 4, "swordfish" * 4


def jwt(claims, signature="c2ln"):
    parts = [base64.urlsafe_b64encode(json.dumps(each).encode()).rstrip(b"=") for each in ({"alg": "RS256"}, claims)]
    return f"{b'.'.join(parts).decode()}.{signature}"


def bearer(**claims):
    return {"authorization": f"Bearer {jwt(claims)}"}


async def is_restored(first, second, store=None):
    """Takes one step as each, in two middlewares on one store. Each is its options, with the request's `headers`."""
    vendor, conversation, store = FakeVendor(steps=9), Conversation(None), store or MemoryStore()
    for options in map(dict, (first, second)):
        headers = options.pop("headers", None)
        app = wrap(Forwarder(vendor), store=store, recover=False, **options)
        conversation.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://p", headers=headers)
        await conversation.step()
    (verdict,) = vendor.verdicts
    return verdict is Verdict.KEPT


KEY_1, KEY_2 = {"x-api-key": "one"}, {"x-api-key": "two"}
ANN = bearer(iss="https://id.test", sub="ann", exp=1)
SAME = {
    "a header, under two keys": ("header:x-user", {"x-user": "ann"} | KEY_1, {"x-user": "ann"} | KEY_2),
    "an untidy rule": (" Header : X-User\n", {"x-user": "ann"} | KEY_1, {"X-USER": " ann "} | KEY_2),
    "no header, and one key": ("header:x-user", KEY_1, KEY_1),
    "a renewed token": ("jwt", ANN, bearer(iss="https://id.test", sub="ann", exp=2)),
    "an untidy scheme": ("JWT", ANN, {"authorization": ANN["authorization"].replace("Bearer ", "bearer   ") + "x"}),
    "a numbered subject, and no issuer": ("jwt", bearer(sub=0, exp=1), bearer(sub=0, exp=2)),
    "a token in a named header": ("jwt:X-Id", {"x-id": jwt({"sub": "a"})} | KEY_1, {"x-id": jwt({"sub": "a"})} | KEY_2),
    "one key that is no token": ("jwt", {"authorization": "Bearer a.b.c"}, {"authorization": "Bearer a.b.c"}),
    "one token whose claims are a list": ("jwt", {"authorization": jwt([1])}, {"authorization": jwt([1])}),
    "a pool of keys": ("fixed:team", KEY_1, KEY_2),
}
APART = {
    "two keys": ("credential", KEY_1, KEY_2),
    "two users of one key": ("header:x-user", {"x-user": "ann"} | KEY_1, {"x-user": "bob"} | KEY_1),
    "no header, and two keys": ("header:x-user", KEY_1, KEY_2),
    "a client's header before the gateway's": ("header:x-user", {"x-user": "ann"}, [("x-user", "ann"), ("x-user", "bob")]),
    "a key that spells a name": ("header:x-user", {"x-user": "ann"}, {"x-api-key": "ann"}),
    "two subjects": ("jwt", ANN, bearer(iss="https://id.test", sub="bob")),
    "two issuers": ("jwt", ANN, bearer(iss="https://other.test", sub="ann")),
    "claims that join to the same text": ("jwt", bearer(iss="a#b", sub="c"), bearer(iss="a", sub="b#c")),
    "two tokens with no subject": ("jwt", bearer(iss="a", exp=1), bearer(iss="a", exp=2)),
    "two tokens with a null subject": ("jwt", bearer(sub=None, exp=1), bearer(sub=None, exp=2)),
    "two keys that are no tokens": ("jwt", {"authorization": "Bearer sk-1"}, {"authorization": "Bearer sk-2"}),
    "a token with no signature": ("jwt", bearer(sub="ann"), {"authorization": jwt({"sub": "ann"}, signature="")}),
    "a token in another header": ("jwt", ANN, {"x-api-key": ANN["authorization"]}),
    "a second token": ("jwt", ANN, [*ANN.items(), *bearer(sub="bob").items()]),
}  # fmt: skip


@pytest.mark.parametrize("case", SAME | APART)
async def test_requests_share_records_only_within_a_tenant(case):
    tenant, *headers = (SAME | APART)[case]
    assert await is_restored(*({"tenant": tenant, "headers": each} for each in headers)) == (case in SAME)


@pytest.mark.parametrize(
    ("rule", "name"), [("header:x-user", "ann"), ("jwt", "https://id.test#ann"), ("fixed: Our team", "Our team")]
)
async def test_a_rule_finds_the_records_of_a_function_that_gave_the_same_name(rule, name):
    assert await is_restored({"tenant": lambda _: name}, {"tenant": rule, "headers": ANN | {"x-user": "ann"}})


@pytest.mark.parametrize("rule", ["", "x-user", "header", "header:", "header:x user", "fixed:", "credential:x"])
def test_a_bad_rule_is_told_the_good_ones(rule):
    with pytest.raises(ValueError, match=r"^tenant must be credential, header:NAME, jwt, jwt:HEADER or fixed:NAME$"):
        wrap(FakeVendor(), tenant=rule)


@pytest.mark.parametrize("tenant", ["credential", "fixed:team"])
@pytest.mark.parametrize(
    ("written", "read", "opens"),
    [
        (SECRET, SECRET, True),
        (SECRET, f" {SECRET}\r\n", True),
        (SECRET, OTHER_SECRET, False),
        (SECRET, None, False),
        (None, SECRET, False),
    ],
)
async def test_records_open_only_under_their_secret(tenant, written, read, opens):
    assert (
        await is_restored(*({"tenant": tenant, "secret": each, "headers": KEY_1} for each in (written, read))) == opens
    )


async def test_records_from_before_there_were_secrets_open_only_without_one(tmp_path, monkeypatch):
    store, scenario = opened(tmp_path, "format_2_kinds.sql"), next(iter(stored_kinds.SCENARIOS.values()))
    await scenario.check(store)
    monkeypatch.setattr(stored_kinds, "Rig", partial(Rig, secret=SECRET))
    with pytest.raises((AssertionError, KeyError)):
        await scenario.check(store)


async def test_the_secret_is_in_no_log_event_store_or_error(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    events = []
    options = {"secret": SECRET, "on_event": events.append}
    assert await is_restored(options, options, f"sqlite:///{tmp_path}/records.db")
    with pytest.raises(ValueError, match=r"^secret must be") as raised:
        wrap(FakeVendor(), secret="hunter2")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("records.db*"))
    assert "restored" in caplog.text and stored
    assert "hunter2" not in f"{caplog.text} {events} {stored} {raised.value} {wrap(FakeVendor(), secret=SECRET)!r}"
