"""The relay as a reverse proxy."""

import contextlib
import gzip
import socket
import sys
import threading

import anyio
import httpx
import pytest
import websockets.sync.client

from asgi_toolcall_passthrough.testing import FakeVendor

from .processes import COMMAND, Server, free_port, wait_until
from .support import CHAT, MESSAGES, assistant, body_of, call, chat, delta, google, result, sse, stripped, user

HEALTH = "/_toolcall-passthrough/health"


@pytest.fixture(scope="module")
def relay(servers, tmp_path_factory):
    options = ["--upstream", f"{servers[1].url}/base/", "--port", "{port}", "--store", "memory://", "--timeout", "2"]
    server = Server(tmp_path_factory.mktemp("relay"), [*COMMAND, "relay", *options]).ready()
    yield server
    server.kill()


@pytest.fixture
def seen(servers):
    requests = []

    async def upstream(scope, receive, send):
        requests.append(scope | {"body": await body_of(receive)})
        headers = [
            (b"set-cookie", b"a=1"),
            (b"set-cookie", b"b=2"),
            (b"content-encoding", b"gzip"),
            (b"keep-alive", b"timeout=5"),
            (b"location", b"/x"),
        ]
        await send({"type": "http.response.start", "status": 307, "headers": headers})
        await send({"type": "http.response.body", "body": gzip.compress(b"moved")})

    servers[1].app = upstream
    return requests


def raw_request(server, target):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET %s HTTP/1.1\r\nHost: elsewhere.invalid\r\n\r\n" % target.encode())
        return int(connection.recv(999).split()[1])


def test_it_keeps_paths_queries_credentials_and_statuses_and_drops_hop_by_hop_headers(relay, seen):
    headers = {
        "authorization": "Bearer k",
        "connection": "x-hop",
        "x-hop": "1",
        "te": "trailers",
        "proxy-authorization": "p",
    }
    responses = [
        httpx.put(f"{relay.url}/v1/a%2Fb//c?key=secret&q=%20+", content=iter([b"one", b"two"]), headers=headers)
        for _ in range(2)
    ]
    first, second = seen
    assert (first["method"], first["raw_path"], first["query_string"], first["body"]) == (
        "PUT",
        b"/base/v1/a%2Fb//c",
        b"key=secret&q=%20+",
        b"onetwo",
    )
    sent = dict(second["headers"])
    assert sent[b"authorization"] == b"Bearer k" and not sent.keys() & {
        b"x-hop",
        b"te",
        b"proxy-authorization",
        b"cookie",
    }
    assert first["client"] == second["client"]  # one pooled connection
    response = responses[0]
    assert (response.status_code, response.text, response.headers.get_list("set-cookie")) == (
        307,
        "moved",
        ["a=1", "b=2"],
    )
    assert "keep-alive" not in response.headers and "secret" not in relay.log


def test_it_cannot_be_steered_to_another_host_or_out_of_its_base_path(relay, seen, servers):
    other = servers[0].url.removeprefix("http://")
    statuses = [
        raw_request(relay, target)
        for target in (f"//{other}/x", f"/@{other}", f"http://{other}/x", f"@{other}/x", "/../x", "/%2e%2E/x")
    ]
    assert statuses == [307, 307, 400, 400, 400, 400]
    assert {dict(each["headers"])[b"host"].decode() for each in seen} == {servers[1].url.removeprefix("http://")}


def test_an_upstream_that_is_down_gives_a_502_with_the_cause(launch):
    server = launch(*COMMAND, "relay", "--upstream", f"http://127.0.0.1:{free_port()}", "--port", "{port}").ready()
    response = httpx.post(server.url + MESSAGES, json=chat(user()))
    assert (response.status_code, response.json()["type"], "ConnectError" in response.text) == (502, "error", True)


def stalling(frames, left):
    async def upstream(scope, receive, send):
        await body_of(receive)
        if frames:
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
            )
            await send({"type": "http.response.body", "body": frames, "more_body": True})
        with anyio.move_on_after(10):
            await receive()
            left.set()

    return upstream


def test_an_upstream_that_stays_silent_gives_a_504(relay, servers):
    servers[1].app = stalling(b"", threading.Event())
    response = httpx.post(relay.url + CHAT, json=chat(user()))
    assert (response.status_code, "ReadTimeout" in response.text) == (504, True)


def test_a_stream_is_live_and_a_hang_up_reaches_the_upstream(relay, servers):
    (frame,), left = sse(delta(content="a")), threading.Event()
    servers[1].app = stalling(frame, left)
    with httpx.stream("POST", relay.url + CHAT, json=chat(user(), stream=True)) as response:
        assert next(response.iter_bytes()) == frame
    assert left.wait(1.5)  # before the relay's own timeout would


def test_a_stream_that_stalls_mid_frame_is_not_passed_off_as_whole(relay, servers):
    servers[1].app = stalling(b'data: {"choi', threading.Event())
    with pytest.raises(httpx.RemoteProtocolError):
        httpx.post(relay.url + CHAT, json=chat(user(), stream=True))


@pytest.mark.parametrize("hidden", [(), ("websockets", "wsproto")], ids=["with a library", "without"])
def test_a_websocket_gets_a_quiet_426(launch, servers, seen, hidden):
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); from asgi_toolcall_passthrough.cli import main; main()"
    server = launch(sys.executable, "-c", program, "relay", "--upstream", servers[1].url, "--port", "{port}").ready()
    with pytest.raises(websockets.InvalidStatus, match="426"):
        websockets.sync.client.connect(f"ws://127.0.0.1:{server.port}/v1/responses?key=hunter2", proxy=None)
    assert seen == []
    assert "WARNING" not in server.log and "hunter2" not in server.log


