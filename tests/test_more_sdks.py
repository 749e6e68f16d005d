"""The real Ollama and Mistral SDKs, and a real server. Each loop is shown to fail through the bare proxy."""

import ollama
import pytest
from mistralai.client import Mistral
from mistralai.client.errors import MistralError

from asgi_toolcall_passthrough.testing import FakeVendor, Verdict

from .sdk_loops import ASK, SCHEMA
from .support import Forwarder, stripped, wrap

TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]


def ollama_loop(url, streamed, echoes):
    messages = [ASK]
    with ollama.Client(host=url, headers={"authorization": "Bearer key"}) as client:
        while True:
            reply = client.chat("qwen3", messages, tools=TOOLS, think=True, stream=streamed)
            pieces = [each.message for each in (reply if streamed else [reply])]
            text, thinking = ("".join(each.get(key) or "" for each in pieces) for key in ("content", "thinking"))
            calls = [call for each in pieces for call in each.tool_calls or ()]
            if not calls:
                return text
            kept = {"thinking": thinking} if echoes else {}
            messages.append({"role": "assistant", "content": text, "tool_calls": calls, **kept})
            messages += [{"role": "tool", "tool_name": call.function.name, "content": "sunny"} for call in calls]


def mistral_loop(url, streamed, echoes):
    messages, options = [ASK], {"model": "mistral-medium-latest", "tools": TOOLS, "reasoning_effort": "high"}
    with Mistral(api_key="key", server_url=url) as client:
        while True:
            if streamed:
                with client.chat.stream(messages=messages, **options) as stream:
                    pieces = [choice.delta for event in stream for choice in event.data.choices]
            else:
                pieces = [client.chat.complete(messages=messages, **options).choices[0].message]
            text, thinking, calls = "", [], {}
            for piece in pieces:
                for chunk in piece.content or ():  # a string's are its characters
                    text += chunk if isinstance(chunk, str) else getattr(chunk, "text", "")
                    thinking += [chunk] if getattr(chunk, "type", "") == "thinking" else []
                for position, call in enumerate(piece.tool_calls or ()):
                    if (first := calls.setdefault(call.index or position, call)) is not call:
                        first.function.arguments += call.function.arguments
            if not calls:
                return text
            messages.append(
                {"role": "assistant", "content": thinking if echoes else text, "tool_calls": [*calls.values()]}
            )
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls.values()]


def without_thinking(request):
    messages = [{key: value for key, value in each.items() if key != "thinking"} for each in request["messages"]]
    return request | {"messages": stripped(messages)}


@pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("echoes", [False, True], ids=["drops", "echoes"])
@pytest.mark.parametrize(("loop", "field"), [(ollama_loop, "thinking"), (mistral_loop, "thinking_chunks")])
def test_each_sdk_finishes_through_a_lossy_proxy(servers, loop, field, echoes, streamed):
    front, vendor = servers[0], FakeVendor(field, steps=3, parallel=2)
    front.app = Forwarder(vendor, on_request=without_thinking)
    with pytest.raises((ollama.ResponseError, MistralError)) as raised:
        loop(front.url, streamed, echoes)
    assert (raised.value.status_code, vendor.verdicts) == (400, [Verdict.MISSING])
    front.app = wrap(front.app)
    assert loop(front.url, streamed, echoes).startswith("It is sunny")
    assert vendor.verdicts == [Verdict.KEPT] * 3
    assert [each.status for each in vendor.requests] == [200, 400, 200, 200, 200, 200]
