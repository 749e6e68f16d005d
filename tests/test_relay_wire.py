"""The exact bytes on both sides of the relay, and what it does when either side is slow or goes away."""

import gzip
import json
import select
import signal
import socket
import struct
import sys
import threading
import time

import httpx
import pytest

from .processes import COMMAND, Server, wait_until
from .raw_http import OK, Listener, chunk
from .support import CHAT, chat, delta, sse, user

MODEL_CALL = b"POST %s?key=hunter2 HTTP/1.1" % CHAT.encode()
OTHER_CALL = b"POST /v1/files?key=hunter2 HTTP/1.1"
ASK = json.dumps(chat(user(), stream=True)).encode()
STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
)
(FRAME,) = sse(delta(content="a"))
both_kinds = pytest.mark.parametrize("call", [MODEL_CALL, OTHER_CALL], ids=["a model call", "other traffic"])


def relay_command(listener, *options):
    return [*COMMAND, "relay", "--upstream", f"http://{listener.address}", "--port", "{port}", *options]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    listener, folder = Listener(), tmp_path_factory.mktemp("relay")
    patient, hasty = (
        Server(folder, relay_command(listener, "--store", "memory://", "--timeout", seconds)) for seconds in (60, 1)
    )
    with listener.socket:
        yield listener, patient.ready(), hasty.ready()
    patient.kill()
    hasty.kill()


@pytest.fixture
def upstream(running):
    listener, *relays = running
    starts = [len(relay.log) for relay in relays]
    with listener:
        yield listener
    for relay, start in zip(relays, starts, strict=True):
        assert "hunter2" not in relay.log[start:] and "Traceback" not in relay.log[start:]


@pytest.fixture
def relay(running):
    return running[1]


@pytest.fixture
def hasty_relay(running):
    """Its timeout is one second."""
    return running[2]


def take_call(upstream):
    vendor = upstream.accept()
    vendor.head()
    vendor.read_until(ASK)
    return vendor


