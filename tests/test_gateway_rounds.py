"""Whose tool a call is, and what each round sends when the vendor refuses something."""

import json

import pytest

from asgi_toolcall_passthrough import Tool, WebSearch
from asgi_toolcall_passthrough.testing import FakeVendor, Say

from .gateway_clients import ChatClient, Index, MessagesClient, ResponsesClient
from .support import CHAT, MESSAGES, RESPONSES, Forwarder, body_of, http_for, receiver, user, wrap

pytestmark = pytest.mark.anyio
SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}, "maxProperties": 1.0}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
DESCRIPTION = "How many are left."
STOCK, DONE = Say(calls=[("stock", {"sku": "1"})]), Say("Done.")
LONG = "3" * 5000
SHORT = "3" * 1000 + "\n[The call was made. The rest of its result was left out here, because the context is full.]"
UNAVAILABLE = "This call was made, but its result is unavailable."
FULL = "This model's maximum context length is 65536 tokens."


class Shop:
    """A gateway with `stock` and a search. `refuses(request)` gives the words of a 400, if the vendor has any."""

    def __init__(self, path, streamed):
        self.path, self.streamed, self.runs, self.index, self.sent = path, streamed, [], Index(), []
        self.kind = {CHAT: ChatClient, MESSAGES: MessagesClient, RESPONSES: ResponsesClient}[path]
        self.refuses = lambda request: None

    def start(self, *says, returns="3", **options):
        says = iter(says)
        vendor = FakeVendor(None, script=lambda *_: next(says))

        async def stock(sku):
            self.runs.append(sku)
            return returns

        async def judging(scope, receive, send):
            self.sent.append(request := json.loads(await body_of(receive)))
            if words := self.refuses(request):
                await send({"type": "http.response.start", "status": 400})
                await send({"type": "http.response.body", "body": json.dumps({"error": {"message": words}}).encode()})
            else:
                await vendor(scope, receiver(request), send)

        tools = [Tool("stock", DESCRIPTION, SCHEMA, stock), WebSearch(self.index)]
        self.app = wrap(Forwarder(judging), tools=tools, **options)

    def function(self, name, schema=None, **more):
        spec = {"name": name, **more} | ({"input_schema" if self.path == MESSAGES else "parameters": schema})
        spec = {key: value for key, value in spec.items() if value is not None}
        return {CHAT: {"type": "function", "function": spec}, MESSAGES: spec}.get(
            self.path, {"type": "function"} | spec
        )

    def choice(self, kind):
        return {"type": kind} if self.path == MESSAGES else kind

    def forcing(self, name):
        return self.function(name) | ({"type": "tool"} if self.path == MESSAGES else {})

    async def ask(self, *later, **more):
        history = {"input" if self.path == RESPONSES else "messages": [user(), *later]}
        body = {"model": "m", "stream": self.streamed, "tools": [self.function("stock")]} | history | more
        return await http_for(self.app).post(self.path, json=body)

    async def ask_again(self):
        return await self.ask({"role": "assistant", "content": "Done."}, user("Sure?"))

    @property
    def choices(self):
        return [request.get("tool_choice") for request in self.sent]

    @property
    def results(self):
        return list(map(self.kind.results_in, self.sent))


