"""The real LiteLLM proxy, offline, with two workers. `.ci/litellm` installs it and runs these."""

import json
import os
import secrets
from itertools import product
from pathlib import Path

import httpx
import pytest

from asgi_toolcall_passthrough import SQLiteStore
from asgi_toolcall_passthrough.asgi import send_json
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict, serve

from .processes import Server, folder_in_memory, free_port, wait_until
from .support import ROOT, TAG, Lenient, body_of
from .test_doctor import diagnose, doctor

pytestmark = [pytest.mark.litellm, pytest.mark.anyio, pytest.mark.timeout(900)]
KEY = f"sk-{secrets.token_hex(16)}"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_MASTER_KEY": KEY,
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_DISABLE_LATEST_RELEASE_CHECK": "true",
    **{
        f"LITELLM_LOCAL_{name}": "True"
        for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    },
}
# The field that each vendor issues on Chat Completions, and its deployment.
VENDORS = {
    "gemini-compatible": ("extra_content", {"model": "openai/gemini-3-pro-preview", "use_chat_completions_api": True}, "/v1"),
    "gemini-native": ("extra_content", {"model": "gemini/gemini-3-pro-preview"}, "/v1beta"),
    "anthropic": ("thinking", {"model": "anthropic/claude-sonnet-4-5", "thinking": {"type": "enabled", "budget_tokens": 1024}}, ""),
    "deepseek": ("reasoning_content", {"model": "deepseek/deepseek-reasoner"}, "/v1"),
}  # fmt: skip
ALIASES = [
    ("claude-or-deepseek", "anthropic", "localhost"),
    *[(f"two-{name}", name, host) for name in ("anthropic", "deepseek") for host in ("127.0.0.1", "localhost")],
]
HABITS = ("echoes", "drops", "renames")
ROUTER = {"num_retries": 0, "disable_cooldowns": True}


def config_for(vendor_port):
    base = f"http://127.0.0.1:{vendor_port}"
    models = [
        {"model_name": name, "litellm_params": each | {"api_base": base + path, "api_key": "fake"}}
        for name, (_, each, path) in VENDORS.items()
    ]
    # The same server under a second name counts as a second host.
    for name, vendor, host in ALIASES:
        _, each, path = VENDORS[vendor]
        address = {"api_base": f"http://{host}:{vendor_port}{path}", "api_key": "fake"}
        models.append({"model_name": name, "litellm_params": each | address})
    return {"model_list": models, "router_settings": ROUTER | {"fallbacks": [{"claude-or-deepseek": ["deepseek"]}]}}


def start_litellm(folder, settings, how, workers=2):
    programs = Path(os.environ.get("LITELLM_ENV", ROOT / ".venv-litellm")).absolute() / "bin"
    config = folder / "config.yaml"
    config.write_text(json.dumps(settings))
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    state = folder_in_memory()
    environment = OFFLINE | {"XDG_STATE_HOME": str(state), "PYTHONPATH": f"{ROOT}:{ROOT}/tests/litellm_site"}
    if how == "module":
        command = [programs / "uvicorn", "examples.litellm_wrapper:app", *address, "--workers", workers]
        environment |= {"CONFIG_FILE_PATH": str(config)}
    else:
        command = [programs / "litellm", "--config", config, *address, "--num_workers", workers]
        environment |= (
            {"LITELLM_WORKER_STARTUP_HOOKS": "asgi_toolcall_passthrough.litellm:mount"} if how == "hook" else {}
        )
    server = Server(folder, command, environment)
    server.state = state
    try:
        wait_until(
            lambda: server.log.count("Application startup complete") >= workers or server.process.poll() is not None,
            240,
        )
        return server.ready()
    except BaseException:
        server.kill()
        raise


@pytest.fixture(scope="module", params=["bare", "hook", "module"])
def litellm(request, tmp_path_factory):
    port = free_port()
    folder = tmp_path_factory.mktemp("litellm")
    server = start_litellm(folder, config_for(port), request.param)
    server.vendor_port, server.is_wrapped = port, request.param != "bare"
    yield server
    server.kill()


def client_for(server):
    # No connection is kept, so the steps of a loop spread over the workers.
    limits, headers = httpx.Limits(max_keepalive_connections=0), {"authorization": f"Bearer {KEY}"}
    return httpx.AsyncClient(base_url=server.url, headers=headers, limits=limits, timeout=60, verify=False)


async def outcome(server, vendor, name, api, streamed, habit):
    vendor.field, before = VENDORS[name][0], len(vendor.requests)
    async with client_for(server) as http:
        conversation = Conversation(
            http, api, model=name, stream=streamed, habit=habit, prompt=f"Weather? {secrets.token_hex(4)}"
        )
        is_finished = await conversation.run()
    if len(conversation.responses) == 1:
        return "error"
    if is_finished and vendor.verdicts == [Verdict.KEPT] * 2 and len(vendor.requests) - before == 3:
        return "exact"
    return "dummy" if Verdict.DUMMY in vendor.verdicts else "400"


