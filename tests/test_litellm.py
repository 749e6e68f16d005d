"""The real LiteLLM proxy, offline, with two workers. `.ci/litellm` installs it and runs these."""

import json
import os
import secrets
from itertools import product
from pathlib import Path

import httpx
import pytest

from asgi_toolcall_passthrough import SQLiteStore
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict, serve

from .processes import Server, free_port, wait_until
from .support import ROOT, TAG
from .test_doctor import diagnose

pytestmark = [pytest.mark.litellm, pytest.mark.anyio, pytest.mark.timeout(900)]
KEY = f"sk-{secrets.token_hex(16)}"
OFFLINE = {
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
HABITS = ("echoes", "drops", "renames")


def start_litellm(folder, vendor_port, how, workers=2):
    programs, base = (
        Path(os.environ.get("LITELLM_ENV", ROOT / ".venv-litellm")).absolute() / "bin",
        f"http://127.0.0.1:{vendor_port}",
    )
    models = [
        {"model_name": name, "litellm_params": each | {"api_base": base + path, "api_key": "fake"}}
        for name, (_, each, path) in VENDORS.items()
    ]
    config = folder / "config.yaml"
    config.write_text(
        json.dumps({"model_list": models, "router_settings": {"num_retries": 0, "disable_cooldowns": True}})
    )
    address, environment = ["--host", "127.0.0.1", "--port", "{port}"], OFFLINE | {"XDG_STATE_HOME": str(folder)}
    if how == "module":
        command = [programs / "uvicorn", "examples.litellm_wrapper:app", *address, "--workers", workers]
        environment |= {"CONFIG_FILE_PATH": str(config), "PYTHONPATH": str(ROOT)}
    else:
        command = [programs / "litellm", "--config", config, *address, "--num_workers", workers]
        environment |= (
            {"LITELLM_WORKER_STARTUP_HOOKS": "asgi_toolcall_passthrough.litellm:mount"} if how == "hook" else {}
        )
    server = Server(folder, command, environment)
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
    server = start_litellm(folder, port, request.param)
    server.folder = folder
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
            # When it translates them, LiteLLM garbles parallel calls that stream with no index, as Gemini's do.
            vendor.parallel = 1 if name == "gemini-compatible" and streamed and api != "chat" else 2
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
                SQLiteStore(litellm.folder / "asgi-toolcall-passthrough/records.db").purge()
                http.params = {"key": "another tenant"}
                assert await conversation.run(), (api, streamed)
                assert vendor.verdicts[-1] is Verdict.KEPT
            assert len(set(TAG.findall(json.dumps(conversation.history)))) == 3
    assert not any(TAG.search(each.body.decode()) for each in vendor.requests)


@pytest.mark.parametrize("name", VENDORS)
def test_the_doctor_finds_losses_only_when_bare(litellm, name):
    code, table = diagnose(litellm.url, litellm.vendor_port, "--api-key", KEY, model=name)
    assert {api for _, api in table} >= {"chat", "messages", "responses"}
    assert code == (0 if litellm.is_wrapped else 1), table