@pytest.fixture(params=[False, True], ids=["buffered", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(params=[CHAT, MESSAGES, RESPONSES], ids=["chat", "messages", "responses"])
def shop(request, streamed):
    return Shop(request.param, streamed)


@pytest.mark.parametrize(
    ("description", "schema", "runs"),
    [
        (None, None, ["1"]),
        ("In other words.", None, ["1"]),
        (DESCRIPTION, SCHEMA | {"maxProperties": 1}, ["1"]),
        ("On this laptop.", SCHEMA, []),
        (None, SCHEMA, []),
        (DESCRIPTION, {"type": "object"}, []),
    ],
)
async def test_a_function_is_the_gateways_only_with_no_schema_or_its_own_declaration(shop, description, schema, runs):
    shop.start(STOCK, DONE)
    response = await shop.ask(tools=[shop.function("stock", schema, description=description)])
    assert (shop.runs, '"stock"' in response.text) == (runs, not runs)


@pytest.mark.parametrize(
    ("schema", "queries"),
    [(QUERY, ["pay"]), ({"properties": {"query": {}, "space": {}}}, []), ({"allOf": [QUERY]}, [])],
)
async def test_a_web_search_with_other_properties_stays_the_clients(shop, schema, queries):
    shop.start(Say(calls=[("web_search", {"query": "pay"})]), DONE)
    await shop.ask(tools=[shop.function("web_search", schema, description="Search.")])
    assert shop.index.queries == queries


@pytest.mark.parametrize("has_others", [False, True])
async def test_a_search_without_web_access_is_not_offered(streamed, has_others):
    shop = Shop(RESPONSES, streamed)
    shop.start(DONE)
    others = [shop.function("edit", QUERY)] * has_others
    search = {"type": "web_search", "external_web_access": False}
    await shop.ask(tools=[search, *others], tool_choice={"type": "web_search"})
    assert (shop.sent[0].get("tools"), shop.choices) == ((others, ["auto"]) if has_others else (None, [None]))


async def test_a_full_context_shortens_hidden_results_and_never_hides_their_calls(shop):
    shop.start(STOCK, DONE, returns=LONG)
    await shop.ask()
    shop.refuses = lambda _: FULL
    response = await shop.ask_again()
    assert shop.results[2:] == [[LONG], [SHORT], [UNAVAILABLE]]
    assert (response.status_code, response.json(), shop.runs) == (400, {"error": {"message": FULL}}, ["1"])


async def test_a_context_that_fills_within_a_loop_loses_the_oldest_result_first(shop):
    shop.start(STOCK, STOCK, DONE, DONE, returns=LONG)
    shop.refuses = lambda request: json.dumps(request).count(LONG) > 1 and FULL
    await shop.ask()
    await shop.ask_again()
    assert (shop.results[2:], shop.runs) == ([[LONG, LONG], [SHORT, LONG], [SHORT, LONG]], ["1", "1"])


async def test_after_any_other_refusal_the_calls_are_the_last_to_go(shop):
    shop.start(STOCK, DONE, DONE)
    await shop.ask()
    shop.refuses = lambda request: shop.kind.results_in(request) and "No."
    assert (await shop.ask_again()).status_code == 200
    assert shop.results[2:] == [["3"], [UNAVAILABLE], []]


async def test_a_forced_choice_that_is_refused_is_relaxed(shop):
    shop.start(STOCK, DONE)
    auto, forced = shop.choice("auto"), shop.forcing("stock")
    shop.refuses = lambda request: request["tool_choice"] != auto and "Thinking mode does not support this tool_choice"
    assert (await shop.ask(tool_choice=forced)).status_code == 200
    assert (shop.choices, shop.runs) == ([forced, auto, auto], ["1"])


async def test_a_refusal_to_force_the_clients_own_tool_goes_to_the_client(shop):
    shop.start()
    shop.refuses = lambda _: "Thinking mode does not support this tool_choice"
    tools = [shop.function("stock"), shop.function("edit", QUERY)]
    response = await shop.ask(tools=tools, tool_choice=shop.forcing("edit"))
    assert (response.status_code, len(shop.sent)) == (400, 1)


@pytest.mark.parametrize("has_own", [False, True])
async def test_the_last_round_keeps_its_tools_and_forbids_them_unless_the_client_has_some(shop, has_own):
    shop.start(STOCK, DONE, max_rounds=2)
    await shop.ask(tools=[shop.function("stock"), *[shop.function("edit", QUERY)] * has_own])
    assert shop.sent[1]["tools"] == shop.sent[0]["tools"]
    assert shop.choices == [None, None if has_own else shop.choice("none")]


async def test_a_vendor_that_cannot_forbid_tools_gets_the_last_round_without_that(shop):
    shop.start(STOCK, DONE, max_rounds=2)
    shop.refuses = lambda request: "tool_choice" in request and "toolChoice is not supported"
    assert (await shop.ask()).status_code == 200
    assert (shop.choices, shop.runs) == ([None, shop.choice("none"), None], ["1"])
