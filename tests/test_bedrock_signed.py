"""Real AWS and Anthropic SDKs call a Bedrock that checks their signatures. Each loop is shown to fail bare."""

import json
import logging
import os
import threading
import time
from collections import Counter

import aiobotocore.session
import anthropic
import anyio
import boto3
import botocore.auth
import botocore.crt.auth
import httpx
import httpx2
import pytest
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from asgi_toolcall_passthrough import EventKind, MemoryStore
from asgi_toolcall_passthrough.asgi import replay, send_json
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict
from asgi_toolcall_passthrough.testing.vendor_apis import ChatApi, Spoken

from .sdk_loops import SCHEMA
from .sigv4 import LASTING, REGION, TEMPORARY, RequireSigV4, authorization
from .support import Lenient, body_of, http_for, wrap

pytestmark = pytest.mark.anyio
MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abcdef123456"
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
SIGNERS = {"botocore": botocore.auth.SigV4Auth, "crt": botocore.crt.auth.CrtSigV4Auth}
BOTO3, AIOBOTOCORE = boto3.Session(), aiobotocore.session.get_session()
buffered_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


def converse_request(turns):
    messages = [{"role": "user", "content": [{"text": "Weather?"}]}]
    for ((call_id, name, arguments),) in (turn.calls for turn in turns):
        call = {"toolUse": {"toolUseId": call_id, "name": name, "input": json.loads(arguments)}}
        result = {"toolResult": {"toolUseId": call_id, "content": [{"text": "sunny"}]}}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"toolSpec": {"name": "get_weather", "inputSchema": {"json": SCHEMA}}}]
    return {"messages": messages, "toolConfig": {"tools": tools}, "additionalModelRequestFields": THINKING}


def messages_request(turns):
    messages = [{"role": "user", "content": "Weather?"}]
    for ((call_id, name, arguments),) in (turn.calls for turn in turns):
        call = {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "sunny"}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "get_weather", "input_schema": SCHEMA}]
    return {"messages": messages, "tools": tools, "max_tokens": 4096, **THINKING}


def invoke_body(turns):
    return json.dumps({"anthropic_version": "bedrock-2023-05-31", **messages_request(turns)}).encode()


def turn_in(events):
    """The text or the one call, without the thinking. In Converse or Messages; a buffered reply is one event."""
    parts = []
    for event in events:
        event = json.loads(event["chunk"]["bytes"]) if "chunk" in event else event
        event = event.get("contentBlockStart") or event.get("contentBlockDelta") or event
        parts += event.get("output", {"message": event})["message"].get("content", ())
        parts += [event[key] for key in ("content_block", "start", "delta") if key in event]
    parts = [part.get("toolUse", part) for part in parts]
    fragments = [part.get("partial_json") or part.get("input") for part in parts]
    arguments = "".join(each for each in fragments if isinstance(each, str))
    calls = [
        (part.get("id") or part["toolUseId"], part["name"], arguments or json.dumps(part["input"]))
        for part in parts
        if "name" in part
    ]
    return Spoken("".join(part.get("text", "") for part in parts), calls)


def botocore_options(url, keys):
    return {
        "service_name": "bedrock-runtime",
        "endpoint_url": url,
        "region_name": REGION,
        "aws_access_key_id": keys.access,
        "aws_secret_access_key": keys.secret,
        "aws_session_token": keys.token,
        "config": Config(retries={"total_max_attempts": 1}, read_timeout=20),
    }


