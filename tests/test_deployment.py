"""The commands, on real processes."""

import os
import re
import resource
import signal
import subprocess
from itertools import product

import agents
import anyio
import httpx
import openai
import pytest
import websockets.sync.client
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Say, Verdict

from .gateway_clients import MessagesClient
from .processes import COMMAND, free_port, wait_until
from .support import ROOT

pytestmark = pytest.mark.anyio


@pytest.fixture
def vendor(servers):
    servers[1].app = FakeVendor(steps=99, ids="positional")
    return servers[1].app


@pytest.fixture
def relay(launch, servers):
    return lambda *options, **more: launch(
        *COMMAND, "relay", "--upstream", servers[1].url, "--port", "{port}", *options, **more
    )


async def step(conversation, server):
    async with httpx.AsyncClient(base_url=server.url, verify=False) as conversation.http:
        assert await conversation.step(), (conversation.responses[-1], conversation.responses[-1].text, server.log)


@pytest.mark.parametrize("store", ["default", "redis"])
async def test_each_step_lands_on_another_process_which_started_at_once_and_is_then_killed(
    vendor, relay, store, request
):
    options = ["--store", request.getfixturevalue("redis_server").url] if store == "redis" else []
    workers, conversation = [relay(*options) for _ in range(4)], Conversation(None, stream=True)
    for worker in [each.ready() for each in workers]:
        await step(conversation, worker)
        worker.kill()
    await step(conversation, workers[0].start().ready())
    assert vendor.verdicts == [Verdict.KEPT] * 4
    assert len(vendor.requests) == 5 and not any("store_fault" in each.log for each in workers)


@pytest.mark.parametrize("fault", ["redis stopped", "redis hanging", "disk full"])
async def test_traffic_flows_through_a_store_fault_and_the_store_is_used_again(vendor, relay, fault, request):
    redis = request.getfixturevalue("redis_server") if "redis" in fault else None
    first, second = (relay(*(["--store", redis.url] if redis else [])) for _ in range(2))
    conversation = Conversation(None)
    await step(conversation, first.ready())

    def limit_files(size):
        resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    if not (redis or hasattr(resource, "prlimit")):
        pytest.skip("needs prlimit")
    break_it, mend_it = {
        "redis stopped": (lambda: (redis_save(redis), redis.kill()), lambda: redis.start().ready()),
        "redis hanging": (lambda: redis.signal(signal.SIGSTOP), lambda: redis.signal(signal.SIGCONT)),
        "disk full": (lambda: limit_files(2000), lambda: limit_files(resource.RLIM_INFINITY)),
    }[fault]
    break_it()
    for _ in range(6):
        await step(conversation, first)
        await anyio.sleep(0.2)
    mend_it()
    await anyio.sleep(1.3)
    await step(conversation, first)
    await step(conversation, second.ready())
    assert vendor.verdicts == [Verdict.KEPT] * 8
    assert first.log.count("store_fault") == 1 and "answers again" in first.log


def redis_save(server):
    subprocess.run(["redis-cli", "-p", str(server.port), "save"], check=True, capture_output=True)


async def test_run_wraps_an_app_and_its_counters_add_up_over_workers(vendor, launch, servers, redis_server):
    metrics = free_port()
    environment = {"UPSTREAM_URL": servers[1].url, "TOOLCALL_PASSTHROUGH_WORKERS": "2"}
    environment["TOOLCALL_PASSTHROUGH_STORE"] = redis_server.url  # a frozen worker could be holding SQLite's lock
    server = launch(
        *COMMAND,
        "run",
        "examples.fastapi_proxy:proxy",
        "--port",
        "{port}",
        "--metrics-port",
        metrics,
        environment=environment,
        cwd=ROOT,
    )
    wait_until(lambda: server.log.count("startup complete") == 2)
    conversation, pids = Conversation(None), re.findall(r"server process \[(\d+)", server.log)
    for idle in pids * 2:
        os.kill(int(idle), signal.SIGSTOP)
        await step(conversation, server)
        os.kill(int(idle), signal.SIGCONT)
    assert vendor.verdicts == [Verdict.KEPT] * 3
    async with httpx.AsyncClient(verify=False) as http:
        text = (await http.get(f"http://127.0.0.1:{metrics}")).text
    assert 'toolcall_passthrough_events_total{dialect="openai-chat",kind="recorded"} 4.0' in text
    assert 'toolcall_passthrough_events_total{dialect="openai-chat",kind="restored"} 6.0' in text


