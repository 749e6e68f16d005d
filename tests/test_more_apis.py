"""Tool loops on Bedrock, Ollama, Mistral, Interactions and Code Assist."""

from dataclasses import replace

import pytest

from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict
from asgi_toolcall_passthrough.testing.vendor_apis import ConverseApi, MessagesApi

from .support import Forwarder, http_for, wrap
from .test_doctor import without_state

pytestmark = pytest.mark.anyio
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
CLAUDES = {"messages": MessagesApi(), "converse": ConverseApi()}
# The client's API, the vendor's field and the model.
APIS = {
    "converse": ("converse", "reasoningContent", CLAUDE),
    "invoke": ("invoke", "thinking", CLAUDE),
    "ollama": ("ollama", "thinking", "qwen3:4b"),
    "mistral": ("chat", "thinking_chunks", "mistral-small-latest"),
    "interactions": ("interactions", "signature", "gemini-3-pro"),
    "code-assist": ("code-assist", "thoughtSignature", "gemini-3-pro"),
}
# The client's habit, and what the proxy does to a request.
LOSSES = {
    "dropping client": ("drops", None),
    "renaming client": ("renames", None),
    "lossy proxy": ("echoes", without_state),
}


@pytest.fixture(params=[False, True], ids=["buffered", "streamed"])
def streamed(request):
    return request.param


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", APIS)
async def test_a_loop_fails_bare_and_ends_exact_wrapped(name, loss, streamed):
    (api, field, model), (habit, on_request) = APIS[name], LOSSES[loss]
    vendor = FakeVendor(field, steps=3, parallel=2)
    proxy = Forwarder(vendor, on_request=on_request)

    assert not await Conversation(http_for(proxy), api, model=model, stream=streamed, habit=habit).run()
    assert (vendor.requests[-1].status, vendor.verdicts) == (400, [Verdict.MISSING])

    vendor.requests.clear()
    talk = Conversation(http_for(wrap(proxy)), api, model=model, stream=streamed, habit=habit)
    assert await talk.run()
    talk.ask("And tomorrow?")  # brings back the turn that has no call
    assert await talk.run()
    assert vendor.verdicts == [Verdict.KEPT] * 4
    assert [each.status for each in vendor.requests] == [200] * 5


@pytest.mark.parametrize("name", APIS)
async def test_a_loop_that_loses_nothing_reaches_the_vendor_byte_for_byte(name, streamed):
    api, field, model = APIS[name]
    vendor = FakeVendor(field, steps=3, parallel=2)
    talk = Conversation(http_for(wrap(Forwarder(vendor))), api, model=model, stream=streamed, habit="echoes")
    assert await talk.run()
    assert vendor.verdicts == [Verdict.KEPT] * 3
    assert [each.body for each in vendor.requests] == [each.request.content for each in talk.responses]


@pytest.mark.parametrize(("first", "second"), [("messages", "converse"), ("converse", "messages")])
async def test_the_fake_takes_claudes_thinking_back_in_the_other_api(first, second):
    vendor = FakeVendor("thinking")
    http = http_for(vendor)
    before, after = Conversation(http, first, model=CLAUDE, habit="echoes"), Conversation(http, second, model=CLAUDE)
    assert await before.step()
    (turn,) = CLAUDES[first].turns({"messages": before.history})
    (thinking,) = turn.state.values()
    reply = CLAUDES[second].whole(replace(turn, state={CLAUDES[second].fields[0]: thinking}), CLAUDE)
    after.history.append(reply["output"]["message"] if second == "converse" else reply)
    assert await after.step()
    assert vendor.verdicts == [Verdict.KEPT]