class Gateway:
    """Chat Completions over Bedrock. Like AWS's own gateway, it keeps no thinking block in either direction.

    `caller` names the method that calls upstream. `signed` has each body and `Authorization` as the SDK made them.
    """

    def __init__(self, url, caller, model=MODEL, keys=TEMPORARY):
        self.url, self.call, self.model, self.keys = url, getattr(self, caller), model, keys
        self.signed, self.events_read = [], threading.Semaphore(0)

    async def __call__(self, scope, receive, send):
        request, chat = json.loads(await body_of(receive)), ChatApi()
        try:
            turn = turn_in(await self.call(list(chat.turns(request)), request["stream"]))
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            await send_json(send, status, {"error": {"message": error.response["Error"]["Message"]}})
        except (anthropic.APIStatusError, httpx.HTTPStatusError) as error:
            await send_json(send, error.response.status_code, {"error": error.response.json()})
        else:
            body = "".join(chat.frames(turn, "m")) if request["stream"] else json.dumps(chat.whole(turn, "m"))
            kind = b"text/event-stream" if request["stream"] else b"application/json"
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
            await send({"type": "http.response.body", "body": body.encode()})

    def _note(self, body, header):
        self.signed.append((body, header.decode() if isinstance(header, bytes) else header))

    def _operation(self, client, api, turns, streamed):
        client.meta.events.register(
            "before-send", lambda request, **_: self._note(request.body, request.headers["Authorization"])
        )
        if api == "converse":
            method = client.converse_stream if streamed else client.converse
            return method(modelId=self.model, **converse_request(turns))
        method = client.invoke_model_with_response_stream if streamed else client.invoke_model
        return method(modelId=self.model, body=invoke_body(turns))

    def _boto3(self, api, turns, streamed):
        client, events = BOTO3.client(**botocore_options(self.url, self.keys)), []
        try:
            reply = self._operation(client, api, turns, streamed)
            if not streamed:
                return [json.loads(reply["body"].read()) if "body" in reply else reply]
            for event in reply.get("stream") or reply["body"]:
                events.append(event)
                self.events_read.release()
            return events
        finally:
            client.close()

    async def _aiobotocore(self, api, turns, streamed):
        async with AIOBOTOCORE.create_client(**botocore_options(self.url, self.keys)) as client:
            reply = await self._operation(client, api, turns, streamed)
            if not streamed:
                return [json.loads(await reply["body"].read()) if "body" in reply else reply]
            return [event async for event in reply.get("stream") or reply["body"]]

    def _anthropic(self, sdk, http_class):
        note = self._note

        class Noting(http_class):
            def send(self, request, **options):
                note(request.content, request.headers["authorization"])
                return super().send(request, **options)

        keys = dict(zip(("aws_access_key", "aws_secret_key", "aws_session_token"), self.keys, strict=True))
        return sdk(base_url=self.url, aws_region=REGION, max_retries=0, http_client=Noting(verify=False), **keys)

    def _sync_anthropic(self, sdk, turns, streamed):
        with self._anthropic(sdk, httpx2.Client) as client:
            reply = client.messages.create(model=self.model, stream=streamed, **messages_request(turns))
            return [event.to_dict() for event in (reply if streamed else [reply])]

    async def boto3_converse(self, *request):
        return await anyio.to_thread.run_sync(self._boto3, "converse", *request)

    async def boto3_invoke(self, *request):
        return await anyio.to_thread.run_sync(self._boto3, "invoke", *request)

    async def aiobotocore_converse(self, *request):
        return await self._aiobotocore("converse", *request)

    async def aiobotocore_invoke(self, *request):
        return await self._aiobotocore("invoke", *request)

    async def anthropic(self, *request):
        return await anyio.to_thread.run_sync(self._sync_anthropic, anthropic.AnthropicBedrock, *request)

    async def mantle(self, *request):
        return await anyio.to_thread.run_sync(self._sync_anthropic, anthropic.AnthropicBedrockMantle, *request)

    async def async_anthropic(self, turns, streamed):
        async with self._anthropic(anthropic.AsyncAnthropicBedrock, httpx2.AsyncClient) as client:
            reply = await client.messages.create(model=self.model, stream=streamed, **messages_request(turns))
            return [event.to_dict() async for event in reply] if streamed else [reply.to_dict()]

    async def own_signer(self, turns, streamed):
        path, body = f"/model/{self.model}/invoke", invoke_body(turns)
        headers = {
            "host": self.url.removeprefix("http://"),
            "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
            "x-amz-security-token": self.keys.token,
        }
        headers["authorization"] = authorization(self.keys, "bedrock", path, headers, body)
        self._note(body, headers["authorization"])
        async with httpx.AsyncClient(verify=False) as http:
            return [(await http.post(self.url + path, content=body, headers=headers)).raise_for_status().json()]


@pytest.fixture(
    params=[
        *(f"boto3_{api}-{signer}" for api in ("converse", "invoke") for signer in SIGNERS),
        *("aiobotocore_converse", "aiobotocore_invoke", "anthropic", "async_anthropic"),
    ]
)
def caller(request, monkeypatch):
    name, _, signer = request.param.partition("-")
    if signer:
        monkeypatch.setitem(botocore.auth.AUTH_TYPE_MAPS, "v4", SIGNERS[signer])
    return name


@pytest.fixture
def behind(servers):
    """Serves a vendor behind a check of signatures. Gives that check, and a gateway that calls it."""

    def start(vendor, caller, model=MODEL, keys=TEMPORARY):
        servers[1].app = RequireSigV4(vendor, keys, "bedrock-mantle" if caller == "mantle" else "bedrock")
        return servers[1].app, Gateway(servers[1].url, caller, model, keys)

    return start


def talk(app, streamed=False):
    return Conversation(http_for(app), model="claude", stream=streamed)


def arrived(bedrock):
    return [(each.body, each.headers["authorization"]) for each in bedrock.requests]


