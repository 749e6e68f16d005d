"""Each store, through the middleware and through the `Store` interface."""

import contextlib
import logging
import os
import sqlite3
import stat
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import redis

from asgi_toolcall_passthrough import MemoryStore, SQLiteStore, Store, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.stores import Entry, open_store
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .processes import folder_in_memory, free_port, redis_command, wait_until
from .proxies import Translator
from .support import (
    Forwarder,
    Rig,
    assistant,
    call,
    chat,
    completion,
    google,
    http_for,
    long_id,
    result,
    sig,
    stripped,
    stripped_reply,
    user,
    wrap,
)

pytestmark = pytest.mark.anyio
ISSUED = assistant(call(extra_content=google(1)), reasoning_content="A private thought.")
FOLLOW_UP = chat(user(), assistant(call()), result())


@pytest.fixture(params=["memory", "sqlite", "redis"])
def url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/new folder/records.db"}[request.param]


async def survives(store):
    """Whether a record reaches a worker that has no cache of it."""
    await Rig(store=store).post(chat(user()), completion(ISSUED))
    return (await Rig(store=store).upstream(FOLLOW_UP))["messages"][1] == ISSUED


def test_a_key_keeps_its_newest_eight_values_until_purged(url):
    store = open_store(url)
    store.write([Entry([b"a", b"k%d" % n], b"%d" % n) for n in range(10)])
    assert store.read([b"a", b"none", b"k0"]) == [[b"%d" % n for n in range(9, 1, -1)], [], [b"0"]]
    store.purge()
    store.close()
    assert store.read([b"a"]) == [[]]


def bytes_held(store, url):
    if isinstance(store, SQLiteStore):
        with contextlib.closing(sqlite3.connect(store.path)) as database:
            return database.execute("SELECT sum(length(value)) FROM records").fetchone()[0]
    with redis.Redis.from_url(url) as admin:
        return sum(admin.memory_usage(key, samples=0) for key in admin.scan_iter())


def test_a_value_is_kept_once_however_many_keys_it_has_or_gains(url):
    value, keys = os.urandom(400_000), [b"%d" % n for n in range(200)]
    store = open_store(url + "?max_bytes=700000" * (url == "memory://"))
    store.write([Entry([b"older"], b"kept"), Entry(keys[:100], value)])
    store.write([Entry([keys[0], *keys[100:]], value)])
    assert store.read([b"older", keys[0], keys[99], keys[199]]) == [[b"kept"], [value], [value], [value]]
    assert url == "memory://" or bytes_held(store, url) < 700_000


def test_redis_lists_of_format_1_are_read_beside_newer_values(redis_server):
    store = open_store(redis_server.url)
    with redis.Redis.from_url(redis_server.url) as admin:
        admin.lpush(b"toolcall-passthrough:" + b"key".hex().encode(), b"\x01old")
    store.write([Entry([b"key"], b"\x01new")])
    assert store.read([b"key"]) == [[b"\x01new", b"\x01old"]]


def short_lived(url, seconds):
    """Off the disk, where a stall could outlast the records."""
    url = f"sqlite:///{folder_in_memory()}/records.db" if url.startswith("sqlite") else url
    return open_store(f"{url}?max_age={seconds}")


def test_a_value_lives_for_max_age_from_its_last_use(url):
    store = short_lived(url, 1)
    store.write([Entry([b"used"], b"1"), Entry([b"unused"], b"2")])
    for _ in range(6):
        time.sleep(0.2)
        store.read([b"used"])
    assert store.read([b"used", b"unused"]) == [[b"1"], []]


async def test_a_conversation_that_goes_on_keeps_its_oldest_records_alive(url):
    store, vendor = short_lived(url, 3), FakeVendor(steps=99)
    conversation = Conversation(http_for(wrap(Forwarder(vendor), store=store)))
    for _ in range(12):
        assert await conversation.step()
        await anyio.sleep(0.3)
    conversation.http = http_for(wrap(Forwarder(vendor), store=store))
    assert await conversation.step()
    assert vendor.verdicts == [Verdict.KEPT] * 12


