"""A store that is set up wrongly stops the start. One that is away is noticed, and so is its return."""

import logging
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import traceback

import httpx
import pytest
import redis
from prometheus_client import REGISTRY

from asgi_toolcall_passthrough import MemoryStore, Store
from asgi_toolcall_passthrough.prometheus import count_event
from asgi_toolcall_passthrough.stores.redis import RedisStore
from asgi_toolcall_passthrough.testing import FakeVendor

from .processes import COMMAND, free_port, redis_command, wait_until
from .support import ROOT, Rig, assistant, chat, completion, user, wrap
from .test_stores import FOLLOW_UP, ISSUED, survives

pytestmark = pytest.mark.anyio
GAUGE = "toolcall_passthrough_store_failing"
COMMANDS = ["get", "set", "lpush", "lrange", "ltrim", "pttl", "pexpire"]


def refusal_of(store):
    with pytest.raises(ValueError) as caught:
        wrap(FakeVendor(), store=store)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


def admin_of(server):
    return redis.Redis("127.0.0.1", server.port)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_refused_setting_stops_the_start_and_is_named(launch):
    address = f"127.0.0.1:{launch(*redis_command('--requirepass', 'hunter2-right')).ready().port}"
    for url, cause in [
        (f"redis://:hunter2@{address}", "refused the password"),
        (f"redis://:hunter2@{address}?protocol=2", "refused the password"),
        (f"redis://nobody:hunter2-right@{address}", "refused the password"),
        (f"redis://{address}", "refused the password"),
        (f"redis://{address}?protocol=2", "refused the password"),
        (f"redis://:hunter2-right@{address}/99", "database number"),
        (f"redis://:hunter2-right@{address}?sockettimeout=1", "'sockettimeout' in the Redis URL is unknown"),
        (f"redis://:hunter2-right@{address}?socket_timeout=soon", "'socket_timeout'"),
        (f"redis://:hunter2-right@{address}?encoding=runes", "an option in the Redis URL has a wrong value"),
        (f"redis://:hunter2-right@{address}?max_bytes=1000", "maxmemory"),
        (f"redis://:hunter2-right@{address}?max_age=hunter2", "max_age must be a number"),
        (f"redis://{address}?password=a&hunter2=b", "an option in the Redis URL is unknown"),
        (f"redis://:hunter2/b@{address}", "check the host, port and options"),
        (f"rediss://:hunter2@{address}?ssl_ca_certs=/no/such.pem", "ssl_ca_certs"),
    ]:
        assert cause in refusal_of(url), url
    assert "refused the password" in refusal_of(RedisStore(f"redis://:hunter2@{address}"))


async def test_an_acl_must_allow_the_documented_commands_and_needs_no_more(redis_server):
    def allow(commands, keys="toolcall-passthrough:*"):
        with admin_of(redis_server) as admin:
            rules = ["reset", "on", ">hunter2", f"~{keys}", *(f"+{name}" for name in commands)]
            admin.execute_command("ACL", "SETUSER", "us", *rules)
        return f"redis://us:hunter2@127.0.0.1:{redis_server.port}"

    for missing in COMMANDS:
        assert "ACL forbids" in refusal_of(allow(set(COMMANDS) - {missing}))
    assert "ACL forbids" in refusal_of(allow(COMMANDS, keys="others:*"))
    assert await survives(allow(COMMANDS))


async def test_a_clusters_acl_must_also_allow_the_commands_that_find_its_nodes(launch):
    options = ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-announce-ip", "127.0.0.1"]
    server = launch(*redis_command(*options)).ready()
    url = f"redis://us:hunter2@127.0.0.1:{server.port}"
    with admin_of(server) as admin:
        admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: admin.cluster("info")["cluster_state"] == "ok")
        allowed = [f"+{name}" for name in (*COMMANDS, "info", "command")]
        admin.execute_command("ACL", "SETUSER", "us", "on", ">hunter2", "~toolcall-passthrough:*", *allowed)
        assert "ACL forbids" in refusal_of(url)
        admin.execute_command("ACL", "SETUSER", "us", "+cluster|slots")
    assert await survives(url)


def test_a_certificate_that_is_not_trusted_stops_the_start(launch, tmp_path):
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "k.pem", "-out", "c.pem"]
    subprocess.run([*make, "-subj", "/CN=test"], cwd=tmp_path, check=True, capture_output=True)
    tls = ["--port", "0", "--tls-port", "{port}", "--tls-cert-file", "c.pem", "--tls-key-file", "k.pem"]
    server = launch(*redis_command(*tls, "--tls-auth-clients", "no")).ready()
    assert "certificate is not trusted" in refusal_of(f"rediss://:hunter2@127.0.0.1:{server.port}")


@pytest.mark.parametrize("form", [str, RedisStore])
async def test_decode_responses_in_the_url_does_no_harm(redis_server, form):
    assert await survives(form(f"{redis_server.url}?decode_responses=true"))


def test_a_good_start_is_silent_and_leaves_no_key(redis_server, caplog):
    assert not wrap(FakeVendor(), store=redis_server.url).store_is_failing
    with admin_of(redis_server) as admin:
        wait_until(lambda: admin.keys() == [])
    assert warnings_in(caplog) == []


async def test_an_unreachable_store_warns_at_the_start_and_is_used_once_it_is_up(redis_server, caplog):
    redis_server.kill()
    rig = Rig(store=redis_server.url)
    assert rig.app.store_is_failing
    await rig.post(chat(user()), completion(ISSUED))
    redis_server.start()
    wait_until(lambda: not rig.app.store_is_failing)
    assert (await Rig(store=redis_server.url).upstream(FOLLOW_UP))["messages"][1] == ISSUED
    assert ["Redis cannot be reached" in line for line in warnings_in(caplog)] == [True]


