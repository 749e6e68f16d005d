"""Fetching pages, citing them, and tools that know their caller. Every page is on a loopback server of the test's."""

import gzip
import json
import sys

import anyio
import pytest
from starlette.responses import HTMLResponse, RedirectResponse, Response

from asgi_toolcall_passthrough import Hit, Tool, WebFetch, WebSearch, current_caller, mcp_tools
from asgi_toolcall_passthrough.gateway.addresses import is_permitted
from asgi_toolcall_passthrough.testing import Say, serve

from . import mcp_server
from .gateway_clients import ChatClient, Index, MessagesClient, ResponsesClient
from .support import RESPONSES, Rig, assistant, call, chat, completion, long_id, result, user
from .test_gateway import Gateway

pytestmark = pytest.mark.anyio
LOOPBACK = {"allowed_networks": ["127.0.0.1/32"]}
HTML = '<title>Tides</title><script>hidden()</script><h1>Höchststand</h1><a href="next">More</a>'
DECLARED = {
    MessagesClient: [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "web_fetch_20250910", "name": "web_fetch", "max_uses": None},
    ],
    ResponsesClient: [{"type": "web_search"}],
    ChatClient: [{"type": "function", "function": {"name": name}} for name in ("web_search", "web_fetch")],
}


@pytest.fixture
def site(servers):
    async def app(scope, receive, send):
        site.asked.append((scope["path"], dict(scope["headers"])[b"host"].decode()))
        page = site.pages.get(scope["path"], HTMLResponse(HTML))
        await (anyio.sleep(1) if page is None else page(scope, receive, send))

    site = servers[1]
    site.app, site.asked, site.pages = app, [], {}
    return site


async def results(tools, history, *rounds, **options):
    """What the model is told for these calls, one in each round."""
    rig = Rig(tools=tools, **options)
    replies = [
        completion(assistant(call(long_id(n), name, json.dumps(arguments))))
        for n, (name, arguments) in enumerate(rounds)
    ]
    declared = [{"type": "function", "function": {"name": name}} for name in dict(rounds)]
    sent = await rig.upstream(chat(*history, tools=declared), *replies, completion(assistant(content="Done.")))
    return [each["content"] for each in sent["messages"][len(history) :] if each["role"] == "tool"]


async def fetched(url, **options):
    return (await results([WebFetch(**options)], [user(f"Read {url}.")], ("web_fetch", {"url": url})))[0]


@pytest.mark.parametrize("address", ["8.8.8.8", "::ffff:8.8.8.8", "2606:4700::1111"])
def test_a_public_address_is_permitted(address):
    assert is_permitted(address)


@pytest.mark.parametrize(
    "address",
    "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1 224.0.0.1 "  # noqa: SIM905
    "255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2001::1 2002:a00:1:: fd00:ec2::254 fe80::1 ff0e::1".split(),
)
def test_any_other_address_is_not(address):
    assert not is_permitted(address)


async def test_a_page_comes_as_markdown_and_its_links_can_be_fetched_next(site):
    url = site.url
    told = await results(
        [WebFetch(**LOOPBACK)],
        [user(f"See [this]({url}/a/b#top), please.")],
        *[("web_fetch", {"url": url + path}) for path in ("/a/b", "/a/next")],
    )
    assert told[0] == f"Tides\n{url}/a/b\n\n# Höchststand\n\n[More]({url}/a/next)"
    assert site.asked == [(path, url.removeprefix("http://")) for path in ("/a/b", "/a/next")]


async def test_by_default_loopback_is_not_contacted(site):
    assert (await fetched(site.url), site.asked) == ("Error: This gateway does not fetch from that address.", [])


@pytest.mark.parametrize("by", ["network", "domain"])
async def test_a_redirect_is_checked_too(site, by):
    target = site.url.replace("127.0.0.1", "127.0.0.2") if by == "network" else site.url
    site.pages["/moved"] = RedirectResponse(f"{target}/private")
    blocked = ["127.0.0.1/private"] if by == "domain" else []
    assert "does not fetch" in await fetched(f"{site.url}/moved", blocked_domains=blocked, **LOOPBACK)
    assert [path for path, _ in site.asked] == ["/moved"]


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (RedirectResponse("/page"), "redirects too often"),
        (
            Response(gzip.compress(b"a" * 200_000), media_type="text/plain", headers={"content-encoding": "gzip"}),
            "too large",
        ),
        (Response(b"%PDF", media_type="application/pdf"), "neither HTML nor text"),
        (Response(status_code=404), "status 404"),
        (None, "TimeoutError"),
    ],
)
async def test_a_fetch_is_bounded(site, page, cause):
    site.pages["/page"] = page
    assert cause in await fetched(f"{site.url}/page", max_bytes=1000, timeout=20 if page else 0.2, **LOOPBACK)