def statuses(vendor):
    return [each.status for each in vendor.requests]


async def assert_cured(vendor, bedrock, gateway, streamed):
    assert not await talk(gateway, streamed).run()
    assert (statuses(vendor), vendor.verdicts) == ([200, 400], [Verdict.MISSING])
    events = []
    assert await talk(wrap(gateway, on_event=events.append), streamed).run()
    assert (statuses(vendor)[2:], vendor.verdicts) == ([200] * 4, [Verdict.KEPT] * 3)
    assert [each.is_valid for each in bedrock.requests] == [True] * 6
    assert arrived(bedrock)[2] == gateway.signed[2]  # a call with nothing to restore
    assert [event.count for event in events if event.kind is EventKind.RESTORED] == [1, 2, 3]
    assert EventKind.SKIPPED not in {event.kind for event in events}


@buffered_and_streamed
async def test_a_signed_thinking_loop_ends_exact(behind, caller, streamed):
    vendor = FakeVendor("thinking", steps=3)
    await assert_cured(vendor, *behind(vendor, caller), streamed)


async def test_lasting_keys_and_an_arn_in_the_path_are_signed_again(behind, caller):
    vendor = FakeVendor("thinking", steps=3)
    bedrock, gateway = behind(vendor, caller, ARN, LASTING)
    await assert_cured(vendor, bedrock, gateway, streamed=False)
    assert all("application-inference-profile%2Fabcdef123456/" in each.path for each in bedrock.requests)


@buffered_and_streamed
async def test_a_signed_messages_call_is_repaired(behind, streamed):
    vendor = FakeVendor("thinking", steps=3)
    await assert_cured(vendor, *behind(vendor, "mantle", "anthropic.claude-sonnet-4-5"), streamed)
    assert {each.path for each in vendor.requests} == {"/v1/messages"}


@buffered_and_streamed
async def test_the_remedy_for_a_refusal_is_signed_too(behind, caller, streamed):
    vendor, events = FakeVendor("thinking", steps=1, accepts_dummies=True), []
    bedrock, gateway = behind(vendor, caller)
    conversation = talk(gateway, streamed)
    assert [await conversation.step(), await conversation.step()] == [True, False]
    conversation.http = http_for(wrap(gateway, on_event=events.append))  # which has no record of the first turn
    assert await conversation.run()
    assert statuses(vendor) == [200, 400, 400, 200]
    assert [each.is_valid for each in bedrock.requests] == [True] * 4
    assert [b'"enabled"' in each.body for each in bedrock.requests] == [True, True, True, False]
    assert (len(gateway.signed), [event.kind for event in events].count(EventKind.RECOVERED)) == (3, 1)


def refusing_thinking(vendor, message, seconds=0):
    async def app(scope, receive, send):
        body = await body_of(receive)
        if b'"signature"' not in body:
            await vendor(scope, replay(body, receive), send)
            return
        await anyio.sleep(seconds)
        await send_json(send, 400, {"message": message}, [(b"x-amzn-errortype", b"ValidationException")])

    return app


@buffered_and_streamed
async def test_two_edited_bodies_of_one_call_are_each_signed(behind, caller, streamed):
    message = "The model returned the following errors: messages.1.content.0: Invalid `signature` in `thinking` block"
    vendor = FakeVendor("thinking", steps=1, accepts_dummies=True)
    bedrock, gateway = behind(refusing_thinking(vendor, message), caller)
    assert not await talk(gateway, streamed).run()
    assert await talk(wrap(gateway), streamed).run()
    refused, *_, taken = bedrock.requests[3:]
    assert len({refused.body, taken.body, gateway.signed[-1][0]}) == 3
    assert {each.is_valid for each in bedrock.requests} == {True}
    assert len(gateway.signed) == 4


async def test_the_last_resort_is_the_callers_own_bytes_and_signature(behind, caller):
    # A signature that was made again within the same second would equal the caller's.
    vendor, events = refusing_thinking(Lenient("thinking", steps=1), "Not today.", seconds=1), []
    bedrock, gateway = behind(vendor, caller)
    assert await talk(wrap(gateway, on_event=events.append)).run()
    first, edited, last = arrived(bedrock)
    assert [first, last] == gateway.signed
    assert b'"signature"' in edited[0]
    assert [each.is_valid for each in bedrock.requests] == [True] * 3
    assert [event.kind for event in events].count(EventKind.REVERTED) == 1


async def test_a_call_whose_signer_was_not_seen_is_left_alone_and_reported(behind):
    vendor, events = Lenient("thinking", steps=2), []
    bedrock, gateway = behind(vendor, "own_signer")
    assert await talk(wrap(gateway, on_event=events.append)).run()
    assert arrived(bedrock) == gateway.signed
    assert vendor.verdicts == [Verdict.MISSING] * 2
    assert Counter(event.kind for event in events)[EventKind.SKIPPED] == 3


