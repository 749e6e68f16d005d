"""The gateway loop, with real SDKs and a real server, in each API."""

import json
import threading
import time

import anthropic
import anyio
import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from asgi_toolcall_passthrough import MemoryStore, Tool, WebSearch
from asgi_toolcall_passthrough.testing import FakeVendor, Say, Verdict

from .gateway_clients import SCHEMA, ChatClient, GeminiChatClient, Index, MessagesClient, ResponsesClient
from .support import MESSAGES, RESPONSES, Forwarder, body_of, error, events_of, http_for, receiver, stripped, wrap


def search(*queries, text="", stop=None):
    return Say(text, [("web_search", {"query": query}) for query in queries], stop)


class Gateway:
    """A gateway over a lossy proxy and a strict vendor, whose model says the given things in order."""

    def __init__(self, front, kind, streamed):
        self.front, self.kind, self.streamed, self.index, self.store = front, kind, streamed, Index(), MemoryStore()

    def start(self, *says, tools=(), declares=("web_search",), request=None, **options):
        says = iter(says)
        self.vendor = FakeVendor(self.kind.field, script=lambda *_: next(says), accepts_dummies=True)
        self.proxy = Forwarder(self.vendor, on_request=stripped)
        self.options = {"tools": [WebSearch(self.index), *tools], **options}
        self.restart(self.store)
        return self.kind(self.front.url, self.streamed, declares, **(request or {}))

    def restart(self, store):
        self.front.app = wrap(self.proxy, store=store, **self.options)

    @property
    def results(self):
        return self.kind.results_in(self.vendor.requests[-1].json)

    def assert_exact(self, turns):
        assert self.vendor.verdicts == [Verdict.KEPT] * turns
        assert {each.status for each in self.vendor.requests} == {200}