async def test_a_page_is_read_in_its_own_charset(site):
    site.pages["/page"] = Response(
        gzip.compress("Höhe".encode("latin-1")),
        headers={"content-type": "text/plain; charset=ISO-8859-1", "content-encoding": "gzip"},
    )
    assert await fetched(f"{site.url}/page", **LOOPBACK) == f"{site.url}/page\n\nHöhe"


@pytest.mark.parametrize("origin", ["the model", "an echo of the model", "the system prompt", "a client's tool"])
async def test_a_url_that_the_model_made_up_is_not_fetched(site, origin):
    url = f"{site.url}/?secret=1"
    history = {
        "the model": [user(site.url), assistant(content=url), user()],
        "an echo of the model": [user(), assistant(call(arguments=json.dumps({"say": url}))), result(url)],
        "the system prompt": [{"role": "system", "content": url}, user()],
        "a client's tool": [user(), assistant(call()), result(json.dumps({"link": url}).replace("/", "\\/"))],
    }[origin]
    (told,) = await results([WebFetch(**LOOPBACK)], history, ("web_fetch", {"url": url}))
    assert (len(site.asked), told.startswith("Error: Only a URL")) == (
        (1, False) if origin == "a client's tool" else (0, True)
    )


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", DECLARED)
def test_an_sdk_reads_a_search_a_fetch_and_a_cited_answer_and_replays_them(servers, site, kind, streamed, has_record):
    class Local(Index):
        async def search(self, query, count, domains):
            return [Hit("A result", f"{site.url}/a", "High water.")]

    gateway, link = Gateway(servers[0], kind, streamed), f"[the tables [1]]({site.url}/a)"
    gateway.index, words = Local(), f"Höchststand, say {link}, and not [a blog](https://b.example/)."
    says = Say(calls=[("web_search", {"query": "tides"})]), Say(calls=[("web_fetch", {"url": f"{site.url}/a"})])
    client = gateway.start(*says, Say(words), Say("Bye."), tools=[WebFetch(**LOOPBACK)], declares=DECLARED[kind])
    answer = client.ask()
    assert answer.text == words
    if kind is MessagesClient:
        page = next(block.content for block in answer.raw.content if block.type == "web_fetch_tool_result")
        uses = answer.raw.usage.server_tool_use
        assert (page.url, page.content.title, uses.web_search_requests, uses.web_fetch_requests) == (
            f"{site.url}/a",
            "Tides",
            1,
            1,
        )
    else:
        if kind is ResponsesClient:
            assert [item.action.type for item in answer.raw.output if item.type == "web_search_call"] == [
                "search",
                "open_page",
            ]
            (cited,) = answer.raw.output[-1].content[0].annotations
            assert not streamed or sum(event.type.endswith("annotation.added") for event in client.events) == 1
        else:
            (cited,) = [each.url_citation for each in answer.raw.choices[0].message.annotations]
        assert (cited.url, cited.title, words[cited.start_index : cited.end_index]) == (f"{site.url}/a", "Tides", link)
    if not has_record:
        gateway.restart("memory://")
        if kind is MessagesClient:  # only the client's echo has the thinking now
            gateway.proxy.on_request = None
    assert client.follow_up(answer).text == "Bye."
    if has_record:
        gateway.assert_exact(3)
    assert ("# Höchststand" in "".join(gateway.results)) == (has_record or kind is MessagesClient)
    assert b"gateway_" not in gateway.vendor.requests[-1].body


async def test_a_clients_own_web_fetch_stays_beside_a_responses_search():
    own = {"type": "function", "name": "web_fetch", "parameters": {"properties": {"urls": {}}}}
    request = {"model": "m", "input": "Go.", "tools": [{"type": "web_search"}, own]}
    sent = await Rig(tools=[WebSearch(Index()), WebFetch()]).upstream(request, {"output": []}, path=RESPONSES)
    assert ([tool["name"] for tool in sent["tools"]], sent["tools"][1]) == (["web_search", "web_fetch"], own)


@pytest.mark.parametrize(("tenant", "name"), [(lambda scope: "acme", "acme"), (None, None)])
async def test_a_plain_tool_learns_its_caller_and_never_a_credential_as_its_name(tenant, name):
    def whoami():
        caller = current_caller()
        return [caller.tenant, caller.model, caller.scope["path"], repr(caller)]

    (told,) = await results([Tool("whoami", "", {}, whoami)], [user()], ("whoami", {}), tenant=tenant)
    label, *rest, shown = json.loads(told)
    assert rest == [chat()["model"], "/v1/chat/completions"] and "Bearer" not in shown
    assert label == name if name else len(bytes.fromhex(label)) == 8


@pytest.mark.parametrize(("tenant", "told"), [("staff", ["Three."]), ("guest", [])])
async def test_the_operator_chooses_tools_for_each_request(tenant, told):
    def choose(caller):
        return [Tool("stock", "", {}, lambda: "Three.")] if caller.tenant == "staff" else []

    assert await results(choose, [user()], ("stock", {}), tenant=lambda scope: tenant) == told