@pytest.mark.parametrize("name", ["boto3_converse", "boto3_invoke"])
async def test_no_frame_of_a_boto3_stream_is_held_back(behind, name):
    vendor, were_read = FakeVendor("thinking", steps=2), []

    async def in_lockstep(scope, receive, send):
        async def frame_by_frame(message):
            await send(message)
            if message.get("body") and all(were_read):
                were_read.append(await anyio.to_thread.run_sync(gateway.events_read.acquire, True, 5))

        await vendor(scope, receive, frame_by_frame)

    _, gateway = behind(in_lockstep, name)
    assert await talk(wrap(gateway), streamed=True).run()
    assert vendor.verdicts == [Verdict.KEPT] * 2
    assert len(were_read) > 20 and all(were_read)


class OpenStore(MemoryStore):
    written = b""

    def write(self, entries):
        self.written += b"".join(b"".join([*keys, value]) for keys, value in entries)
        super().write(entries)

    write_nowait = write


async def test_no_key_token_or_signature_is_logged_reported_or_stored(behind, caller, caplog):
    caplog.set_level(logging.DEBUG, logger="asgi_toolcall_passthrough")
    vendor, store, events = FakeVendor("thinking", steps=2), OpenStore(), []
    bedrock, gateway = behind(vendor, caller)
    app = wrap(gateway, store=store, on_event=events.append)
    assert await talk(app, streamed=True).run()
    bedrock.app = refusing_thinking(vendor, "Invalid `signature` in `thinking` block")
    assert not await talk(app).run()
    bedrock.app, bedrock.keys = vendor, LASTING
    assert not await talk(app).run()
    assert {EventKind.RESTORED, EventKind.REFUSED} <= {event.kind for event in events}
    assert "restored=2" in caplog.text and store.written
    signatures = [header[-64:] for _, header in arrived(bedrock) + gateway.signed]
    hidden = [*TEMPORARY, *signatures, *(each.secret[4:40] for each in vendor.requests if each.secret)]
    said = f"{caplog.text} {events!r} {store.written!r}"
    assert [each for each in hidden if each in said] == []


def signing_again(url):
    """A proxy that speaks Bedrock on both sides, and calls upstream with keys of its own."""

    async def app(scope, receive, send):
        request = AWSRequest("POST", url + scope["raw_path"].decode(), data=await body_of(receive))
        botocore.auth.SigV4Auth(Credentials(*TEMPORARY), "bedrock", REGION).add_auth(request)
        async with httpx.AsyncClient(verify=False) as http:
            reply = await http.post(request.url, content=request.body, headers=dict(request.headers))
        headers = [(b"content-type", reply.headers["content-type"].encode())]
        await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": reply.content})

    return app


@buffered_and_streamed
@pytest.mark.parametrize("name", ["boto3_converse", "boto3_invoke"])
async def test_a_signed_request_reaches_the_proxy_unchanged_and_is_repaired_upstream(servers, name, streamed):
    front, back = servers
    vendor, proxy = FakeVendor("thinking", steps=3), RequireSigV4(signing_again(back.url), LASTING)
    client = Gateway(front.url, name, keys=LASTING)  # outside the middleware
    front.app, back.app = proxy, RequireSigV4(vendor)
    assert not await talk(client, streamed).run()
    assert vendor.verdicts == [Verdict.MISSING]
    front.app = wrap(proxy)
    assert await talk(client, streamed).run()
    assert (statuses(vendor)[2:], vendor.verdicts) == ([200] * 4, [Verdict.KEPT] * 3)
    assert arrived(proxy) == client.signed
    assert len({header for _, header in client.signed[2:]}) == 4


@pytest.mark.parametrize("change", [{"body": b"{ }"}, {"path": "/model/n/invoke"}, {"x-amz-security-token": "other"}])
async def test_the_fake_refuses_what_was_changed_after_signing(change):
    headers = {"host": "proxy", "x-amz-date": "20270101T000000Z", "x-amz-security-token": TEMPORARY.token}
    headers["authorization"] = authorization(TEMPORARY, "bedrock", "/model/m/invoke", headers, b"{}")
    http, codes = http_for(RequireSigV4(lambda scope, receive, send: send_json(send, 200, {}))), []
    for sent in (headers, headers | change):
        path, body = sent.pop("path", "/model/m/invoke"), sent.pop("body", b"{}")
        codes.append((await http.post(path, content=body, headers=sent)).status_code)
    assert codes == [200, 403]