def test_an_offer_of_another_protocol_is_relayed_as_a_plain_request(relay, seen):
    response = httpx.get(relay.url + "/v1/models", headers={"connection": "Upgrade", "upgrade": "h2c"})
    assert (response.status_code, b"upgrade" in dict(seen[0]["headers"])) == (307, False)


def test_the_health_route_needs_no_key_and_never_reaches_the_upstream(relay, seen):
    assert httpx.get(relay.url + HEALTH).json() == {"status": "ok", "store_is_failing": False}
    requests = [("HEAD", HEALTH), ("POST", HEALTH), ("GET", HEALTH + "/?probe=1")]
    assert [httpx.request(method, relay.url + path).status_code for method, path in requests] == [200] * 3
    assert seen == []
    assert httpx.get(relay.url + "/health").status_code == 307  # that one is the upstream's


def test_the_health_route_tells_of_a_failing_store_and_stays_200(launch, servers, redis_server):
    servers[1].app = FakeVendor()
    options = ["--upstream", servers[1].url, "--port", "{port}", "--store", redis_server.url]
    server = launch(*COMMAND, "relay", *options).ready()
    redis_server.kill()
    assert httpx.post(server.url + CHAT, json=chat(user(), tools=[{"function": {"name": "weather"}}])).is_success
    response = httpx.get(server.url + HEALTH)
    assert (response.status_code, response.json()) == (200, {"status": "degraded", "store_is_failing": True})
    redis_server.start().ready()
    wait_until(lambda: httpx.get(server.url + HEALTH).json()["status"] == "ok")


def test_a_forward_proxy_is_shown_only_the_host(launch):
    with socket.create_server(("127.0.0.1", 0)) as forward_proxy:
        forward_proxy.settimeout(10)
        address = f"127.0.0.1:{forward_proxy.getsockname()[1]}"
        variables = {
            "HTTPS_PROXY": f"http://{address}",
            "https_proxy": f"http://{address}",
            "NO_PROXY": "",
            "no_proxy": "",
        }
        server = launch(
            *COMMAND, "relay", "--upstream", f"https://{address}", "--port", "{port}", environment=variables
        ).ready()
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"GET /v1/models?key=hunter2 HTTP/1.1\r\nhost: relay\r\n\r\n")
            with forward_proxy.accept()[0] as connection:
                in_clear = connection.recv(65536).decode()
    assert in_clear.startswith(f"CONNECT {address} HTTP/1.1\r\n") and "hunter2" not in in_clear


@pytest.mark.parametrize(
    ("variable", "value", "name", "is_passed_on"),
    [
        ("TENANT_HEADER", "X-User", "x-user", False),
        ("TENANT_HEADER", "X-Api-Key", "x-api-key", True),
        ("TENANT", "jwt:X-Assertion", "x-assertion", False),
        ("TENANT", "jwt", "authorization", True),
    ],
)
def test_the_tenant_header_stays_here_unless_it_is_the_credential(
    launch, servers, seen, variable, value, name, is_passed_on
):
    variables = {f"TOOLCALL_PASSTHROUGH_{variable}": value}
    server = launch(*COMMAND, "relay", "--upstream", servers[1].url, "--port", "{port}", environment=variables).ready()
    httpx.post(server.url + CHAT, json=chat(user()), headers={name: "alice"})
    assert (name.encode() in dict(seen[0]["headers"])) == is_passed_on


@pytest.mark.parametrize("name", ["content-md5", "content-digest", "x-amz-content-sha256"])
def test_a_request_with_a_digest_of_its_body_is_repaired_and_loses_the_digest(relay, servers, name):
    vendor = servers[1].app = FakeVendor()
    with httpx.Client(base_url=relay.url, headers={name: "x"}, trust_env=False) as http:
        shown = http.post(CHAT, json=chat(user(name))).json()["choices"][0]["message"]
        assert http.post(CHAT, json=chat(user(name), stripped(shown), result())).status_code == 200
    assert vendor.verdicts == ["kept"] and name not in vendor.requests[-1].headers


@pytest.mark.parametrize("is_signed_last", [True, False])
def test_a_stream_whose_every_frame_claims_to_be_the_last_is_recorded_although_it_never_ends(
    relay, servers, is_signed_last
):
    """With a signed call, the client goes on at once. Without, it waits until the relay gives up."""
    thoughts = [f"Thought {number}. " for number in range(13)]
    last = [delta("tool_calls", tool_calls=[call(index=0, extra_content=google(1))])] * is_signed_last
    frames = sse(*(delta("stop", reasoning_content=each) for each in thoughts), *last)

    async def vendor(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for frame in frames:
            await send({"type": "http.response.body", "body": frame, "more_body": True})
            await anyio.sleep(0.01)
        await anyio.sleep(3)

    servers[1].app, ask = vendor, user(f"Go {is_signed_last}")
    with httpx.Client(base_url=relay.url, trust_env=False) as http:
        with contextlib.suppress(httpx.RemoteProtocolError), http.stream("POST", CHAT, json=chat(ask)) as reply:
            any("tool_calls" in line for line in reply.iter_lines())
        checker = servers[1].app = FakeVendor(refuses=False)
        http.post(CHAT, json=chat(ask, assistant(*[call()] * is_signed_last, content=""), user()))
    assert checker.requests[-1].json["messages"][1]["reasoning_content"] == "".join(thoughts)
