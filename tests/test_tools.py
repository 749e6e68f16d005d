"""Tools, search backends and MCP servers, each run through the loop."""

import asyncio
import json
import sys
import threading
from urllib.parse import parse_qs

import anyio
import pytest
from mcp import MCPError
from starlette.responses import RedirectResponse

from asgi_toolcall_passthrough import (
    Brave,
    Hit,
    SearchBackend,
    SearXNG,
    Tavily,
    Tool,
    ToolError,
    WebSearch,
    YouCom,
    mcp_tools,
)
from asgi_toolcall_passthrough.testing import FakeVendor, Say, serve

from . import mcp_server
from .gateway_clients import SCHEMA, MessagesClient
from .proxies import example
from .support import MESSAGES, Forwarder, body_of, chat, http_for, user, wrap

pytestmark = pytest.mark.anyio
NATIVE = {"type": "web_search_20250305", "name": "web_search"}


async def run(tools, declared, *inputs, options=None, **request):
    """What the model is told for each input."""
    say = Say(calls=[(declared["name"], each) for each in inputs])
    vendor = FakeVendor(script=lambda step, _: Say("Done.") if step else say)
    app = wrap(Forwarder(vendor), tools=tools, **options or {})
    await http_for(app).post(MESSAGES, json=chat(user(), tools=[declared], **request))
    assert vendor.requests[0].json["tools"][0]["input_schema"]["properties"]
    return MessagesClient.results_in(vendor.requests[-1].json)


async def by_keyword(query):
    return {"got": query}


def refusing(query):
    raise ToolError("Try another word.")


async def cancelled_inside(query):
    raise asyncio.CancelledError


class Callable:
    async def __call__(self, arguments):
        return arguments["query"]