async def test_the_matrix_is_exact_in_every_cell_only_when_wrapped(litellm):
    vendor, cells = FakeVendor(steps=2, parallel=2), {}
    with serve(vendor, litellm.vendor_port):
        for name, api, habit, streamed in product(VENDORS, ("chat", "messages", "responses"), HABITS, (False, True)):
            vendor.ids = "empty" if name == "gemini-native" and streamed else "short" if "gemini" in name else "long"
            cells.setdefault((name, api), {}).setdefault(habit, []).append(
                await outcome(litellm, vendor, name, api, streamed, habit)
            )
    for (name, api), row in cells.items():  # shown with -s: the table in docs/litellm.md
        print(f"| {name} | {api} |", " | ".join(" / ".join(dict.fromkeys(row[habit])) for habit in HABITS), "|")
    inexact = [(key, habit) for key, row in cells.items() for habit in HABITS if row[habit] != ["exact"] * 2]
    assert inexact == [] if litellm.is_wrapped else len(inexact) > 20
    assert "FAULT" not in litellm.log.upper().replace("DEFAULT", "")


@pytest.mark.parametrize("name", ["gemini-compatible", "gemini-native", "deepseek"])
async def test_loops_finish_on_tagged_ids_and_the_vendor_sees_none_even_with_no_record(litellm, name):
    if not litellm.is_wrapped:
        pytest.skip("only the middleware tags ids")
    vendor = FakeVendor(VENDORS[name][0], steps=3, ids="positional", accepts_dummies=True)
    with serve(vendor, litellm.vendor_port):
        for api, streamed in product(("chat", "messages", "responses"), (False, True)):
            async with client_for(litellm) as http:
                conversation = Conversation(http, api, model=name, stream=streamed, prompt=secrets.token_hex(4))
                assert await conversation.step() and await conversation.step()
                assert vendor.verdicts == [Verdict.KEPT]
                # Workers keep a cache, so empty the store and also come back as a tenant that has no records.
                SQLiteStore(litellm.state / "asgi-toolcall-passthrough/records.db").purge()
                http.params = {"key": "another tenant"}
                assert await conversation.run(), (api, streamed)
                assert vendor.verdicts[-1] is Verdict.KEPT
            assert len(set(TAG.findall(json.dumps(conversation.history)))) == 3
    assert not any(TAG.search(each.body.decode()) for each in vendor.requests)


@pytest.mark.parametrize("name", ["anthropic", "deepseek"])
async def test_two_hosts_under_one_alias_are_exact_only_when_wrapped(litellm, name):
    vendor, results = FakeVendor(VENDORS[name][0], steps=3), []
    with serve(vendor, litellm.vendor_port):
        for api, streamed, _ in product(("chat", "messages", "responses"), (False, True), range(2)):
            async with client_for(litellm) as http:
                conversation = Conversation(
                    http, api, model=f"two-{name}", stream=streamed, prompt=secrets.token_hex(4)
                )
                results.append(await conversation.run() and vendor.verdicts == [Verdict.KEPT] * 3)
    assert len({each.headers["host"] for each in vendor.requests}) == 2
    assert results == [litellm.is_wrapped] * 12
    assert not litellm.is_wrapped or {each.status for each in vendor.requests} == {200}


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_fallback_to_another_vendor_gets_nothing_of_the_first_ones(litellm, api, streamed):
    claude, deepseek = FakeVendor("thinking", steps=9), Lenient("reasoning_content", steps=9)

    async def vendors(scope, receive, send):
        if not dict(scope.get("headers", ())).get(b"host", b"").startswith(b"localhost"):
            await deepseek(scope, receive, send)
        elif len(claude.requests) < 2:
            await claude(scope, receive, send)
        else:
            await body_of(receive)
            await send_json(send, 529, {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}})

    with serve(vendors, litellm.vendor_port):
        async with client_for(litellm) as http:
            conversation = Conversation(
                http, api, model="claude-or-deepseek", stream=streamed, prompt=secrets.token_hex(4)
            )
            if not litellm.is_wrapped:
                assert not await conversation.run(4)
                return
            assert all([await conversation.step() for _ in range(4)])
    assert (claude.verdicts, len(deepseek.requests), deepseek.verdicts[-1]) == ([Verdict.KEPT], 2, Verdict.KEPT)
    assert b"Let me think" not in deepseek.requests[0].body
    assert not any(
        issued.secret[4:40].encode() in each.body for issued in claude.requests for each in deepseek.requests
    )


@pytest.mark.parametrize("name", VENDORS)
def test_the_doctor_finds_losses_only_when_bare(litellm, name):
    code, table = diagnose(litellm.url, litellm.vendor_port, "--api-key", KEY, model=name)
    assert {api for _, api in table} >= {"chat", "messages", "responses"}
    assert code == (0 if litellm.is_wrapped else 1), table


@pytest.mark.parametrize("how", ["bare", "hook"])
def test_the_doctor_sets_off_no_fallback(tmp_path, how):
    paid, port = FakeVendor(refuses=False), free_port()
    with serve(paid) as paid_url:
        settings = config_for(port)
        deployment = {"model": "deepseek/deepseek-chat", "api_base": f"{paid_url}/v1", "api_key": "fake"}
        settings["model_list"].append({"model_name": "paid", "litellm_params": deployment})
        settings["router_settings"] = {"fallbacks": [{name: ["paid"]} for name in VENDORS]}
        server = start_litellm(tmp_path, settings, how, workers=1)
        try:
            runs = [doctor(server.url, port, "--api-key", KEY, model=name) for name in VENDORS]
        finally:
            server.kill()
    outcome = [run.returncode for run in runs], len(paid.requests)
    assert outcome == ([1 if how == "bare" else 0] * len(VENDORS), 0), "".join(run.stdout + run.stderr for run in runs)
