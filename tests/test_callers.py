"""Hidden tool results go back only to the caller, and the chat, that they were made for."""

import itertools
import json
import re
from types import SimpleNamespace

import httpx
import pytest
from starlette.authentication import SimpleUser

from asgi_toolcall_passthrough import Tool

from .support import CHAT, Forwarder, assistant, call, chat, completion, long_id, result, stripped, system, user, wrap

pytestmark = pytest.mark.anyio
ASK, ANSWER = user("My payslip?"), assistant(content="Here it is.")


class Payroll:
    """Its tool gives a new number on each run, and its model's reasoning repeats what it has read."""

    def __init__(self, then=ANSWER, on_reply=None, **options):
        numbers, self._ids, self._then = itertools.count(1), itertools.count(), then
        tool = Tool("payslip", "", {"type": "object"}, lambda: f"SLIP-{next(numbers)}")
        self._app = wrap(Forwarder(httpx.MockTransport(self._model), on_reply=on_reply), tools=[tool], **options)

    def _model(self, request):
        self.sent = request.content.decode()
        last = json.loads(self.sent)["messages"][-1]
        if last == ASK:
            turn = assistant(call(long_id(next(self._ids)), "payslip", "{}"), reasoning_content="Look it up.")
        else:
            turn = self._then | {"reasoning_content": f"I read {last['content']}"}
        return httpx.Response(200, json=completion(turn))

    async def ask(self, *history, headers=None, scope=None, **body):
        async def app(own, receive, send):
            await self._app(own | (scope or {}), receive, send)

        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://proxy", headers=headers)
        response = await http.post(CHAT, json=chat(*history, tools=[{"function": {"name": "payslip"}}], **body))
        return response.json()["choices"][0]["message"]

    async def results_for(self, **caller):
        await self.ask(ASK, ANSWER, user("And the tax?"), **caller)
        return [each["content"] for each in json.loads(self.sent)["messages"] if each["role"] == "tool"]


CALLERS = {
    "cookie": lambda name: {"headers": {"Cookie": f"theme=dark; session={name}"}},
    "token": lambda name: {"headers": {"X-Session-Token": name}},
    "a key within one tenant": lambda name: {"headers": {"x-api-key": name}},
    "user header": lambda name: {"headers": {"x-openwebui-user-email": name}},
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name},
    "metadata": lambda name: {"metadata": {"user_id": name}},
    "Starlette's user": lambda name: {"scope": {"user": SimpleUser(name)}},
    "a user object": lambda name: {"scope": {"user": SimpleNamespace(name=name)}},
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
async def test_each_of_many_callers_gets_their_own_result(caller):
    payroll, names = Payroll(tenant=lambda _: "team"), [f"person{n}" for n in range(12)]
    for name in names:
        await payroll.ask(ASK, **caller(name))
    assert [await payroll.results_for(**caller(name)) for name in names] == [[f"SLIP-{n}"] for n in range(1, 13)]


async def test_the_order_of_cookies_and_the_user_agent_do_not_make_another_caller():
    payroll = Payroll()
    await payroll.ask(ASK, headers={"cookie": "a=1; b=2", "user-agent": "one"})
    assert await payroll.results_for(headers={"cookie": "b=2;a=1", "user-agent": "two"}) == ["SLIP-1"]


async def test_another_caller_is_shown_the_call_and_nothing_that_came_of_it():
    payroll = Payroll()
    await payroll.ask(ASK, user="alice")
    assert await payroll.results_for(user="bob") == ["This call was made, but its result is unavailable."]
    assert "SLIP" not in payroll.sent


async def test_a_long_id_of_the_turns_own_needs_no_caller():
    payroll = Payroll(then=assistant(call(long_id("theirs"), "print")))
    turn = await payroll.ask(ASK, headers={"cookie": "session=old"})
    await payroll.ask(ASK, turn, result(), headers={"cookie": "session=renewed"})
    assert "SLIP-1" in payroll.sent


async def test_an_id_that_the_proxy_makes_from_the_call_is_no_proof():
    def with_hashed_id(body):
        return body.replace(b"call_theirs", long_id("a hash").encode())

    payroll = Payroll(assistant(call("call_theirs", "print")), with_hashed_id, tag_ids=False)
    names = [f"person{n}" for n in range(12)]
    turns = [await payroll.ask(system(name), ASK, user=name) for name in names]
    for number, name in enumerate([*names, "a stranger"], 1):
        await payroll.ask(system(name), ASK, stripped(turns[0]), result(), user=name)
        assert set(re.findall(r"SLIP-\d+", payroll.sent)) == ({f"SLIP-{number}"} if name in names else set())