@pytest.mark.parametrize(
    ("function", "told"),
    [(cancelled_inside, "Error: The tool failed (CancelledError)."), (lambda query, admin="no": admin, "no"), (by_keyword, '{"got":"x"}'), (lambda query: query, "x"), (lambda args: args["query"], "x"), (lambda **kw: [*kw], '["query"]'), (Callable(), "x"), (refusing, "Error: Try another word.")],
)  # fmt: skip
async def test_any_function_can_be_a_tool(function, told):
    assert await run([Tool("t", "A tool.", SCHEMA, function)], {"name": "t"}, {"query": "x", "admin": "yes"}) == [told]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Tool("no spaces", "", SCHEMA, print), "name"),
        (lambda: Tool("t", "", {"type": "thing"}, print), "input_schema"),
        (lambda: Tool("t", "", {"pattern": r"\p{L}"}, print), "input_schema"),
        (lambda: Tool("t", "", SCHEMA, None), "run"),
        (lambda: SearXNG("searx:8080"), "url"),
        (lambda: Brave(None), "api_key"),
        (lambda: WebSearch("http://searx"), "backend"),
        (lambda: wrap(print, tools=[print]), "tools"),
        (lambda: wrap(print, tools=[Tool("t", "", SCHEMA, print)] * 2), "tools"),
        (lambda: wrap(print, tools=[Tool("t", "", SCHEMA, print)], observe=True), "observe"),
        (lambda: wrap(print, max_rounds=0), "max_rounds"),
        (lambda: mcp_tools([sys.executable, "-c", "pass"]), "server"),
        (lambda: mcp_tools([sys.executable, mcp_server.__file__], prefix="a b"), "prefix"),
    ],
)
def test_a_bad_tool_fails_at_start_up_and_names_the_cause(make, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        make()


async def test_plain_tools_take_none_of_the_apps_threads():
    apps_threads, together = anyio.to_thread.current_default_thread_limiter(), threading.Barrier(50)

    def borrowed(query):
        together.wait(10)  # more at once than AnyIO's 40
        return apps_threads.borrowed_tokens

    tools, options = [Tool("t", "", SCHEMA, borrowed)], {"max_parallel_tools": 50}
    assert await run(tools, {"name": "t"}, *[{"query": "x"}] * 50, options=options) == ["0"] * 50


@pytest.mark.parametrize("refused", [0, 3])
async def test_only_the_first_64_calls_of_a_round_run(refused):
    ran, queries = [], [str(number) for number in range(64 + refused)]

    async def echo(query):
        ran.append(query)
        return query

    told = await run([Tool("t", "", SCHEMA, echo)], {"name": "t"}, *({"query": query} for query in queries))
    assert told == queries[:64] + ["Error: The call was not made: at most 64 calls run in one turn."] * refused
    assert sorted(ran, key=int) == queries[:64]


NO_ROOM = "Error: The call was made, but its result is left out: this turn's results are too long."
CUT = "\n[The result was cut here: it is too long.]"


@pytest.mark.parametrize(
    ("queries", "told"),
    [
        (["a 3000", "b 3000", "c 2000", "d 1"], ["a" * 3000, NO_ROOM, "c" * 2000, NO_ROOM]),
        (["é 2000", "é 501"], ["é" * 2000, NO_ROOM]),
        (["! 3000", "! 3000"], ["Error: " + "!" * 3000, NO_ROOM]),
        (["a 9000"], ["a" * (5000 - len(CUT)) + CUT]),
    ],
    ids=["in the calls' order", "counted in bytes", "errors count", "a lone result is cut"],
)
async def test_a_rounds_results_fit_in_max_body_bytes(queries, told):
    async def repeat(query):
        letter, count = query.split()
        await anyio.sleep(0.05 if letter == "a" else 0)
        if letter == "!":
            raise ToolError(letter * int(count))
        return letter * int(count)

    tools, inputs = [Tool("t", "", SCHEMA, repeat)], [{"query": query} for query in queries]
    assert await run(tools, {"name": "t"}, *inputs, options={"max_body_bytes": 5000}) == told


@pytest.fixture
def service(servers):
    """A search service on loopback. It keeps each request, and answers with `reply`."""

    class Service:
        url, status, reply, requests = servers[1].url, 200, None, []

        async def __call__(self, scope, receive, send):
            body, query = await body_of(receive), parse_qs(scope["query_string"].decode())
            sent = json.loads(body) if body else {key: value for key, (value,) in query.items()}
            self.requests.append((scope["method"], scope["path"], sent, dict(scope["headers"])))
            await send(
                {"type": "http.response.start", "status": self.status, "headers": [(b"location", b"/elsewhere")]}
            )
            await send({"type": "http.response.body", "body": json.dumps(self.reply).encode()})

    servers[1].app = Service()
    return servers[1].app


PAGES = [{"title": "Kept", "url": "https://docs.a.example/x"}, {"title": "Dropped", "url": "https://b.example/"}]
QUERY, LISTED = "ü & count=1 #x", {"include_domains": ["a.example"]}


@pytest.mark.parametrize(
    ("make", "expected", "header", "reply"),
    [
        (SearXNG, ("GET", "/search", {"q": QUERY, "format": "json"}), {}, {"results": [p | {"content": "Text.", "publishedDate": "2027"} for p in PAGES]}),
        (lambda url: Brave("k", url=url), ("GET", "/res/v1/web/search", {"q": QUERY, "count": "20", "text_decorations": "false"}), {b"x-subscription-token": b"k"}, {"web": {"results": [p | {"description": "Text.", "page_age": "2027"} for p in PAGES]}}),
        (lambda url: Tavily("k", url=url), ("POST", "/search", {"query": QUERY, "max_results": 20, **LISTED}), {b"authorization": b"Bearer k"}, {"results": [p | {"content": "Text.", "published_date": "2027"} for p in PAGES]}),
        (lambda url: YouCom("k", url=url), ("POST", "/v1/search", {"query": QUERY, "count": 20, **LISTED}), {b"x-api-key": b"k"}, {"results": {"web": [{}, *(p | {"snippets": ["Text."], "page_age": "2027"} for p in PAGES)]}}),
    ],
    ids=["SearXNG", "Brave", "Tavily", "YouCom"],
)  # fmt: skip
async def test_each_backend_speaks_its_api_and_follows_no_redirect(service, make, expected, header, reply):
    service.reply, tools, declared = (
        reply,
        [WebSearch(make(service.url + "/"))],
        NATIVE | {"allowed_domains": ["A.example"]},
    )
    assert await run(tools, declared, {"query": QUERY}) == ["1. Kept\nhttps://docs.a.example/x\n2027\nText."]
    service.status = 302
    assert (await run(tools, declared, {"query": QUERY}))[0].endswith("answered 302.")
    assert [each[:3] for each in service.requests] == [expected] * 2
    assert header.items() <= service.requests[0][3].items()


async def test_searxng_with_all_engines_down_is_a_failure_and_with_no_hits_is_not(service):
    for down, told in [([["google", "timeout"]], "Error: "), ([], "No results.")]:
        service.reply = {"results": [], "unresponsive_engines": down}
        assert (await run([WebSearch(SearXNG(service.url))], NATIVE, {"query": "x"}))[0].startswith(told)


async def test_a_query_cannot_steer_searxng(service):
    service.reply = {"results": []}
    await run([WebSearch(SearXNG(service.url))], NATIVE, {"query": "!!g css !important :fr a!b"})
    assert service.requests[0][2]["q"] == '"!!g" css "!important" ":fr" a!b'


@pytest.mark.parametrize(
    ("domain", "url", "is_covered"),
    [
        ("a.example", "https://www.A.example.:8443/", True),
        ("a.example", "https://not-a.example/", False),
        ("a.example", "https://a.example@b.example/", False),
        ("a.example", "https://b.example\\@a.example/", False),
        ("https://a.example/", "https://a.example", True),
        ("bücher.example", "https://xn--bcher-kva.example/", True),
        ("a.example/blog", "https://a.example/%62log/1", True),
        ("a.example/*/docs", "https://a.example/v2/api", False),
    ],
)
async def test_domain_lists_are_enforced_on_results(domain, url, is_covered):
    class One(SearchBackend):
        async def search(self, query, count, domains):
            return [Hit("Page", url, "")]

    for key, is_shown in [("allowed_domains", is_covered), ("blocked_domains", not is_covered)]:
        for tool, declared in [
            (WebSearch(One()), NATIVE | {key: [domain]}),
            (WebSearch(One(), **{key: [domain]}), NATIVE),
        ]:
            assert (await run([tool], declared, {"query": "x"}) != ["No results."]) == is_shown


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_a_real_mcp_servers_tool_runs_and_a_clients_server_is_never_contacted(service, over):
    with serve(mcp_server.server.streamable_http_app()) as url:
        tools = mcp_tools([sys.executable, mcp_server.__file__] if over == "stdio" else f"{url}/mcp", prefix="math_")
        theirs = [{"type": "url", "url": service.url, "name": "theirs"}]
        told = await run(tools, {"name": "math_divide"}, {"a": 6, "name": 4}, {"a": 1, "name": 0}, mcp_servers=theirs)
    assert (told[0], told[1][:7], service.requests) == ("1.5", "Error: ", [])


def listed(name="t", query=None, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": {"query": query or {}}}, **more}


async def test_an_mcp_tool_with_an_odd_name_is_renamed_and_called_by_its_own():
    names = {"a/b": "a_b_07f4401c", "a_b": "a_b", "repo/list": "repo_list", "x" * 200: "x" * 55 + "_7ecb6ba6"}
    with serve(mcp_server.scripted([listed(name) for name in names])) as url:
        tools = mcp_tools(f"{url}/mcp")
        assert [tool.name for tool in tools] == list(names.values())
        assert [tool.name for tool in mcp_tools(f"{url}/mcp", only=["a/b"])] == [names["a/b"]]
        for theirs, ours in names.items():
            assert await run(tools, {"name": ours}, {}) == [theirs]


@pytest.mark.parametrize(
    ("tool", "told"),
    [
        (listed(query={"pattern": r"^\p{L}+$"}), "t"),
        (listed(query={"required": True}), "t"),
        (listed(query={"$ref": "#/$defs/missing"}), "t"),
        (listed(outputSchema={"type": "object", "properties": {"name": {"pattern": r"\p{L}"}}}), "t"),
        (listed(query={"type": "integer"}), "Error: Invalid input at $.query: 'é' is not of type 'integer'"),
    ],
    ids=["an ECMAScript pattern", "an older draft", "a broken reference", "an odd output schema", "a usable schema"],
)
async def test_only_a_schema_that_python_cannot_apply_is_left_to_the_mcp_server(tool, told):
    with serve(mcp_server.scripted([tool])) as url:
        tools = mcp_tools(f"{url}/mcp")
        assert tools[0].input_schema == tool["inputSchema"]
        assert await run(tools, {"name": "t"}, {"query": "é"}) == [told]


def result(*blocks, **more):
    return {"content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in blocks], **more}


LINK = {"type": "resource_link", "uri": "file:///q1.csv", "name": "q1"}


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (MCPError(-32602, "The date is past."), "Error: The date is past."),
        (MCPError(-32602, "Bad input.", {"field": "date"}), 'Error: Bad input.\n{"field":"date"}'),
        (result("Busy.", structuredContent={"wait": 5}, isError=True), 'Error: Busy.\n{"wait":5}'),
        (result("See:", LINK), "See:\n[q1](file:///q1.csv)"),
        (result(LINK | {"title": "Sales", "description": "By week."}), "[Sales](file:///q1.csv): By week."),
        (result({"type": "resource", "resource": {"uri": "file:///a", "text": "Hi."}}), "file:///a\nHi."),
        (result({"type": "resource", "resource": {"uri": "file:///a", "blob": "AA=="}}), "file:///a\n[binary content left out]"),
        (result({"type": "image", "data": "AA==", "mimeType": "image/png"}), "[image content left out]"),
        (result("One row.", structuredContent={"rows": [7]}), 'One row.\n{"rows":[7]}'),
        (result("", structuredContent={"result": []}), '{"result":[]}'),
        (result('{"rows": [7]}', structuredContent={"rows": [7]}), '{"rows": [7]}'),
    ],
)  # fmt: skip
async def test_what_an_mcp_server_says_reaches_the_model_once(reply, told):
    with serve(mcp_server.scripted([listed()], reply)) as url:
        assert await run(mcp_tools(f"{url}/mcp"), {"name": "t"}, {}) == [told]


async def test_a_list_from_the_python_mcp_sdk_is_not_told_twice():
    with serve(mcp_server.server.streamable_http_app()) as url:
        assert await run(mcp_tools(f"{url}/mcp"), {"name": "factors"}, {"a": 4}) == ["1\n2\n4"]


async def test_the_model_is_not_told_where_an_mcp_server_has_moved(service):
    server, has_moved = mcp_server.scripted([listed()]), False

    async def app(scope, receive, send):
        answer = RedirectResponse(f"{service.url}/secret/mcp") if has_moved and scope["type"] == "http" else server
        await answer(scope, receive, send)

    with serve(app) as url:
        tools, has_moved = mcp_tools(f"{url}/mcp"), True
        assert await run(tools, {"name": "t"}, {}) == ["Error: The tool failed (MCPError)."]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_example_gives_claude_codes_request_a_search_on_gemini(servers, service, monkeypatch, streamed):
    service.reply = {"results": PAGES}
    vendor = FakeVendor(script=lambda step, _: Say("Done.") if step else Say(calls=[("web_search", {"query": "x"})]))
    with serve(vendor) as url:
        monkeypatch.setitem(
            sys.modules, "examples.starlette_translator", example("starlette_translator", monkeypatch, UPSTREAM_URL=url)
        )
        servers[0].app = example("search_gateway", monkeypatch, SEARXNG_URL=service.url).app
        message = MessagesClient(servers[0].url, streamed, [NATIVE | {"max_uses": 8}]).ask().raw
    assert [block.type for block in message.content] == ["server_tool_use", "web_search_tool_result", "text"]
    assert (message.usage.server_tool_use.web_search_requests, vendor.verdicts) == (1, ["kept"])