async def test_a_command_runs_once_for_a_loop_and_for_no_other():
    tools = mcp_tools([sys.executable, mcp_server.__file__], only=["count"])
    for _ in range(2):
        assert await results(tools, [user()], ("count", {}), ("count", {})) == ["call 1", "call 2"]


async def test_an_mcp_server_gets_each_callers_headers():
    inner, seen = mcp_server.scripted([{"name": "t", "inputSchema": {"type": "object"}}]), set()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        seen.add((headers.get(b"x-key"), headers.get(b"x-tenant")))
        await inner(scope, receive, send)

    with serve(app) as url:
        tools = mcp_tools(
            f"{url}/mcp", headers={"x-key": "ours"}, caller_headers=lambda caller: {"x-tenant": caller.tenant}
        )
        for name in ("ann", "bob"):
            seen.clear()
            assert await results(tools, [user()], ("t", {}), tenant=lambda scope, name=name: name) == ["t"]
            assert seen == {(b"ours", name.encode())}


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_responses_client_asks_for_an_mcp_server_by_label_and_its_url_is_not_contacted(
    servers, site, streamed, has_record
):
    declared = {
        "type": "mcp",
        "server_label": "math",
        "server_url": site.url,
        "require_approval": "never",
        "allowed_tools": ["divide"],
    }
    gateway = Gateway(servers[0], ResponsesClient, streamed)
    with serve(mcp_server.server.streamable_http_app()) as url:
        says = Say(calls=[("divide", {"a": 6, "name": 3})]), Say("Two."), Say("Bye.")
        client = gateway.start(*says, tools=mcp_tools(f"{url}/mcp", label="math"), declares=[declared])
        answer = client.ask()
    (item,) = [item for item in answer.raw.output if item.type == "mcp_call"]
    assert (item.server_label, item.name, item.output, item.status, site.asked) == (
        "math",
        "divide",
        "2.0",
        "completed",
        [],
    )
    assert [tool["name"] for tool in gateway.vendor.requests[0].json["tools"]] == ["divide"]
    if not has_record:
        gateway.restart("memory://")
    assert (client.follow_up(answer).text, gateway.results) == ("Bye.", ["2.0"])


async def test_an_mcp_call_that_needs_approval_is_refused():
    rig = Rig(tools=mcp_tools([sys.executable, mcp_server.__file__], label="math"))
    response = await rig.post(
        {"model": "m", "input": "Go.", "tools": [{"type": "mcp", "server_label": "math"}]}, path=RESPONSES
    )
    assert (response.status_code, rig.sent) == (400, []) and "require_approval" in response.text


async def test_nothing_of_the_models_own_spelling_goes_out_or_becomes_known(site):
    url = site.url
    calls = [("web_fetch", {"url": each}) for each in (f"{url}/%61# {url}/made-up", f"{url}/made-up")]
    told = await results([WebFetch(**LOOPBACK)], [user(f"{url}/a")], *calls)
    assert ("made-up" in told[0], "%61" in told[0], [path for path, _ in site.asked]) == (False, False, ["/a"])


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("请看U/a这个页面", "/a"),
        ("<U/a|docs>", "/a"),
        ("U/b,U/a", "/a"),
        ("~~U/a~~", "/a"),
        ("U/a\x1b[0m", "/a"),
        ("U/a\\_b?x=1\\u0026y=2&amp;z=3", "/a_b?x=1&y=2&z=3"),
        ("(U/m?ids=1,2,3,4,5,6,7,8,9,10).", "/m?ids=1,2,3,4,5,6,7,8,9,10"),
    ],
)
async def test_a_url_is_known_in_the_forms_that_people_and_tools_write(site, written, path):
    history = [user(written.replace("U/", f"{site.url}/"))]
    (told,) = await results([WebFetch(**LOOPBACK)], history, ("web_fetch", {"url": site.url + path}))
    assert told.startswith(f"Tides\n{site.url}{path}\n")


@pytest.mark.parametrize("html", ["<form><p>High water.</p></form>", "<hr><p>High water.</p><hr>"])
async def test_a_page_keeps_its_text_inside_a_form_or_after_a_rule(site, html):
    site.pages["/page"] = HTMLResponse(html)
    assert "High water." in await fetched(f"{site.url}/page", **LOOPBACK)


async def test_a_page_that_is_cut_says_so(site):
    assert (await fetched(site.url, max_characters=3, **LOOPBACK)).endswith(
        "# H\n[The page was cut here: it is too long.]"
    )


async def test_a_choice_among_allowed_tools_names_an_mcp_servers_functions():
    server = {"type": "mcp", "server_label": "math"}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [server]}
    request = {"model": "m", "input": "Go.", "tools": [server | {"require_approval": "never"}], "tool_choice": choice}
    rig = Rig(tools=mcp_tools([sys.executable, mcp_server.__file__], label="math", only=["count"], prefix="m_"))
    sent = await rig.upstream(request, {"output": []}, path=RESPONSES)
    assert sent["tool_choice"] == choice | {"tools": [{"type": "function", "name": "m_count"}]}