def test_a_store_that_never_answers_does_not_hold_up_the_start_for_its_socket_timeout(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        app = wrap(FakeVendor(), store=f"redis://127.0.0.1:{silent.getsockname()[1]}?socket_timeout=999")
        app.close()
    assert ["no answer in time" in line for line in warnings_in(caplog)] == [True]


def test_a_store_that_is_still_loading_only_warns(launch, caplog):
    slowly = ["--key-load-delay", "20000", "--loading-process-events-interval-bytes", "1024"]
    server = launch(*redis_command(*slowly)).ready()
    with admin_of(server) as admin:
        admin.mset({str(number): os.urandom(2000) for number in range(5000)})
        admin.save()
    server.kill()
    app = wrap(FakeVendor(), store=f"redis://127.0.0.1:{server.start().ready().port}")
    app.close()
    assert ["still loading" in line for line in warnings_in(caplog)] == [True]


async def test_a_password_that_is_refused_later_is_named_in_the_log(launch, caplog):
    server = launch(*redis_command("--requirepass", "hunter2")).ready()
    rig = Rig(store=f"redis://:hunter2@127.0.0.1:{server.port}")
    with redis.Redis("127.0.0.1", server.port, password="hunter2") as admin:
        admin.config_set("requirepass", "rotated")
        admin.client_kill_filter(_type="normal", skipme=True)
        await rig.post(FOLLOW_UP)
        admin.config_set("requirepass", "hunter2")
    wait_until(lambda: not rig.app.store_is_failing)
    assert "refused the password" in caplog.text and "hunter2" not in caplog.text


def test_a_store_that_comes_up_late_and_refuses_the_password_says_so(launch, caplog):
    server = launch(*redis_command("--requirepass", "another"))
    server.kill()
    app = wrap(FakeVendor(), store=f"redis://:hunter2@127.0.0.1:{server.port}")
    server.start()
    wait_until(lambda: "refused the password" in caplog.text)
    app.close()
    assert (app.store_is_failing, len(warnings_in(caplog))) == (True, 2)


class Flaky(Store):
    """A user's own store, which knows nothing of the start-up check."""

    def __init__(self, failing):
        self.inner, self.failing = MemoryStore(), failing

    def read(self, keys):
        if self.failing == "read":
            raise OSError
        return self.inner.read(keys)

    def write(self, entries):
        if self.failing == "write":
            raise OSError
        self.inner.write(entries)

    def purge(self):
        self.inner.purge()


@pytest.mark.store_deadline
@pytest.mark.parametrize("operation", ["read", "write"])
async def test_the_gauge_follows_an_outage_and_its_end_with_no_traffic(operation):
    store = Flaky(None)
    rig = Rig(store=store)
    await rig.post(chat(user()), completion(ISSUED))
    store.failing = operation
    # The record is too large for the backlog, so no missed write is left to show that the store is back.
    reply = assistant(content="Hi.", reasoning_content="x" * 70_000_000)
    await rig.post(chat(user("Hello"), assistant(content="Hello."), user()), completion(reply))
    for event in rig.events:
        count_event(event)
    assert (rig.app.store_is_failing, REGISTRY.get_sample_value(GAUGE)) == (True, 1)
    store.failing = None
    wait_until(lambda: rig.counts["store_recovered"])
    count_event(rig.events[-1])
    assert (rig.app.store_is_failing, REGISTRY.get_sample_value(GAUGE)) == (False, 0)


async def test_a_damaged_record_does_not_set_the_gauge(tmp_path):
    url = f"sqlite:///{tmp_path}/records.db"
    assert await survives(url)
    with sqlite3.connect(tmp_path / "records.db") as database:
        database.execute("UPDATE records SET value = zeroblob(length(value))")
    rig = Rig(store=url)
    await rig.post(FOLLOW_UP)
    for event in rig.events:
        count_event(event)
    assert (rig.counts["store_fault"], REGISTRY.get_sample_value(GAUGE)) == (1, 0)


PRELOAD = """
import os, sys, time
from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing import FakeVendor

app = ToolCallPassthroughMiddleware(FakeVendor(), store=sys.argv[1])
if os.fork():
    os.wait()
else:
    print("failing in the worker:", app.store_is_failing, flush=True)
    while app.store_is_failing:
        time.sleep(0.05)
    print("back in the worker", flush=True)
"""


def test_a_worker_that_is_forked_while_the_store_hangs_sees_it_return(launch, redis_server):
    redis_server.signal(signal.SIGSTOP)
    master = launch(sys.executable, "-c", PRELOAD, f"{redis_server.url}?socket_timeout=999", cwd=ROOT)
    wait_until(lambda: "failing in the worker: True" in master.log)
    redis_server.signal(signal.SIGCONT)
    wait_until(lambda: "back in the worker" in master.log)


def test_the_gauge_covers_all_workers_and_forgets_one_that_died_in_the_outage(launch, redis_server, servers):
    def gauge():
        return re.findall(rf"^{GAUGE} (.*)", httpx.get(f"http://127.0.0.1:{metrics}", trust_env=False).text, re.M)

    metrics = free_port()
    redis_server.kill()
    options = ["--port", "{port}", "--workers", 2, "--metrics-port", metrics, "--store", redis_server.url]
    relay = launch(*COMMAND, "relay", "--upstream", servers[1].url, *options, cwd=ROOT)
    wait_until(lambda: relay.log.count("Started server process") == 2)
    assert gauge() == ["1.0"]
    os.kill(int(re.findall(r"server process \[(\d+)", relay.log)[0]), signal.SIGKILL)
    wait_until(lambda: relay.log.count("Started server process") == 3)
    redis_server.start()
    wait_until(lambda: gauge() == ["0.0"])