class Seconds(float):
    pass


@pytest.mark.parametrize("bound", [{"max_bytes": float("inf")}, {"max_bytes": 1e8}, {"max_age": Seconds(60)}])
async def test_a_bound_may_be_any_number_above_0(bound, tmp_path):
    assert await survives(SQLiteStore(tmp_path / "records.db", **bound))


def test_expired_records_leave_a_file_that_is_seldom_written(tmp_path):
    store = SQLiteStore(tmp_path / "records.db", max_age=0.3)
    store.write([Entry([b"old"], b"1")])
    time.sleep(0.4)
    with contextlib.closing(sqlite3.connect(store.path)) as database:

        def is_gone():
            store.write([Entry([b"new"], b"2")])
            return not database.execute("SELECT 1 FROM records WHERE value = ?", (b"1",)).fetchall()

        wait_until(is_gone, seconds=10)


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
def test_a_store_stays_within_its_bytes_and_keeps_the_newest(kind, tmp_path):
    path, bound = tmp_path / "records.db", 1_000_000
    store = MemoryStore(max_bytes=bound) if kind == "memory" else SQLiteStore(path, max_bytes=bound)
    keys = [b"%d" % n for n in range(600)]
    for number, key in enumerate(keys):
        store.write([Entry([key], os.urandom(10_000))])
        if number % 4 == 0:
            store.close()  # waits for the upkeep
    found = store.read(keys)
    assert found[-1] and not found[0] and bound / 2 < sum(len(value) for values in found for value in values) <= bound
    store.close()
    assert kind == "memory" or path.stat().st_size <= bound