def fill(peer, piece):
    """Send until nothing more is taken for a while. False if 256 MB went through."""
    peer.socket.settimeout(0.5)
    try:
        for _ in range(256_000_000 // len(piece)):
            peer.send(piece)
    except TimeoutError:
        return True
    finally:
        peer.socket.settimeout(10)
    return False


# Requests


@pytest.mark.parametrize(
    ("method", "body"), [(b"GET", b""), (b"DELETE", b""), (b"POST", b"x"), (b"GET", b"x"), (b"REFRESH", b"x")]
)
def test_no_header_is_added_to_a_request(relay, upstream, method, body):
    upstream.ask(relay, method + b" /x HTTP/1.1", body=body)
    length = [b"content-length: 1"] if body else []
    assert upstream.accept().head() == [method + b" /x HTTP/1.1", b"Host: " + upstream.address.encode(), *length]


def test_a_model_call_gains_only_the_wish_for_a_plain_reply(relay, upstream):
    upstream.ask(relay, MODEL_CALL, b"accept-encoding: br", body=ASK)
    assert upstream.accept().head()[2:] == [b"content-length: %d" % len(ASK), b"accept-encoding: identity"]


@pytest.mark.parametrize("target", [b"/a%2fb/%7E%41/./c;d=1//?q=%2f+%zz&&x=[1]|{2}&y=a/b?c", b'/"a"/%E9:b@c?%E9'])
def test_the_target_is_not_tidied(relay, upstream, target):
    upstream.ask(relay, b"GET %s HTTP/1.1" % target)
    assert upstream.accept().head()[0] == b"GET %s HTTP/1.1" % target


@pytest.mark.parametrize("target", [b"/a#b", b"/a?b#c", "/é".encode(), "/a?é".encode(), b"/a?\xe9", b"*"])
def test_a_target_that_is_no_url_gets_a_400(relay, upstream, target):
    assert upstream.ask(relay, b"GET %s HTTP/1.1" % target).reply()[0] == 400


def test_repeated_long_empty_and_non_ascii_headers_pass_both_ways(relay, upstream):
    headers = [b"x-a: 1", b"x-b: ", b"x-a: 2", "x-title: café ☕".encode(), b"x-long: " + b"y" * 30_000]
    headers += [b"x-%d: 1" % n for n in range(300)] + [b"content-type: a/b", b"content-type: a/c"]
    own = [b"user-agent: mine", b"accept: a/b", b"accept-encoding: zstd", b'cookie: b="1 2";a', b"cookie: c=3"]
    client = upstream.ask(relay, b"GET / HTTP/1.1", *headers, *own)
    vendor = upstream.accept()
    assert vendor.head()[2:] == headers + own
    headers += [b"x-latin: caf\xe9", b"content-length: 0"]
    vendor.send(b"\r\n".join([b"HTTP/1.1 200 OK", b"connection: close", *headers, b"", b""]))
    assert client.head()[1:] == headers


def test_a_request_header_in_latin_1_arrives_in_utf_8(relay, upstream):
    upstream.ask(relay, b"GET / HTTP/1.1", b"x-title: caf\xe9")
    assert upstream.accept().head()[2:] == ["x-title: café".encode()]


@pytest.mark.parametrize("before", [b"", b"GET /_toolcall-passthrough/health HTTP/1.1\r\nhost: relay\r\n\r\n"])
def test_a_header_without_end_is_cut_off(relay, upstream, before):
    client = upstream.ask(relay, b"GET /_toolcall-passthrough/health HTTP/1.1")
    assert client.reply()[0] == 200
    client.send(before + b"GET / HTTP/1.1\r\nx-long: ")
    with pytest.raises(ConnectionError):
        fill(client, b"y" * 65536)


def test_a_post_that_offers_http_2_keeps_its_body_on_a_used_connection_too(relay, upstream):
    client = upstream.ask(relay, b"GET /_toolcall-passthrough/health HTTP/1.1")
    assert client.reply()[0] == 200
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAE"
    client.send(b"%s\r\nhost: relay\r\n%s\r\ncontent-length: %d\r\n\r\n%s" % (MODEL_CALL, offer, len(ASK), ASK))
    take_call(upstream).send(OK)
    assert client.reply() == (200, b"ok")


def test_an_http_1_0_client_gets_no_chunks(relay, upstream):
    client = upstream.ask(relay, b"POST /x HTTP/1.0", body=ASK)
    take_call(upstream).send(STREAM + chunk(FRAME) + chunk(b""))
    client.head()
    assert client.rest() == FRAME


@pytest.mark.parametrize("framing", [b"transfer-encoding: chunked", b"content-length: 6"])
def test_an_upload_is_streamed_and_may_pause_for_longer_than_the_timeout(hasty_relay, upstream, framing):
    one, two = (chunk(b"one"), chunk(b"two") + chunk(b"")) if b"chunked" in framing else (b"one", b"two")
    client = upstream.ask(hasty_relay, OTHER_CALL, framing, b"expect: 100-continue")
    assert client.head() == [b"HTTP/1.1 100 Continue"]
    client.send(one)
    vendor = upstream.accept()
    assert [line.lower() for line in vendor.head()[2:]] == [framing]
    assert vendor.read_until(one) == one
    time.sleep(1.3)
    client.send(two)
    assert vendor.read_until(two) == two
    vendor.send(OK)
    assert client.reply() == (200, b"ok")


def test_a_connection_serves_again_after_a_large_reply_and_a_pause(hasty_relay, upstream):
    client = upstream.ask(hasty_relay)
    vendor = upstream.accept()
    for size in (540_000, 600_000, 1_100_000):  # the fault needs a last read that fills the relay's buffer
        vendor.head()
        hasty_relay.signal(signal.SIGSTOP)
        sending = threading.Thread(
            target=vendor.send, args=[b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (size, b"x" * size)]
        )
        sending.start()
        sending.join(0.2)
        hasty_relay.signal(signal.SIGCONT)
        assert client.reply() == (200, b"x" * size)
        time.sleep(1.2)
        client = upstream.ask(hasty_relay)
    vendor.head()
    vendor.send(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok")
    assert client.reply() == (200, b"ok")


def test_an_upload_that_the_client_gives_up_is_not_passed_off_as_whole(relay, upstream):
    client = upstream.ask(relay, OTHER_CALL, b"transfer-encoding: chunked")
    client.send(chunk(b"one"))
    vendor = upstream.accept()
    vendor.read_until(chunk(b"one"))
    client.close()
    assert vendor.rest() == b""


def test_an_upload_waits_for_the_upstream_and_gets_its_early_answer(relay, upstream):
    client = upstream.ask(relay, OTHER_CALL, b"content-length: 999999999")
    assert fill(client, b"x" * 65536)
    vendor = upstream.accept()
    vendor.send(b"HTTP/1.1 413 Too Large\r\ncontent-length: 3\r\n\r\nbig")
    vendor.close()
    assert client.reply() == (413, b"big")


@pytest.mark.parametrize("method", [b"POST", b"PUT", b"GET"])
def test_a_request_is_never_sent_twice(relay, upstream, method):
    client = upstream.ask(relay, body=ASK)
    vendor = take_call(upstream)
    vendor.send(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
    assert client.reply() == (200, b"")
    client = upstream.ask(relay, method + b" /x?key=hunter2 HTTP/1.1", body=ASK)
    vendor.read_until(ASK)  # on the pooled connection
    vendor.close()
    assert client.reply()[0] == 502
    assert select.select([upstream.socket], [], [], 0)[0] == []


def test_there_is_no_limit_on_calls_at_once(relay, upstream):
    clients = [upstream.ask(relay, OTHER_CALL, body=ASK) for _ in range(150)]
    for vendor in [take_call(upstream) for _ in clients]:
        vendor.send(OK)
    assert {client.reply() for client in clients} == {(200, b"ok")}


# Replies


def test_a_compressed_reply_that_is_not_a_models_keeps_its_bytes(relay, upstream):
    client, body = upstream.ask(relay, OTHER_CALL, body=ASK), gzip.compress(b"a file")
    headers = [b"content-encoding: gzip", b"content-length: %d" % len(body)]
    take_call(upstream).send(b"\r\n".join([b"HTTP/1.1 200 OK", b"connection: close", *headers, b"", body]))
    assert (client.head()[1:], client.read_until(body)) == (headers, body)


def test_a_models_reply_that_comes_compressed_all_the_same_can_be_read(relay, upstream):
    client = upstream.ask(relay, MODEL_CALL, body=ASK)
    head = STREAM.replace(b"OK\r\n", b"OK\r\ncontent-encoding: gzip\r\n")
    take_call(upstream).send(head + chunk(gzip.compress(FRAME)) + chunk(b""))
    assert b"content-encoding: gzip" not in client.head()
    assert client.read_until(b"\r\n0\r\n\r\n") == chunk(FRAME) + chunk(b"")


@pytest.mark.parametrize(
    ("call", "status", "headers"),
    [
        (b"HEAD / HTTP/1.1", b"200 OK", [b"etag: 1", b"content-length: 5"]),
        (b"GET / HTTP/1.1", b"304 Not Modified", [b"etag: 1"]),
        (b"DELETE / HTTP/1.1", b"204 No Content", [b"etag: 1"]),
        (MODEL_CALL, b"204 No Content", []),
    ],
)
def test_a_reply_without_a_body_ends_at_once(relay, upstream, call, status, headers):
    client = upstream.ask(relay, call, body=ASK)
    etag = b"etag: 1\r\n" if headers else b""
    take_call(upstream).send(b"HTTP/1.1 %s\r\n%scontent-length: 5\r\nconnection: close\r\n\r\n" % (status, etag))
    assert [line for line in client.head() if not line.startswith(b"x-tool")] == [b"HTTP/1.1 " + status, *headers]
    client.send(b"GET /_toolcall-passthrough/health HTTP/1.1\r\nhost: relay\r\n\r\n")
    assert client.reply()[0] == 200


@pytest.mark.parametrize("status", [200, 400, 429, 503])
def test_a_model_call_can_have_an_empty_answer(relay, upstream, status):
    client = upstream.ask(relay, MODEL_CALL, body=ASK)
    take_call(upstream).send(b"HTTP/1.1 %d X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % status)
    assert client.reply() == (status, b"")


@pytest.mark.parametrize(
    "answer", [b"hunter2\r\n\r\n", b"HTTP/1.1 200 OK\r\nhunter2 x\r\n\r\n", b"HTTP/1.1 200 OK\r\nx: hunter2\r\n", b""]
)
def test_an_answer_that_is_not_http_gives_a_502_that_quotes_nothing(relay, upstream, answer):
    client = upstream.ask(relay, MODEL_CALL, b"authorization: Bearer hunter2", body=ASK)
    vendor = take_call(upstream)
    vendor.send(answer)
    vendor.close()
    status, body = client.reply()
    message = f"The relay got no answer from {upstream.address} (RemoteProtocolError)."
    assert (status, json.loads(body)["error"]["message"]) == (502, message)


@both_kinds
@pytest.mark.parametrize("ending", [b"", b"hunter2\r\n"], ids=["a hang-up", "a bad chunk"])
def test_a_reply_that_breaks_off_gives_its_last_bytes_and_no_end(relay, upstream, call, ending):
    client = upstream.ask(relay, call, body=ASK)
    vendor = take_call(upstream)
    vendor.send(STREAM)
    client.head()
    vendor.send(chunk(FRAME) + chunk(FRAME) + ending)
    vendor.close()
    lines = client.rest().split(b"\r\n")
    assert (b"".join(lines[1::2]), b"0" in lines) == (FRAME * 2, False)


@both_kinds
def test_a_reply_that_is_cut_before_it_is_first_read_still_gives_its_bytes(relay, upstream, call):
    client = upstream.ask(relay, call, body=ASK)
    vendor = take_call(upstream)
    relay.signal(signal.SIGSTOP)  # so that the bytes and the hang-up are found together
    vendor.send(STREAM + chunk(FRAME))
    vendor.close()
    relay.signal(signal.SIGCONT)
    client.head()
    assert client.rest() == chunk(FRAME)


@both_kinds
def test_a_slow_client_holds_the_upstream_back_and_still_gets_all_before_a_break(relay, upstream, call):
    client, frame = upstream.ask(relay, call, body=ASK), sse(delta(content="a" * 4000))[0]
    vendor = take_call(upstream)
    vendor.send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: 999999999\r\n\r\n")
    stream, sent = frame * 20_000, 0
    while sent < len(stream) and select.select([], [vendor.socket], [], 0.5)[1]:
        sent += vendor.socket.send(memoryview(stream)[sent:])
    assert sent < len(stream)
    vendor.close()
    is_chunked = b"transfer-encoding: chunked" in client.head()
    body = client.rest()
    assert not body.endswith(chunk(b""))
    arrived = len(b"".join(body.split(b"\r\n")[1::2]) if is_chunked else body)
    assert arrived // len(frame) == sent // len(frame) if call == MODEL_CALL else arrived == sent


@both_kinds
@pytest.mark.parametrize("is_reset", [False, True])
def test_a_reply_of_no_stated_length_is_whole_unless_it_ends_in_a_reset(relay, upstream, call, is_reset):
    client = upstream.ask(relay, call, body=ASK)
    vendor = take_call(upstream)
    vendor.send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + FRAME)
    client.read_until(chunk(FRAME))
    vendor.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
    vendor.close()
    assert client.socket.recv(99) == (b"" if is_reset else chunk(b""))


@both_kinds
@pytest.mark.parametrize("answer", [b"", STREAM + chunk(FRAME)], ids=["before the reply", "during it"])
def test_a_client_that_hangs_up_ends_the_upstream_call(relay, upstream, call, answer):
    client = upstream.ask(relay, call, body=ASK)
    vendor = take_call(upstream)
    vendor.send(answer)
    client.read_until(answer and FRAME)
    client.close()
    assert vendor.rest() == b""


# Timeouts


def test_the_timeout_is_for_silence_even_within_a_frame(hasty_relay, upstream):
    client = upstream.ask(hasty_relay, MODEL_CALL, body=ASK)
    vendor = take_call(upstream)
    for piece in (STREAM, *map(chunk, (FRAME[:9], FRAME[9:12], FRAME[12:15], FRAME[15:18], FRAME[18:], b""))):
        time.sleep(0.3)
        vendor.send(piece)
    assert client.reply() == (200, FRAME)


def test_an_upstream_that_does_not_read_the_request_gives_a_504_and_is_let_go(hasty_relay, upstream):
    body = json.dumps(chat(user("x" * 20_000_000))).encode()
    status, error = upstream.ask(hasty_relay, MODEL_CALL, body=body).reply()
    assert (status, b"(WriteTimeout)" in error) == (504, True)
    assert len(upstream.accept().rest()) < len(body)


# Processes


@pytest.mark.parametrize(("workers", "signal_number"), [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGTERM)])
def test_a_shutdown_lets_a_stream_finish_and_is_quiet(launch, upstream, workers, signal_number):
    server = launch(*relay_command(upstream, "--workers", workers)).ready()
    client = upstream.ask(server, MODEL_CALL, body=ASK)
    vendor = take_call(upstream)
    wait_until(lambda: server.log.count("startup complete") == workers)
    server.process.send_signal(signal_number)
    wait_until(lambda: "Waiting for connections to close" in server.log)
    vendor.send(STREAM.replace(b"connection: close\r\n", b"") + chunk(FRAME) + chunk(b""))
    assert client.reply() == (200, FRAME)
    server.process.wait(10)
    assert [line for line in server.log.splitlines() if not line.startswith("INFO")] == []


@pytest.mark.skipif(sys.platform == "win32", reason="uvloop does not run there")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "asyncio h11_impl"), ({"UVICORN_LOOP": "uvloop", "UVICORN_HTTP": "httptools"}, "uvloop httptools_impl")],
)
def test_a_users_app_gets_uvloop_and_httptools_only_on_request(launch, tmp_path, variables, expected):
    (tmp_path / "mine.py").write_text("""
import asyncio
from starlette.responses import PlainTextResponse

async def app(scope, receive, send):
    if scope["type"] == "http":
        loop = asyncio.get_running_loop()
        parser = asyncio.current_task().get_coro().cr_frame.f_globals["__name__"].rpartition(".")[2]
        await PlainTextResponse(f"{type(loop).__module__.partition('.')[0]} {parser}")(scope, receive, send)
""")
    server = launch(*COMMAND, "run", "mine:app", "--port", "{port}", environment=variables).ready()
    assert httpx.get(server.url).text == expected