def test_run_keeps_a_websockets_key_out_of_the_log(launch):
    options = {"environment": {"UPSTREAM_URL": "http://127.0.0.1:1"}, "cwd": ROOT}
    server = launch(*COMMAND, "run", "examples.fastapi_proxy:proxy", "--port", "{port}", **options).ready()
    with pytest.raises(websockets.InvalidStatus):
        websockets.sync.client.connect(f"ws://127.0.0.1:{server.port}/live?key=hunter2", proxy=None)
    assert "/live" in server.log and "hunter2" not in server.log


async def test_purge_empties_the_store(vendor, relay):
    server, conversation = relay(environment={"TOOLCALL_PASSTHROUGH_RECOVER": "Off"}).ready(), Conversation(None)
    await step(conversation, server)
    server.kill()
    await anyio.run_process([*COMMAND, "purge"])
    with pytest.raises(AssertionError):
        await step(conversation, server.start().ready())
    assert vendor.verdicts == [Verdict.MISSING]


def test_the_relay_runs_search_from_the_command_line(relay, servers):
    vendor = FakeVendor(script=lambda step, _: Say("Done.") if step else Say(calls=[("web_search", {"query": "x"})]))

    async def vendor_and_searxng(scope, receive, send):
        if scope["path"] != "/search":
            await vendor(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b'{"results": [{"url": "https://a.example"}]}'})

    servers[1].app = vendor_and_searxng
    assert MessagesClient(relay("--search", servers[1].url).ready().url, True).ask().text == "Done."
    assert "https://a.example" in MessagesClient.results_in(vendor.requests[-1].json)[0]


@pytest.mark.parametrize(
    ("words", "environment", "cause"),
    [
        (["relay", "--upstream", "api.example"], {}, "upstream must be"),
        (["relay", "--upstream", "http://127.0.0.1:1", "--store", "mysql://x"], {}, "store must be"),
        (["relay", "--upstream", "http://127.0.0.1:1", "--store", "memory://", "--workers", "2"], {}, "cannot share"),
        (["relay", "--upstream", "http://127.0.0.1:1", "--search", "brave"], {}, "SEARCH_KEY"),
        (
            ["relay", "--upstream", "http://127.0.0.1:1"],
            {"TOOLCALL_PASSTHROUGH_RECOVER": "maybe"},
            "TOOLCALL_PASSTHROUGH_RECOVER",
        ),
        (["relay", "--upstream", "http://127.0.0.1:99999"], {}, "upstream must be"),
        (["relay"], {}, "upstream is missing"),
        (["relay", "--upstream", "http://127.0.0.1:1", "--port", "http"], {}, "the command line: port must be"),
        (["relay", "--config", "absent.toml"], {}, "absent.toml: cannot read it"),
        (["run"], {}, "app is missing"),
        (["run", "nowhere:app"], {}, "nowhere"),
        (["run", "os:getcwd"], {}, "app must be"),
        (["purge", "--store", "memory://"], {}, "in memory"),
        (["purge", "--store", "sqlite:///typo.db"], {}, "no store at"),
    ],
)
def test_a_bad_setting_stops_the_command_and_names_itself(words, environment, cause, tmp_path):
    done = subprocess.run(
        [*COMMAND, *words], env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True, timeout=30
    )
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def get_weather(city: str) -> str:
    """The weather in a city."""
    return "sunny"


async def langchain_loop(url, streamed, http):
    model = ChatOpenAI(base_url=url, api_key="key", model="alias", streaming=streamed, http_async_client=http)
    model, messages = model.bind_tools([get_weather]), ["Weather?"]
    while (reply := await model.ainvoke(messages)).tool_calls:
        messages += [reply, *(ToolMessage("sunny", tool_call_id=each["id"]) for each in reply.tool_calls)]
    return reply.content


async def agents_loop(url, streamed, http):
    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(
        "alias", openai.AsyncOpenAI(base_url=url, api_key="key", http_client=http)
    )
    agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(get_weather)])
    if not streamed:
        return (await agents.Runner.run(agent, "Weather?")).final_output
    run = agents.Runner.run_streamed(agent, "Weather?")
    async for _ in run.stream_events():
        pass
    return run.final_output


@pytest.mark.parametrize("loop", [langchain_loop, agents_loop])
async def test_frameworks_that_drop_the_fields_finish_through_the_relay(relay, servers, loop):
    server = relay().ready()
    async with openai.DefaultAsyncHttpxClient() as http:
        for field, streamed in product(("extra_content", "reasoning_content"), (False, True)):
            vendor = servers[1].app = FakeVendor(field, steps=3, parallel=2, ids="short")
            with pytest.raises(openai.BadRequestError):
                await loop(f"{servers[1].url}/v1", streamed, http)
            assert (await loop(f"{server.url}/v1", streamed, http)).startswith("It is sunny")
            assert vendor.verdicts == [Verdict.KEPT] * 3
