"""The fake Gemini and the translator, as the README uses them."""

import pytest
from starlette.testclient import TestClient

from asgi_toolcall_passthrough.testing import serve

from .proxies import example

BASH = {"name": "Bash", "input_schema": {"type": "object"}}
ASK = {"role": "user", "content": "List the files"}
CAME_BACK = "My thought signature came back exactly as I issued it"


@pytest.fixture
def translator(monkeypatch):
    with serve(example("fake_gemini", monkeypatch).app) as url:
        yield example("starlette_translator", monkeypatch, UPSTREAM_URL=url)


def ask(http, messages, tools=(BASH,)):
    return http.post("/v1/messages", json={"model": "m", "max_tokens": 99, "tools": tools, "messages": messages})


def run_ls(http, messages):
    """Answer the model's call, and return its next reply. `messages` grows."""
    [call] = ask(http, messages).json()["content"]
    assert (call["name"], call["input"]["command"]) == ("Bash", "ls")
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "README.md"}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return ask(http, messages)


def test_the_fake_gemini_refuses_the_bare_translator(translator):
    with TestClient(translator.proxy) as http:
        reply = run_ls(http, [ASK])
    assert reply.status_code == 400
    assert "missing a thought_signature" in reply.text


def test_the_fake_gemini_confirms_its_signature_on_each_user_turn_when_wrapped(translator):
    messages = [ASK]
    with TestClient(translator.app) as http:
        for _ in range(2):
            content = run_ls(http, messages).json()["content"]
            assert content[0]["text"].startswith(CAME_BACK)
            messages += [{"role": "assistant", "content": content}, ASK]


def test_the_fake_gemini_claims_nothing_when_it_can_make_no_call(translator):
    with TestClient(translator.app) as http:
        assert ask(http, [ASK], tools=[]).json()["content"][0]["text"].startswith("I was offered no shell tool")


def test_the_fake_gemini_lists_a_model_and_calls_a_tool_of_open_webui(monkeypatch):
    http = TestClient(example("fake_gemini", monkeypatch).app)
    [model] = http.get("/v1beta/openai/models").json()["data"]
    tools = [{"type": "function", "function": {"name": "calculate_timestamp"}}]
    reply = http.post("/v1beta/openai/chat/completions", json={"model": model["id"], "tools": tools, "messages": [ASK]})
    [call] = reply.json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "calculate_timestamp"


def test_the_fake_gemini_speaks_the_native_api_too(monkeypatch):
    http = TestClient(example("fake_gemini", monkeypatch).app)
    contents = [{"role": "user", "parts": [{"text": "List the files"}]}]

    def generate():
        body = {"contents": contents, "tools": [{"functionDeclarations": [{"name": "run_shell_command"}]}]}
        return http.post("/v1beta/models/m:generateContent", json=body).json()["candidates"][0]["content"]

    result = {"functionResponse": {"name": "run_shell_command", "response": {}}}
    contents += [generate(), {"role": "user", "parts": [result]}]
    assert generate()["parts"][0]["text"].startswith(CAME_BACK)


@pytest.mark.parametrize(
    "more",
    [
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda text: {"system": text},
        lambda text: {"tools": [BASH | {"description": text}]},
    ],
    ids=["message", "system", "tool"],
)
def test_the_translator_counts_a_token_for_four_bytes(translator, more):
    def count(text):
        reply = http.post("/v1/messages/count_tokens?beta=true", json={"model": "m", "messages": [ASK]} | more(text))
        return reply.json()["input_tokens"]

    with TestClient(translator.app) as http:
        assert count("a" * 401) - count("a") == count("a" + "ü" * 200) - count("a") == 100