async def test_the_default_store_is_a_private_file_that_outlives_the_process(tmp_path):
    assert await survives(None)
    files = list(tmp_path.rglob("records.db*"))
    assert files and {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    """Where the default store goes now that the state folder cannot be written."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"asgi-toolcall-passthrough-{os.getuid()}"


async def test_without_a_state_folder_workers_share_a_private_temporary_one(temporary_folder, caplog):
    assert await survives(None)
    assert stat.S_IMODE(temporary_folder.stat().st_mode) == 0o700
    assert str(temporary_folder) in caplog.text


@pytest.mark.parametrize("flaw", ["open to others", "a link", "another's"])
async def test_a_temporary_folder_that_is_not_ours_alone_means_memory(temporary_folder, flaw, monkeypatch, caplog):
    folder = temporary_folder.with_name("elsewhere") if flaw == "a link" else temporary_folder
    if flaw == "another's":
        monkeypatch.setattr(os, "getuid", lambda: 54321)
        folder = folder.with_name("asgi-toolcall-passthrough-54321")
    folder.mkdir(0o700)
    if flaw == "a link":
        temporary_folder.symlink_to(folder)
    elif flaw == "open to others":
        folder.chmod(0o777)
    assert await Conversation(http_for(ToolCallPassthroughMiddleware(Forwarder(FakeVendor())))).run()
    assert ["memory" in r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == [True]
    assert not list(folder.iterdir())


def test_the_log_is_checkpointed_under_several_writers_and_purge_leaves_nothing_in_it(tmp_path):
    path, secret = tmp_path / "records.db", b"a secret" * 2000
    stores = [SQLiteStore(path, max_bytes=20_000_000) for _ in range(3)]

    def write(number):
        for key in range(700):
            stores[number].write([Entry([b"%d %d" % (number, key)], secret + b"%d %d" % (number, key))])
            time.sleep(0.001)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    with contextlib.closing(sqlite3.connect(path)) as database:  # while it is open, the log stays
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        for store in stores:
            store.close()
        assert path.with_name("records.db-wal").stat().st_size < 25_000_000  # 2,100 writes make about 80 MB of log
        stores[0].purge()
        assert not any(b"a secret" in each.read_bytes() for each in tmp_path.glob("records.db*"))


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_a_dump_shows_no_credential_id_or_reasoning(kind, request, tmp_path):
    url = request.getfixturevalue("redis_server").url if kind == "redis" else f"sqlite:///{tmp_path}/dump.db"
    await Rig(store=url).post(chat(user()), completion(ISSUED), key="sk-credential")
    if kind == "redis":
        redis.Redis.from_url(url).save()
    dump = b"".join(path.read_bytes() for path in tmp_path.glob("dump.*"))
    assert len(dump) > 1000
    for secret in ("sk-credential", long_id(1), "private thought", sig(1)[:20], "weather", "vendor.test", "gemini"):
        assert secret.encode() not in dump


@pytest.mark.parametrize(
    "damage",
    [
        "zeroblob(length(value))",
        "substr(value, 1, length(value) - 1)",
        "x''",
        "'text'",
        "CAST(x'02' || substr(value, 2) AS BLOB)",
    ],
)
async def test_a_corrupt_record_is_reported_and_ignored(tmp_path, damage):
    url = f"sqlite:///{tmp_path}/records.db"
    assert await survives(url)
    with sqlite3.connect(tmp_path / "records.db") as database:
        database.execute(f"UPDATE records SET value = {damage}")
    rig = Rig(store=url)
    assert await rig.upstream(FOLLOW_UP) == FOLLOW_UP
    assert rig.counts == {"store_fault": 1, "not_found": 1}


async def test_a_corrupt_database_file_is_reported_once_and_this_process_goes_on(tmp_path):
    (tmp_path / "records.db").write_bytes(b"not a database" * 999)
    events = []
    app = wrap(
        Forwarder(FakeVendor(steps=4, ids="positional")),
        store=f"sqlite:///{tmp_path}/records.db",
        on_event=events.append,
    )
    assert await Conversation(http_for(app)).run()
    assert ["not a database" in event.detail for event in events if event.kind == "store_fault"] == [True]


class Counting(Store):
    def __init__(self):
        self.inner, self.reads, self.entries, self.gate = MemoryStore(), [], 0, threading.Event()
        self.gate.set()

    def read(self, keys):
        self.gate.wait(60)
        self.reads.append(keys)
        return self.inner.read(keys)

    def write(self, entries):
        self.gate.wait(60)
        self.inner.write(entries)
        self.entries += len(entries)

    def purge(self):
        self.inner.purge()


@pytest.mark.parametrize("ids", ["long", "short", "positional"])
@pytest.mark.parametrize(("proxy", "habit"), [("forwards", "drops"), ("strips", "echoes"), ("translates", "drops")])
async def test_a_request_makes_one_batched_read_at_most(proxy, habit, ids):
    store, vendor = Counting(), FakeVendor(steps=6, parallel=2, ids=ids)
    inner = Forwarder(vendor, on_request=stripped, on_reply=stripped_reply) if proxy == "strips" else Forwarder(vendor)
    inner = Translator("messages", "chat", http_for(vendor)) if proxy == "translates" else inner
    conversation = Conversation(None, "messages" if proxy == "translates" else "chat", habit=habit)
    for conversation.http in [http_for(wrap(inner, store=store)) for _ in range(3)] * 2:
        store.reads.clear()
        assert await conversation.step()
        # This translator changes the ids and the conversation, so the turns have other keys upstream.
        assert len(store.reads) <= 1 + (proxy == "translates")


async def test_a_vendor_with_no_fields_costs_no_write_and_its_reads_do_not_grow_with_the_history():
    store = Counting()
    assert await Conversation(http_for(wrap(Forwarder(FakeVendor(None, steps=15)), store=store))).run()
    assert (store.entries, len(store.reads), len(store.reads[-1])) == (0, 16, len(store.reads[2]))


@pytest.mark.parametrize("habit", ["drops", "renames"])
@pytest.mark.parametrize("ids", ["long", "positional"])
async def test_a_cold_worker_needs_one_read_for_a_window_of_a_long_history(ids, habit):
    store, vendor = Counting(), FakeVendor(steps=99, ids=ids)
    conversation = Conversation(http_for(wrap(Forwarder(vendor), store=store)), habit=habit)
    for _ in range(30):
        assert await conversation.step()
    del conversation.history[1:21]
    conversation.http, store.reads = http_for(wrap(Forwarder(vendor), store=store)), []
    assert await conversation.step()
    assert (vendor.verdicts, len(store.reads)) == ([Verdict.KEPT] * 20, 1)


@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
async def test_a_wide_reply_is_stored_once_also_after_the_client_has_renamed_its_calls(url):
    def turn(prefix, **fields):
        return assistant(*(call(long_id((prefix, n)), arguments=str(n)) for n in range(500)), **fields)

    store, thought = open_store(url), "thought " * 100_000
    await Rig(store=store).post(chat(user()), completion(turn("issued", reasoning_content=thought)))
    for opening in (user(), user("a summary")):
        sent = await Rig(store=store).upstream(chat(opening, turn("renamed"), result()))
        assert sent["messages"][1]["reasoning_content"] == thought
    assert bytes_held(store, url) < 1.7 * len(thought)


async def test_a_worker_follows_the_others_when_the_database_is_deleted(tmp_path):
    rig = Rig(store=f"sqlite:///{tmp_path}/gone/records.db")
    await rig.post(chat(user("first")), completion(assistant(content="Hi.", reasoning_content="")))
    (tmp_path / "gone").rename(tmp_path / "old")  # in one step: the upkeep thread may still be at work there
    await anyio.sleep(1.1)
    await rig.post(chat(user()), completion(ISSUED))
    assert (await Rig(store=f"sqlite:///{tmp_path}/gone/records.db").upstream(FOLLOW_UP))["messages"][1] == ISSUED


async def test_redis_over_tls(launch, tmp_path):
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = redis_command(
        "--port",
        "0",
        "--tls-port",
        "{port}",
        "--tls-cert-file",
        "c.pem",
        "--tls-key-file",
        "k.pem",
        "--tls-auth-clients",
        "no",
        "--requirepass",
        "p@ss",
    )
    await anyio.run_process(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "k.pem", "-out", "c.pem", *names],
        cwd=tmp_path,
    )
    port = launch(*command).ready().port
    assert await survives(f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/c.pem")


def test_redis_as_a_cluster(launch):
    options = ["--cluster-enabled", "yes", "--cluster-config-file", "{port}.conf", "--cluster-port"]
    nodes = [launch(*redis_command(*options, free_port())).ready() for _ in range(3)]
    addresses, clients = (
        [f"127.0.0.1:{node.port}" for node in nodes],
        [redis.Redis("127.0.0.1", node.port) for node in nodes],
    )
    subprocess.run(["redis-cli", "--cluster", "create", *addresses, "--cluster-yes"], check=True, capture_output=True)
    wait_until(lambda: all(client.cluster("info")["cluster_state"] == "ok" for client in clients))
    assert anyio.run(survives, f"redis://{addresses[0]}")
    store = open_store(f"redis://{addresses[1]}")
    store.write([Entry([b"%d" % n], b"x") for n in range(60)])
    clients[0].set("{b}someone else's", 1)
    assert all(client.dbsize() > 1 for client in clients)
    store.purge()
    assert sum(client.dbsize() for client in clients) == 1


async def test_a_cold_worker_restores_a_history_of_3000_calls(url):
    store, turns = open_store(url), [assistant(call(long_id(n), extra_content=google(n))) for n in range(3000)]
    writer = Rig(store=store)
    for start in range(0, 3000, 50):
        await writer.post(chat(user(str(start))), completion(*turns[start : start + 50]))
    history = [user(), *(each for turn in turns for each in (turn, result()))]
    rig = Rig(store=store)
    await rig.post(stripped(chat(*history)))
    assert rig.counts == {"restored": 3000}
