"""Tools, search backends and MCP servers, each run through the loop."""

import asyncio
import json
import sys
from urllib.parse import parse_qs

import pytest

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


async def run(tools, declared, *inputs, **request):
    """What the model is told for each input."""
    say = Say(calls=[(declared["name"], each) for each in inputs])
    vendor = FakeVendor(script=lambda step, _: Say("Done.") if step else say)
    await http_for(wrap(Forwarder(vendor), tools=tools)).post(MESSAGES, json=chat(user(), tools=[declared], **request))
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
        (lambda: Tool("t", "", SCHEMA, None), "run"),
        (lambda: SearXNG("searx:8080"), "url"),
        (lambda: Brave(None), "api_key"),
        (lambda: WebSearch("http://searx"), "backend"),
        (lambda: wrap(print, tools=[print]), "tools"),
        (lambda: wrap(print, tools=[Tool("t", "", SCHEMA, print)] * 2), "tools"),
        (lambda: wrap(print, tools=[Tool("t", "", SCHEMA, print)], observe=True), "observe"),
        (lambda: wrap(print, max_rounds=0), "max_rounds"),
        (lambda: mcp_tools([sys.executable, "-c", "pass"]), "server"),
    ],
)
def test_a_bad_tool_fails_at_start_up_and_names_the_cause(make, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        make()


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