@pytest.fixture(params=[False, True], ids=["buffered", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(params=[MessagesClient, ChatClient, GeminiChatClient, ResponsesClient])
def gateway(request, servers, streamed):
    return Gateway(servers[0], request.param, streamed)


@pytest.fixture
def claude(servers, streamed):
    return Gateway(servers[0], MessagesClient, streamed)


@pytest.fixture
def gpt(servers, streamed):
    return Gateway(servers[0], ResponsesClient, streamed)


def test_a_model_that_calls_nothing_answers_in_one_round(gateway):
    answer = gateway.start(Say("Done.")).ask()
    assert (answer.text, answer.tokens, gateway.index.queries) == ("Done.", (10, 5), [])


def test_sequential_rounds_are_hidden_and_keep_their_fields_and_add_up(gateway):
    answer = gateway.start(search("one", text="Looking. "), search("two"), Say("Done.")).ask()
    assert answer.text == ("Looking. Done." if gateway.streamed else "Done.")
    tokens = (10 if gateway.kind is ResponsesClient else 30, 15)
    assert (answer.calls, answer.stop, answer.tokens) == ([], gateway.kind.text_stop, tokens)
    assert ["Fact about one." in gateway.results[0], "Fact about two." in gateway.results[1]] == [True, True]
    gateway.assert_exact(2)


def test_parallel_calls_run_at_once_up_to_the_limit(gateway):
    running, peaks = [], []

    async def slow(query):
        running.append(query)
        peaks.append(len(running))
        await anyio.sleep(0.02)
        running.remove(query)
        return query

    says = Say(calls=[("slow", {"query": str(n)}) for n in range(7)]), Say("Done.")
    assert gateway.start(*says, tools=[Tool("slow", "", SCHEMA, slow)], declares=["slow"]).ask().text == "Done."
    assert (max(peaks), gateway.results) == (5, list("0123456"))


def test_the_model_keeps_what_it_found_on_later_turns_and_on_other_workers(gateway):
    client = gateway.start(search("one", text="Looking. "), Say("Done."), search("two"), Say("Again."), Say("Third."))
    answer = client.follow_up(client.ask())
    gateway.restart(gateway.store)
    assert client.follow_up(answer).text == "Third."
    assert len(gateway.results) == 2
    gateway.assert_exact(4)


def test_a_mixed_round_returns_the_clients_call_and_the_model_gets_both_results(gateway):
    calls = [("web_search", {"query": "one"}), ("read_file", {}), ("web_search", {"query": "two"})]
    client = gateway.start(search("first"), Say(calls=calls), Say("Done."), declares=["web_search", "read_file"])
    answer = client.ask()
    assert ([name for _, name in answer.calls], answer.stop) == (["read_file"], gateway.kind.calls_stop)
    assert client.follow_up(answer).text == "Done."
    assert [each[-13:] for each in gateway.results[1:]] == ["ct about one.", "client result", "ct about two."]
    gateway.assert_exact(2)


def test_the_conversation_goes_on_when_the_record_of_a_mixed_round_is_gone(gateway):
    client = gateway.start(
        Say(calls=[("read_file", {}), ("web_search", {"query": "one"})]),
        Say("Done."),
        declares=["web_search", "read_file"],
    )
    answer = client.ask()
    gateway.restart(MemoryStore())
    assert client.follow_up(answer).text == "Done."
    assert gateway.results == ["client result"]


def test_failures_timeouts_and_malformed_input_become_error_results(gateway):
    tools = [Tool("hang", "", SCHEMA, lambda: anyio.sleep_forever()), Tool("long", "", SCHEMA, lambda: "é" * 999)]
    calls = [
        ("long", {}),
        ("web_search", {"query": "crash"}),
        ("hang", {}),
        ("web_search", {"query": 5}),
        ("web_search", '{"query": "cu'),
    ]
    client = gateway.start(
        Say(calls=calls),
        Say("Done."),
        tools=tools,
        declares=["web_search", "hang", "long"],
        tool_timeout=0.1,
        max_result_bytes=101,
    )
    assert client.ask().text == "Done."
    long, *errors = gateway.results
    assert len(long.encode()) <= 101 and long.startswith("éé") and "cut" in long
    for text, words in zip(errors, ["OSError", "timed out", "$.query", "not a JSON object"], strict=True):
        assert text.startswith("Error: ") and words in text and "secret" not in text
    assert b'\\"cu' not in gateway.vendor.requests[-1].body


def test_the_last_round_forbids_tools_and_a_call_in_it_is_dropped(gateway):
    answer = gateway.start(*(search(str(n), text=f"{n}") for n in range(10))).ask()
    assert ["none" in str(each.json.get("tool_choice")) for each in gateway.vendor.requests] == [False] * 9 + [True]
    assert (answer.text[-1], answer.calls, answer.stop, len(gateway.index.queries)) == (
        "9",
        [],
        gateway.kind.text_stop,
        9,
    )


def test_nothing_runs_from_a_truncated_round(gateway):
    answer = gateway.start(search("one", text="So", stop=gateway.kind.cut_stop)).ask()
    assert (answer.text, answer.calls, answer.stop, gateway.index.queries) == ("So", [], gateway.kind.cut_stop, [])


@pytest.mark.parametrize("failing_round", [1, 2])
def test_an_upstream_error_keeps_its_type_and_message(gateway, failing_round):
    client, body = gateway.start(search("one")), {"error": {"type": "slow_down", "message": "Too fast."}, "mine": 1}

    async def limited(scope, receive, send):
        if len(gateway.vendor.requests) + 1 < failing_round:
            await gateway.vendor(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 429})
        await send({"type": "http.response.body", "body": json.dumps(body).encode()})

    gateway.proxy = Forwarder(limited)
    gateway.restart(gateway.store)
    with pytest.raises((anthropic.APIError, openai.APIError)) as raised:
        client.ask()
    assert "slow_down" in str(raised.value.body) and "Too fast." in str(raised.value.body)
    if failing_round == 2 and not gateway.streamed:
        assert raised.value.response.headers["x-should-retry"] == "false"
    if failing_round == 1:
        assert (raised.value.status_code, raised.value.response.json(), gateway.index.queries) == (429, body, [])


def test_a_request_that_declares_no_gateway_tool_is_proxied_as_before(gateway):
    answer = gateway.start(Say(calls=[("WebSearch", {"query": "one"})]), declares=["WebSearch"]).ask()
    assert ([name for _, name in answer.calls], gateway.index.queries) == (["WebSearch"], [])


def test_a_disconnect_stops_the_loop(gateway):
    started, cancelled = threading.Event(), threading.Event()

    async def hang():
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    client = gateway.start(
        Say(calls=[("hang", {})]),
        Say("Never."),
        tools=[Tool("hang", "", SCHEMA, hang)],
        declares=["hang"],
        request={"timeout": 1.5},
    )
    with pytest.raises(Exception, match=r"(?i)time"):
        client.ask()
    assert started.is_set() and cancelled.wait(5)
    time.sleep(0.05)
    assert len(gateway.vendor.requests) == 1


NATIVE = {"type": "web_search_20250305", "name": "web_search"}


def test_each_round_is_the_clients_own_request_with_the_forced_choice_relaxed(claude):
    choice = {"type": "tool", "name": "web_search", "disable_parallel_tool_use": True}
    extras = {
        "tool_choice": choice,
        "extra_body": {"unknown": [1.5]},
        "extra_headers": {"anthropic-beta": "b1", "x-api-key": "k1"},
    }
    client, headers = claude.start(search("one", stop="end_turn"), Say("Done."), declares=[NATIVE], request=extras), []

    async def spying(scope, receive, send, proxy=claude.proxy):
        headers.append({key: value for key, value in scope["headers"] if key != b"content-length"})
        await proxy(scope, receive, send)

    claude.proxy = spying
    claude.restart(claude.store)
    client.ask()
    first, second = (each.json for each in claude.vendor.requests)
    assert (first["tool_choice"], first["unknown"], first["tools"][0].keys()) == (
        choice,
        [1.5],
        {"name", "description", "input_schema"},
    )
    assert second == first | {
        "messages": second["messages"],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    }
    assert headers == [headers[0] | {b"x-api-key": b"k1", b"anthropic-beta": b"b1"}] * 2


def test_native_search_shows_its_blocks_and_count_and_honours_its_limits(claude):
    declared = NATIVE | {"max_uses": 2, "blocked_domains": ["b.example"]}
    message = claude.start(search("one", "two"), search("three"), Say("Done."), declares=[declared]).ask().raw
    pair = ["server_tool_use", "web_search_tool_result"]
    assert [block.type for block in message.content] == [
        "thinking",
        *pair,
        *pair,
        "thinking",
        *pair,
        "thinking",
        "text",
    ]
    use, found = message.content[1:3]
    assert (use.id[:9], use.input, found.tool_use_id) == ("srvtoolu_", {"query": "one"}, use.id)
    assert [(hit.title, hit.url) for hit in found.content] == [("Title one", "https://a.example/page")]
    assert message.content[7].content.error_code == "max_uses_exceeded"
    assert (message.usage.server_tool_use.web_search_requests, claude.index.queries) == (2, ["one", "two"])


@pytest.mark.parametrize("query", ["one", "nothing", "crash"])
@pytest.mark.parametrize("record", ["kept", "gone", "undeclared"])
def test_native_blocks_are_translated_back_on_later_turns(claude, query, record):
    client = claude.start(search(query), Say("Done."), Say("More."), declares=[NATIVE])
    answer, results = client.ask(), claude.results
    claude.proxy.on_request = None
    claude.restart(MemoryStore() if record == "gone" else claude.store)
    client.options["tools"] = [] if record == "undeclared" else [NATIVE]
    assert client.follow_up(answer).text == "More."
    assert b"server_tool_use" not in claude.vendor.requests[-1].body
    assert claude.results == results or (query == "crash" and claude.results[0].startswith("Error: "))
    claude.assert_exact(2)


def test_count_tokens_gets_the_translated_request(claude):
    client, seen = claude.start(search("one"), Say("Done."), declares=[NATIVE]), []
    client.ask()

    async def counting(scope, receive, send):
        seen.append(json.loads(await body_of(receive)))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        await send({"type": "http.response.body", "body": b'{"input_tokens": 7}'})

    results, claude.proxy = claude.results, counting
    claude.restart(claude.store)
    api = anthropic.Anthropic(base_url=client.url, api_key="key").messages
    assert api.count_tokens(model="m", messages=client.history, tools=[NATIVE]).input_tokens == 7
    assert (MessagesClient.results_in(seen[0]), "input_schema" in seen[0]["tools"][0]) == (results, True)


def test_pause_turn_goes_to_the_client(claude):
    assert claude.start(search("one"), Say("Wait.", stop="pause_turn")).ask().stop == "pause_turn"


@pytest.mark.parametrize(
    ("more", "words"),
    [({"allowed_domains": ["a"], "blocked_domains": ["b"]}, "not both"), ({"max_uses": "2"}, "max_uses"), ({"allowed_domains": "a.example"}, "allowed_domains"), ({"allowed_callers": ["code"]}, "direct")],
)  # fmt: skip
def test_a_declaration_that_cannot_be_honoured_is_refused_by_name(claude, more, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        claude.start(declares=[NATIVE | more]).ask()


@pytest.mark.parametrize("record", ["kept", "gone"])
def test_responses_native_search_shows_items_that_are_translated_back(gpt, record):
    declared = {"type": "web_search", "filters": {"allowed_domains": ["a.example"]}}
    client = gpt.start(
        search("one"), Say("Done."), Say("More."), declares=[declared], request={"tool_choice": {"type": "web_search"}}
    )
    answer = client.ask()
    assert [item.type for item in answer.raw.output] == ["reasoning", "web_search_call", "reasoning", "message"]
    shown = answer.raw.output[1]
    assert (shown.status, shown.action.query, [s.url for s in shown.action.sources]) == (
        "completed",
        "one",
        ["https://a.example/page"],
    )
    assert [each.json["tool_choice"] for each in gpt.vendor.requests] == [
        {"type": "function", "name": "web_search"},
        "auto",
    ]
    gpt.proxy.on_request = None
    gpt.restart(MemoryStore() if record == "gone" else gpt.store)
    assert client.follow_up(answer).text == "More."
    assert "https://a.example/page" in gpt.results[0] and ("Fact about" in gpt.results[0]) == (record == "kept")
    gpt.assert_exact(2)


@pytest.mark.parametrize("record", ["kept", "gone"])
def test_previous_response_id_continues_from_the_last_round(gpt, record):
    mixed = Say(calls=[("web_search", {"query": "two"}), ("read_file", {})])
    client, kept = gpt.start(search("one"), mixed, Say("Done."), declares=["web_search", "read_file"]), {}

    async def stateful(scope, receive, send):
        request = json.loads(await body_of(receive))
        items = kept.get(request.get("previous_response_id"), []) + request["input"]
        answered = {item["call_id"] for item in items if "output" in item}
        if open_calls := [item["call_id"] for item in items if "arguments" in item and item["call_id"] not in answered]:
            response = httpx.Response(400, json=error(f"No tool output found for function call {open_calls[0]}.")[1])
        else:
            response = await http_for(gpt.vendor).post(RESPONSES, json=request | {"input": items})
            reply = events_of(response.content)[-1]["response"] if gpt.streamed else response.json()
            kept[reply["id"]] = items + reply["output"]
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.headers.raw})
        await send({"type": "http.response.body", "body": response.content})

    gpt.proxy = stateful
    gpt.restart(gpt.store)
    answer = client.ask()
    gpt.restart(MemoryStore() if record == "gone" else gpt.store)
    client.history, client.options["previous_response_id"] = [], answer.raw.id
    assert client.follow_up(answer).text == "Done."
    assert ("Fact about two." in str(gpt.results)) == (record == "kept")


