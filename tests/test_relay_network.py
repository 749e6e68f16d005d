"""The relay's way out: forward proxies, and the certificates that it trusts. Every host is on loopback."""

import base64
import os
import select
import ssl
import subprocess

import pytest

from .processes import COMMAND
from .raw_http import OK, Listener, Peer

CALL = b"GET /v1/models?key=hunter2 HTTP/1.1"
LOGIN = b"proxy-authorization: Basic " + base64.b64encode("me:hunter2@é".encode())


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def upstream():
    with Listener() as listener, listener.socket:
        yield listener


@pytest.fixture
def proxy():
    with Listener() as listener, listener.socket:
        yield listener


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "cert.pem"]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    for command in ([*make, *names], ["openssl", "rehash", "."]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def tls(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "cert.pem", certificates / "key")
    return context


@pytest.fixture
def relay_to(launch):
    def start(url, **variables):
        environment = {name: str(value) for name, value in variables.items()}
        return launch(*COMMAND, "relay", "--upstream", url, "--port", "{port}", environment=environment)

    return start


@pytest.mark.parametrize(
    ("host", "variables", "is_proxied"),
    [
        ("127.0.0.1", {"HTTP_PROXY": "http://{proxy}"}, True),
        ("127.0.0.1", {"all_proxy": " {proxy} "}, True),
        ("127.0.0.1", {"HTTP_PROXY": "{proxy}", "ALL_PROXY": "socks5://{proxy}"}, True),
        ("127.0.0.1", {"HTTPS_PROXY": "{proxy}"}, False),
        ("127.0.0.1", {"ALL_PROXY": "{proxy}", "NO_PROXY": "a.invalid, *"}, False),
        ("127.0.0.1", {"ALL_PROXY": "{proxy}", "NO_PROXY": "::1,127.0.0.1:{port}"}, False),
        ("localhost", {"ALL_PROXY": "{proxy}", "no_proxy": "a.invalid , LocalHost"}, False),
        ("localhost", {"ALL_PROXY": "{proxy}", "NO_PROXY": "http://localhost"}, False),
        ("localhost", {"ALL_PROXY": "{proxy}", "NO_PROXY": "host,.localhost,localhost:1,https://localhost,"}, True),
    ],
)
def test_the_environment_chooses_the_proxy(relay_to, upstream, proxy, host, variables, is_proxied):
    variables = {name: value.format(proxy=proxy.address, port=upstream.port) for name, value in variables.items()}
    upstream.ask(relay_to(f"http://{host}:{upstream.port}", **variables).ready(), CALL)
    (called,), _, _ = select.select([upstream.socket, proxy.socket], [], [], 10)
    assert called is (proxy if is_proxied else upstream).socket


def test_a_plain_call_carries_the_proxys_login_each_time_and_nothing_from_netrc(relay_to, upstream, proxy, tmp_path):
    (tmp_path / ".netrc").write_text("default login someone password secret\n")
    variables = {"HTTP_PROXY": f"http://me:hunter2%40%C3%A9@{proxy.address}", "HOME": tmp_path}
    relay = relay_to(f"http://{upstream.address}", **variables).ready()
    address, connection = upstream.address.encode(), None
    for _ in range(2):
        client = proxy.ask(relay, b"GET /a%2fb?q=%2f+ HTTP/1.1", b"proxy-authorization: theirs")
        connection = connection or proxy.accept()
        assert connection.head() == [b"GET http://%s/a%%2fb?q=%%2f+ HTTP/1.1" % address, b"Host: " + address, LOGIN]
        connection.send(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        assert client.reply() == (200, b"")


def test_a_tunnel_keeps_the_call_from_the_proxy_and_the_login_from_the_upstream(
    relay_to, upstream, proxy, certificates, tls
):
    variables = {"HTTPS_PROXY": f"me:hunter2%40%C3%A9@{proxy.address}", "SSL_CERT_FILE": certificates / "cert.pem"}
    client = proxy.ask(relay_to(f"https://{upstream.address}", **variables).ready(), CALL, b"x-api-key: hunter2")
    tunnel, address = proxy.accept(), upstream.address.encode()
    in_clear = tunnel.head()
    assert in_clear[0] == b"CONNECT %s HTTP/1.1" % address and LOGIN in in_clear
    assert b"hunter2" not in b"".join(in_clear)
    tunnel.send(b"HTTP/1.1 200 OK\r\n\r\n")
    vendor = Peer(proxy.enter_context(tls.wrap_socket(tunnel.socket, server_side=True)))
    assert vendor.head() == [CALL, b"Host: " + address, b"x-api-key: hunter2"]
    vendor.send(OK)
    assert client.reply() == (200, b"ok")


def test_a_proxy_that_refuses_gives_a_502_without_the_login(relay_to, upstream, proxy):
    relay = relay_to(f"https://{upstream.address}", HTTPS_PROXY=f"http://me:hunter2@{proxy.address}").ready()
    client, tunnel = proxy.ask(relay, CALL), proxy.accept()
    tunnel.head()
    tunnel.send(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
    status, body = client.reply()
    assert (status, b"(ProxyError: 407)" in body, "hunter2" in relay.log + body.decode()) == (502, True, False)


@pytest.mark.parametrize("address", ["socks5://me:hunter2@127.0.0.1:1", "http://me:hunter2@127.0.0.1:port"])
def test_a_proxy_that_cannot_be_used_stops_the_start(relay_to, upstream, address):
    relay = relay_to(f"http://{upstream.address}", ALL_PROXY=address)
    assert relay.process.wait(30) != 0
    assert "ALL_PROXY must be an http" in relay.log and "hunter2" not in relay.log


@pytest.mark.parametrize("source", ["SSL_CERT_FILE", "SSL_CERT_DIR", "certifi"])
def test_it_trusts_the_roots_that_the_environment_names_or_else_certifis(
    relay_to, upstream, certificates, tls, tmp_path, source
):
    roots = certificates / "cert.pem"
    (tmp_path / "certifi.py").write_text(f"def where(): return {str(roots)!r}" if source == "certifi" else "")
    variables = {source: certificates if source == "SSL_CERT_DIR" else roots}  # `python -m` finds that certifi first
    client = upstream.ask(relay_to(f"https://{upstream.address}", **variables).ready())
    vendor = upstream.accept(tls)
    vendor.head()
    vendor.send(OK)
    assert client.reply() == (200, b"ok")


def test_a_certificate_that_is_not_trusted_gives_a_502_that_says_so(relay_to, upstream, tls):
    client = upstream.ask(relay_to(f"https://{upstream.address}").ready(), CALL)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        upstream.accept(tls)
    status, body = client.reply()
    assert (status, b"ConnectError: [SSL: CERTIFICATE_VERIFY_FAILED]" in body, b"hunter2" in body) == (502, True, False)


def test_a_handshake_that_stalls_gives_a_504(relay_to, upstream):
    relay = relay_to(f"https://{upstream.address}", TOOLCALL_PASSTHROUGH_TIMEOUT=0.5).ready()
    status, body = upstream.ask(relay, CALL).reply()
    assert (status, b"(ConnectTimeout)" in body) == (504, True)
