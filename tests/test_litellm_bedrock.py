"""The real LiteLLM proxy over a Bedrock that checks signatures, and its WebSocket bridge. `.ci/litellm` runs these."""

import json
import secrets
from itertools import product

import pytest
from websockets.sync.client import connect

from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict, serve

from .processes import free_port
from .sdk_loops import SCHEMA
from .sigv4 import REGION, TEMPORARY, RequireSigV4
from .test_litellm import KEY, ROUTER, VENDORS, client_for, start_litellm

pytestmark = [pytest.mark.litellm, pytest.mark.anyio, pytest.mark.timeout(900)]
MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
APIS = ("chat", "messages", "responses")


def config_for(anthropic_port, bedrock_port):
    claude = VENDORS["anthropic"][1]
    anthropic = claude | {"api_base": f"http://127.0.0.1:{anthropic_port}", "api_key": "fake"}
    aws = {
        "api_base": f"http://127.0.0.1:{bedrock_port}",
        "aws_bedrock_runtime_endpoint": f"http://127.0.0.1:{bedrock_port}",
        "aws_region_name": REGION,
        "aws_access_key_id": TEMPORARY.access,
        "aws_secret_access_key": TEMPORARY.secret,
        "aws_session_token": TEMPORARY.token,
    }
    converse, invoke = (claude | aws | {"model": f"bedrock/{route}/{MODEL}"} for route in ("converse", "invoke"))
    models = [("converse", converse), ("invoke", invoke), ("claude", anthropic)]
    models += [("either", anthropic), ("either", converse)]
    return {
        "model_list": [{"model_name": name, "litellm_params": each} for name, each in models],
        "router_settings": ROUTER,
    }


@pytest.fixture(scope="module", params=["bare", "hook"])
def litellm(request, tmp_path_factory):
    ports = free_port(), free_port()
    server = start_litellm(tmp_path_factory.mktemp("litellm"), config_for(*ports), request.param, workers=1)
    server.vendor_ports, server.is_wrapped = ports, request.param != "bare"
    yield server
    server.kill()


@pytest.fixture
def claude(litellm):
    """One model on two hosts, each of which takes the other's thinking."""
    vendor = FakeVendor("thinking", steps=3)
    vendor.bedrock = RequireSigV4(vendor)
    with serve(vendor, litellm.vendor_ports[0]), serve(vendor.bedrock, litellm.vendor_ports[1]):
        yield vendor
    assert all(each.is_valid for each in vendor.bedrock.requests)
    assert "FAULT" not in litellm.log.upper().replace("DEFAULT", "")


def outcome(claude, since=0):
    return [each.status for each in claude.requests[since:]], claude.verdicts


def expected(litellm):
    return ([200] * 4, [Verdict.KEPT] * 3) if litellm.is_wrapped else ([200, 400], [Verdict.MISSING])


def talk(http, api, model, streamed):
    return Conversation(http, api, model=model, stream=streamed, prompt=secrets.token_hex(4))


@pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("route", ["converse", "invoke"])
async def test_a_bedrock_loop_is_exact_only_when_wrapped(litellm, claude, route, api, streamed):
    async with client_for(litellm) as http:
        is_finished = await talk(http, api, route, streamed).run()
    assert outcome(claude) == expected(litellm)
    assert is_finished == litellm.is_wrapped
    assert all(each.path.rpartition("/")[2].startswith(route) for each in claude.bedrock.requests)
    assert len(claude.bedrock.requests) == len(claude.requests)


@pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("route", ["converse", "invoke"])
async def test_a_turn_with_no_record_is_retried_without_thinking_only_when_wrapped(
    litellm, claude, route, api, streamed
):
    claude.accepts_dummies, claude.steps = True, 1
    async with client_for(litellm) as http:
        conversation = talk(http, api, route, streamed)
        assert await conversation.step()
        http.params = {"key": "another tenant"}
        assert await conversation.run() == litellm.is_wrapped
    assert outcome(claude)[0] == [200, 400] + [200] * litellm.is_wrapped


async def test_one_alias_over_anthropic_and_bedrock_is_exact_only_when_wrapped(litellm, claude):
    outcomes = []
    async with client_for(litellm) as http:
        for api, streamed, _ in product(APIS, (False, True), range(2)):
            since = len(claude.requests)
            assert await talk(http, api, "either", streamed).run() == litellm.is_wrapped, (api, streamed)
            outcomes.append(outcome(claude, since))
    assert outcomes == [expected(litellm)] * 12
    assert 0 < len(claude.bedrock.requests) < len(claude.requests)


@pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("api", APIS)
async def test_thinking_moves_from_anthropic_to_bedrock_only_when_wrapped(litellm, claude, api, streamed):
    async with client_for(litellm) as http:
        conversation = talk(http, api, "", streamed)
        for conversation.model in ("claude", "claude", "converse", "converse"):
            if not await conversation.step():
                break
    assert outcome(claude) == expected(litellm)


@pytest.mark.parametrize("model", ["claude", "converse"])
def test_a_websocket_loop_by_previous_id_is_exact_only_when_wrapped(litellm, claude, model):
    tools = [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]
    request = {"input": [{"role": "user", "content": secrets.token_hex(4)}]}
    url = f"ws://127.0.0.1:{litellm.port}/v1/responses?model={model}"
    with connect(url, additional_headers={"authorization": f"Bearer {KEY}"}, proxy=None) as socket:
        while request["input"]:
            socket.send(json.dumps({"type": "response.create", "model": model, "tools": tools, **request}))
            while (event := json.loads(socket.recv(60)))["type"] not in (
                "response.completed",
                "response.failed",
                "error",
            ):
                pass
            response = event.get("response", {})
            calls = [item["call_id"] for item in response.get("output", ()) if item["type"] == "function_call"]
            results = [{"type": "function_call_output", "call_id": each, "output": "sunny"} for each in calls]
            request = {"input": results, "previous_response_id": response.get("id")}
    assert outcome(claude) == expected(litellm)
    assert (event["type"] == "response.completed") == litellm.is_wrapped