def test_a_regenerated_reply_does_not_get_the_discarded_ones_rounds(gateway):
    client = gateway.start(search("one"), Say("Done."), Say("Done."), Say("More."))
    client.ask()
    del client.history[1:]
    assert client.follow_up(client.ask()).text == "More."
    assert gateway.results == []


def test_hidden_rounds_that_overflow_the_context_lose_their_results(gateway):
    client = gateway.start(search("one"), Say("Done."), Say("More."))
    answer = client.ask()

    async def small_context(scope, receive, send):
        request = json.loads(await body_of(receive))
        if "Fact about" in str(request):
            await send({"type": "http.response.start", "status": 400})
            await send({"type": "http.response.body", "body": b"prompt is too long"})
        else:
            await gateway.vendor(scope, receiver(request), send)

    gateway.proxy = Forwarder(small_context, on_request=stripped)
    gateway.restart(gateway.store)
    assert client.follow_up(answer).text == "More."


def test_the_fields_of_hidden_rounds_go_to_no_other_vendor(gateway):
    client = gateway.start(search("one"), Say("Done."), Say("More."))
    answer = client.ask()
    gateway.proxy.host, gateway.proxy.on_request, gateway.vendor.field, client.options["model"] = (
        "other.test",
        None,
        None,
        "other",
    )
    assert client.follow_up(answer).text == "More."
    assert [each.status for each in gateway.vendor.requests] == [200] * 3 and len(gateway.results) == 1


