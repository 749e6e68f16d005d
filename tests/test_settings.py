"""The settings file, the variables and the flags, through the commands."""

import inspect
import json
import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from asgi_toolcall_passthrough import Brave, ToolCallPassthroughMiddleware, WebFetch, WebSearch, mcp_tools
from asgi_toolcall_passthrough.asgi import send_json
from asgi_toolcall_passthrough.settings import PREFIX, Settings, wrap
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Say, Verdict, serve

from . import mcp_server
from .processes import COMMAND, folder_in_memory, free_port, wait_until
from .support import CHAT, ROOT, chat, user
from .test_deployment import step

pytestmark = pytest.mark.anyio
(SAMPLE,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/options.md").read_text(), re.DOTALL)
SECRET = "hunter2-" * 4


@pytest.fixture
def file(tmp_path):
    return tmp_path / "passthrough.toml"


@pytest.fixture
def load(file, monkeypatch):
    """The middleware, as the commands and the hook make it."""

    def middleware(text, flags=None, **variables):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        for name, value in {"CONFIG": str(file), **variables}.items():
            monkeypatch.setenv(PREFIX + name, value)
        return wrap(FakeVendor(), Settings(flags))

    return middleware


def ours(**variables):
    return {PREFIX + name: str(value) for name, value in variables.items()}


def results_of(server, vendor, *calls):
    """What the model is told when it makes these calls."""
    vendor.script = lambda step, _: Say("Done.") if step else Say(calls=list(calls))
    tools = [{"type": "function", "function": {"name": name}} for name, _ in calls]
    assert httpx.post(server.url + CHAT, json=chat(user(), tools=tools), timeout=30).is_success, server.log
    return [each["content"] for each in vendor.requests[-1].json["messages"] if each["role"] == "tool"]


def test_the_manuals_sample_has_every_plain_argument():
    def arguments(*functions):
        return {name for function in functions for name in inspect.signature(function).parameters}

    sample = tomllib.loads(SAMPLE)
    assert arguments(ToolCallPassthroughMiddleware) - sample.keys() == {"tools", "on_event"}
    assert arguments(WebSearch, Brave) == sample["search"].keys()
    assert arguments(WebFetch) == sample["fetch"].keys()
    assert arguments(mcp_tools) - set().union(*sample["mcp"].values()) == {"server", "caller_headers"}


def test_the_relay_runs_on_the_manuals_sample(file, launch, servers):
    wiki, tokens = mcp_server.scripted([{"name": "find", "inputSchema": {"type": "object"}}]), set()

    async def guarded_wiki(scope, receive, send):
        if scope["type"] == "http":
            tokens.add(dict(scope["headers"]).get(b"authorization"))
        await wiki(scope, receive, send)

    vendor = servers[1].app = FakeVendor()
    file.write_text(SAMPLE)
    with serve(guarded_wiki) as url:
        variables = {"REDIS_URL": "memory://", "RECORDS_SECRET": SECRET, "WIKI_MCP_URL": f"{url}/mcp"}
        variables |= dict.fromkeys(("BRAVE_API_KEY", "WIKI_TOKEN", "ARITHMETIC_TOKEN"), "hunter2\n")
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        flags = ["--config", file, "--upstream", servers[1].url, "--port", "{port}", "--metrics-port", free_port()]
        server = launch(*COMMAND, "relay", *flags, "--log-level", "DEBUG", environment=variables, cwd=ROOT).ready()
        assert results_of(server, vendor, ("wiki_find", {}), ("divide", {"a": 6, "name": 4})) == ["find", "1.5"]
    assert tokens == {b"Bearer hunter2"}
    assert "DEBUG" in server.log and "hunter2" not in server.log


def test_a_command_gets_the_variables_that_the_file_names_and_no_other(file, load, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    script = f"import os, runpy; open('seen', 'w').write(repr([os.getenv(n) for n in ('KEY', 'TOKEN')])); runpy.run_path({mcp_server.__file__!r}, run_name='__main__')"
    command = json.dumps([sys.executable, "-c", script])
    load(f"[mcp.a]\ncommand = {command}\ncwd = '{file.parent}'\nenv.KEY = '${{TOKEN}} $5 $${{TOKEN}}'")
    assert (file.parent / "seen").read_text() == repr(["hunter2 $5 ${TOKEN}", None])


def test_search_takes_its_key_from_a_variable_and_the_rest_from_the_file(file, launch, servers):
    keys = []

    async def tavily(scope, receive, send):
        keys.append(dict(scope["headers"])[b"authorization"])
        await send_json(send, 200, {"results": [{"url": f"https://{name}.example"} for name in "abc"]})

    vendor = FakeVendor()
    servers[0].app, servers[1].app = tavily, vendor
    file.write_text(
        f"upstream = '{servers[1].url}'\n[search]\nbackend = 'Tavily'\nurl = '{servers[0].url}'\napi_key = 'old'\n"
        "name = 'look'\nmax_results = 1\nblocked_domains = ['a.example']"
    )
    server = launch(*COMMAND, "relay", "--port", "{port}", environment=ours(CONFIG=file, SEARCH_KEY="new")).ready()
    assert results_of(server, vendor, ("look", {"query": "x"})) == ["1. https://b.example\nhttps://b.example"]
    assert keys == [b"Bearer new"]


def test_one_search_services_key_does_not_go_to_another(load):
    text = "[search]\nbackend = 'brave'\napi_key = 'braves'"
    assert [tool.name for tool in load(text, SEARCH="Brave").tools] == ["web_search"]
    with pytest.raises(ValueError, match=f"tavily needs its key in {PREFIX}SEARCH_KEY"):
        load(text, SEARCH="tavily")


def test_an_empty_fetch_table_turns_fetch_on(load):
    assert [[tool.name for tool in load(text).tools] for text in ("", "[fetch]")] == [[], ["web_fetch"]]


def test_flags_override_variables_which_override_the_file(load):
    text = "max_rounds = 1\ntool_timeout = 1\nping_interval = 1\nobserve = true\nsecret = '${NOT_SET}'"
    variables = {"MAX_ROUNDS": "2", "TOOL_TIMEOUT": "2.5", "PING_INTERVAL": " ", "SECRET": SECRET}
    app = load(text, {"max_rounds": "3", "tool_timeout": None, "observe": False}, **variables)
    assert (app.max_rounds, app.tool_timeout, app.ping_interval, app.observe, app.secret) == (3, 2.5, 1, False, SECRET)


def test_untidy_variables_and_files_read_like_tidy_ones(load):
    app = load(
        "\ufeffmax_rounds = ' 4'\r\nrecover = false\r\n", FIELDS=" a, b ", SAME_ORIGIN="a,b; c d", TAG_IDS="Off\n"
    )
    assert (app.max_rounds, app.recover, app.tag_ids) == (4, False, False)
    assert (app.fields, app.same_origin) == (["a", "b"], [["a", "b"], ["c", "d"]])


BAD_FILES = {
    "tennant = 'hunter2'": "unknown key tennant. Did you mean tenant?",
    "Max-Rounds = 3": "unknown key Max-Rounds. Did you mean max_rounds?",
    "[serach]": "unknown key serach. Did you mean search?",
    "[search]\napikey = 'hunter2'": "unknown key search.apikey. Did you mean search.api_key?",
    "[mcp.a]\nheader.x = 'hunter2'": "unknown key mcp.a.header. Did you mean mcp.a.headers?",
    "[fetch]\nport = 1": "unknown key fetch.port. Did you mean port, at the top of the file, before any [table]?",
    "allowed_domains = []": "unknown key allowed_domains. Did you mean search.allowed_domains or fetch.allowed_domains?",
    "[mcp.a]\nzzz = 1": "unknown key mcp.a.zzz. The keys here are url, headers, command, env, cwd, only, prefix, label.",
    "search = 'hunter2'": "search must be a table, under a line such as [search]",
    "[[mcp]]\nurl = 'hunter2'": "mcp must be a table, under a line such as [mcp.NAME]",
    "[mcp]\nurl = 'hunter2'": "mcp.url must be a table, under a line such as [mcp.NAME]",
    "secret = hunter2": "it is not valid TOML: Invalid value (at line 1, column 10)",
    "secret = 'hunter2'".encode("utf-16"): "it must be in UTF-8",
    "secret = 'hunter2'": "secret must be random text of 16 characters or more",
    "secret = '${NOT_SET}'": "secret needs the variable NOT_SET, which is empty or not set",
    "secret = '${hunter2'": "secret has a ${ that is not a ${NAME}. Write $${ for those two characters.",
    "max_rounds = 'hunter2'": "max_rounds must be a whole number above 0",
    "tenant = 'hunter2'": "tenant must be credential, header:NAME, jwt, jwt:HEADER or fixed:NAME",
    "store = 'redis://:hunter2@127.0.0.1:x'": "store: check the host, port and options of the URL",
    "observe = true\n[fetch]": "observe changes nothing, so it cannot be used with tools",
    "[search]": "[search]: backend must be the URL of a SearXNG server, or one of brave, tavily, youcom",
    "search.backend = 'http://a:[hunter2]@127.0.0.1'": "search.backend must be the URL of a SearXNG server, or one of brave, tavily, youcom",
    "[search]\nbackend = 'brave'\napi_key = 'hunter2 x'": "[search]: api_key of Brave must be a key, without spaces",
    "[search]\nbackend = 'http://127.0.0.1:1'\nname = 'web_fetch'\n[fetch]": "[fetch]: there is a tool called web_fetch already. Set a prefix, or another name.",
    "fetch.allowed_networks = ['hunter2']": "[fetch]: allowed_networks must be a list of networks, such as 10.1.0.0/16",
    "mcp.a.command = 'serve hunter2'": 'mcp.a.command must be a list of words, such as ["npx", "a-server"]',
    "mcp.a.headers.x = '${NOT_SET}'": "mcp.a.headers.x needs the variable NOT_SET, which is empty or not set",
    "[mcp.a]\nurl = 'http://127.0.0.1:1'\nenv.X = 'hunter2'": "[mcp.a]: give either url, with any headers, or command, with any env and cwd",
    "mcp.a.url = 'http://127.0.0.1:1/hunter2'": "[mcp.a]: server: cannot list the MCP server's tools (ConnectError)",
}  # fmt: skip


@pytest.mark.parametrize("text", BAD_FILES)
def test_an_error_names_the_file_and_the_key_and_quotes_no_value(text, load, file):
    with pytest.raises(ValueError) as raised:
        load(text)
    assert str(raised.value) == f"{file}: {BAD_FILES[text]}"


@pytest.mark.parametrize("name", ["SECRET", "MAX_ROUNDS", "STORE", "SEARCH", "TENANT"])
def test_an_error_names_the_variable_and_quotes_no_value(name, load):
    with pytest.raises(ValueError, match=f"^{PREFIX}{name}: {name.lower()} must be") as raised:
        load("", **{name: "hunter2"})
    assert "hunter2" not in str(raised.value)


def test_a_misspelt_variable_warns_and_those_of_kubernetes_are_ignored(file, launch):
    port, link = free_port(), "tcp://10.0.0.1:8000"
    file.write_text(f"upstream = 'http://127.0.0.1:1'\nport = {port}")
    variables = ours(CONFIG=file, TENNANT_HEADER="hunter2", ZZZ="1", PORT=link, METRICS_PORT=link, PORT_8000_TCP=link)
    variables |= ours(SERVICE_HOST="10.0.0.1", SERVICE_PORT=8000, SERVICE_PORT_HTTP=8000, PORT_8000_TCP_PROTO="tcp")
    server = launch(*COMMAND, "relay", environment=variables)
    server.port = port
    assert re.findall(r"WARNING +toolcall-passthrough: (.*)", server.ready().log) == [
        f"{PREFIX}TENNANT_HEADER is not a setting, and is ignored. Did you mean {PREFIX}TENANT_HEADER?",
        f"{PREFIX}ZZZ is not a setting, and is ignored.",
    ]


async def test_workers_get_the_file_the_variables_and_the_flags(file, launch, servers):
    """A process that is given the same values as flags alone must find what the workers stored."""
    vendor = servers[1].app = FakeVendor(steps=9)
    store = f"sqlite:///{folder_in_memory()}/from-the-file.db"
    file.write_text(
        f"app = 'examples.fastapi_proxy:proxy'\nworkers = 2\nstore = '{store}'\n"
        f"tenant = 'fixed:file'\nsecret = '{'x' * 16}'\nlog_level = 'debug'"
    )
    variables = ours(SECRET=SECRET, TENANT_HEADER="x-user") | {"UPSTREAM_URL": servers[1].url}
    flags = ["--port", "{port}", "--tenant", "fixed:flag"]
    workers = launch(*COMMAND, "run", "--config", file, *flags, environment=variables, cwd=ROOT)
    single = launch(
        *COMMAND, "run", "examples.fastapi_proxy:proxy", "--store", store, *flags, environment=variables, cwd=ROOT
    )
    wait_until(lambda: workers.log.count("startup complete") == 2)
    conversation = Conversation(None)
    await step(conversation, workers)
    await step(conversation, single.ready())
    assert vendor.verdicts == [Verdict.KEPT]
    assert "recorded=1" in workers.log and "restored=1" not in single.log


def test_purge_empties_the_files_store_and_needs_none_of_its_secrets(file):
    database = file.parent / "records.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript((ROOT / "tests/format_2_kinds.sql").read_text())
    file.write_text(f"store = 'sqlite:///{database}'\nsecret = '${{NOT_SET}}'\nmcp.a.url = '${{NOT_SET}}'")
    done = subprocess.run([*COMMAND, "purge", "--config", file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"Emptied {database}.")