def test_an_app_that_bills_after_its_last_frame_is_not_cut_off(claude):
    client, billed = claude.start(search("one"), Say("Done.")), []

    async def billing(request):
        response = await http_for(claude.vendor).post(MESSAGES, content=await request.body())

        async def frames():
            yield response.content
            await anyio.sleep(0.02)
            billed.append(True)

        return StreamingResponse(frames(), media_type=response.headers["content-type"])

    claude.proxy = Starlette(routes=[Route(MESSAGES, billing, methods=["POST"])])
    claude.restart(claude.store)
    request = {"model": "m", "messages": client.history, "stream": claude.streamed, "tools": client.options["tools"]}
    assert b"message" in httpx.post(client.url + MESSAGES, json=request).content
    assert billed == [True, True]


def test_a_call_that_tool_choice_forbids_is_dropped(claude):
    answer = claude.start(search("one", text="So."), request={"tool_choice": {"type": "none"}}).ask()
    assert (answer.text, answer.calls, claude.index.queries) == ("So.", [], [])


def test_a_question_that_quotes_one_of_our_ids_is_only_text(claude):
    client = claude.start(search("one"), Say("Done."), declares=[NATIVE])
    client.history[0]["content"] = "What is srvtoolu_gateway_ab12?"
    assert client.ask().text == "Done."


def test_responses_max_tool_calls_bounds_native_searches(gpt):
    gpt.start(
        search("one", "two"), Say("Done."), declares=[{"type": "web_search"}], request={"max_tool_calls": 1}
    ).ask()
    assert gpt.index.queries == ["one"]


def test_between_one_callers_twins_the_calls_are_put_back_without_their_results(gateway):
    says = search("first"), search("from a result"), Say("Done.")
    client = gateway.start(*says, *says, Say("Second."))
    twin, answer = gateway.kind(client.url, client.streamed), client.ask()
    twin.ask()
    assert client.follow_up(answer).text == "Second."
    sent = gateway.vendor.requests[6]
    assert ["unavailable" in each for each in gateway.kind.results_in(sent.json)] == [True, True]
    assert not any(words in sent.body for words in (b"Fact about", b"from a result"))


def test_hidden_rounds_are_put_back_when_the_last_round_said_nothing(claude):
    client = claude.start(search("one", text="Looking."), Say(), Say("More."), declares=[NATIVE])
    claude.vendor.field = None
    answer = client.ask()
    sent = claude.vendor.requests[-1].json["messages"]
    assert client.follow_up(answer).text == "More."
    assert claude.vendor.requests[-1].json["messages"][:3] == sent
