"""A store that hangs, or whose disk is slow, stalls no other request and loses no record."""

import contextlib
import sqlite3
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from asgi_toolcall_passthrough import MemoryStore, SQLiteStore
from asgi_toolcall_passthrough.stores import Entry
from asgi_toolcall_passthrough.stores.base import WouldBlock
from asgi_toolcall_passthrough.testing import Conversation, FakeVendor, Verdict

from .processes import wait_until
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
    stripped,
    user,
    wrap,
)
from .test_stores import FOLLOW_UP, ISSUED, Counting

pytestmark = [pytest.mark.anyio, pytest.mark.store_deadline]


class SlowToWrite(MemoryStore):
    def __init__(self):
        super().__init__(max_bytes=10**9)
        self.gate, self.written = threading.Event(), set()

    def write_nowait(self, entries):
        raise WouldBlock

    def read_nowait(self, keys):
        raise WouldBlock

    def write(self, entries):
        self.gate.wait(60)
        super().write(entries)
        self.written |= {entry.value for entry in entries} - {b"probe"}


async def is_restored(store, turn):
    rig = Rig(store=store)
    return (await rig.upstream(stripped(chat(user(), turn, result()))))["messages"][1] == turn


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_store_that_hangs_is_reported_once_and_gets_the_missed_writes_when_it_returns(anyio_backend):
    store, vendor, events = Counting(), FakeVendor(steps=99, ids="positional"), []
    conversation = Conversation(http_for(wrap(Forwarder(vendor), store=store, on_event=events.append)))
    store.gate.clear()
    for _ in range(5):
        assert await conversation.step()
    assert (store.entries, sum(event.kind == "store_fault" for event in events)) == (0, 1)
    store.gate.set()
    wait_until(lambda: store.entries >= 5)
    conversation.http = http_for(wrap(Forwarder(vendor), store=store))
    assert await conversation.step()
    assert vendor.verdicts == [Verdict.KEPT] * 5


async def test_a_second_outage_is_reported_too():
    store = Counting()
    rig, faults = Rig(store=store), []
    for number, is_up in enumerate([False, True, False]):
        store.gate.set() if is_up else store.gate.clear()
        await anyio.sleep(1.1 * is_up)
        await rig.post(chat(user(), assistant(call(long_id(number))), result()))
        faults.append(rig.counts["store_fault"])
    store.gate.set()
    assert faults == [1, 0, 1]


async def test_thousands_of_writes_that_a_store_missed_all_reach_it():
    store, turns = SlowToWrite(), [assistant(call(long_id(n), extra_content=google(n))) for n in range(3000)]
    writer = Rig(store=store)
    for start in range(0, 3000, 50):
        await writer.post(chat(user(str(start))), completion(*turns[start : start + 50]))
    assert not store.written
    store.gate.set()
    with anyio.fail_after(30):
        while not await is_restored(store, turns[-1]):  # noqa: ASYNC110
            await anyio.sleep(0.05)
    reader = Rig(store=store)
    await reader.post(stripped(chat(user(), *(each for turn in turns for each in (turn, result())))))
    assert reader.counts == {"restored": 3000}


async def test_past_the_bound_on_missed_writes_the_oldest_large_records_go_and_small_ones_stay():
    store = SlowToWrite()
    rig = Rig(store=store)
    small = [assistant(call(long_id(name)), reasoning_content=name) for name in ("first", "second")]
    large = [assistant(call(long_id(n)), reasoning_content=str(n) * 20_000_000) for n in range(4)]
    for number, turn in enumerate(small + large):
        await rig.post(chat(user(str(number))), completion(turn))
    store.gate.set()
    wait_until(lambda: len(store.written) >= 5 + 1)
    assert [await is_restored(store, turn) for turn in small + large] == [True, True, False, True, True, True]


async def test_reads_go_on_while_many_writes_hang():
    store = SlowToWrite()
    store.gate.set()
    await Rig(store=store).post(chat(user()), completion(ISSUED))
    rig, reply = Rig(store=store), completion(assistant(content="Hi.", reasoning_content="Hm."))
    store.gate.clear()
    async with anyio.create_task_group() as tasks:
        for number in range(20):
            tasks.start_soon(rig.post, chat(user(str(number))), reply)
    sent = await rig.upstream(FOLLOW_UP)
    store.gate.set()
    assert sent["messages"][1] == ISSUED


async def test_a_database_that_another_process_has_locked_does_not_stall_the_event_loop(tmp_path):
    rig, ticks = Rig(store=f"sqlite:///{tmp_path}/records.db"), []
    await rig.post(chat(user("first")), completion(assistant(content="Hi.", reasoning_content="")))
    other = sqlite3.connect(tmp_path / "records.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rig.post, chat(user()), completion(ISSUED))
        await anyio.wait_all_tasks_blocked()
        ticks.append(rig.counts["recorded"])
        other.rollback()
    assert (ticks, rig.counts) == ([0], {"recorded": 1})


async def test_a_reply_waits_for_another_workers_checkpoint_so_that_the_next_request_finds_its_record(tmp_path):
    first, second = (Rig(store=f"sqlite:///{tmp_path}/records.db") for _ in range(2))
    with contextlib.closing(sqlite3.connect(tmp_path / "records.db", check_same_thread=False)) as checkpoint:
        checkpoint.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.5, checkpoint.rollback)).start()
        await first.post(chat(user()), completion(ISSUED))
        sent = await second.upstream(FOLLOW_UP)
        timer.join()
    assert sent["messages"][1] == ISSUED


async def run_lifespan(app):
    messages = iter([{"type": "lifespan.startup"}, {"type": "lifespan.shutdown"}])

    async def receive():
        return next(messages)

    async def send(message):
        pass

    await app({"type": "lifespan"}, receive, send)


@pytest.mark.parametrize("ending", ["lifespan", "close"])
@pytest.mark.parametrize("comes_back", [True, False])
async def test_missed_writes_have_a_last_chance_at_the_end_and_their_loss_is_reported(ending, comes_back, caplog):
    store, vendor = SlowToWrite(), FakeVendor()
    proxy = Forwarder(vendor)

    async def with_lifespan(scope, receive, send):
        if scope["type"] == "http":
            await proxy(scope, receive, send)
        else:
            for _ in range(2):
                await send({"type": (await receive())["type"] + ".complete"})

    app = wrap(with_lifespan, store=store)
    conversations = [Conversation(http_for(app), prompt=str(number)) for number in range(3)]
    for conversation in conversations:
        assert await conversation.step()
    if comes_back:
        threading.Timer(0.2, store.gate.set).start()
    await run_lifespan(app) if ending == "lifespan" else app.close()
    assert ("ends with writes that the store has missed" in caplog.text) is not comes_back
    for conversation in conversations:
        conversation.http = http_for(wrap(proxy, store=store))
        assert await conversation.step() is comes_back
    store.gate.set()


def test_the_read_of_an_old_record_leaves_its_renewal_to_another_thread(tmp_path, monkeypatch):
    path, writers, connect = tmp_path / "records.db", set(), sqlite3.connect
    (short_lived := SQLiteStore(path, max_age=100)).write([Entry([b"old"], b"1")])
    short_lived.close()

    def traced(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(lambda sql: sql.startswith("UPDATE") and writers.add(threading.current_thread()))
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    store = SQLiteStore(path)
    assert store.read([b"old"]) == [[b"1"]]
    store.close()
    assert writers and threading.current_thread() not in writers


def join_upkeep():
    for thread in threading.enumerate():
        if thread.name.endswith("upkeep"):
            thread.join()


def test_the_log_does_not_grow_with_the_number_of_workers(tmp_path):
    stores, sizes = [SQLiteStore(tmp_path / "records.db", max_bytes=20_000_000) for _ in range(6)], []
    for number in range(600):
        stores[number % 6].write([Entry([b"%d" % number], b"x" * 10_000)])
        join_upkeep()
        sizes.append((tmp_path / "records.db-wal").stat().st_size)
    assert max(sizes) < 3_000_000  # a tenth of the bound, and what is written before a worker looks


def test_sqlite_reads_while_a_write_of_the_same_process_is_held_up(tmp_path):
    store, has_begun, may_end = SQLiteStore(tmp_path / "records.db"), threading.Event(), threading.Event()
    store.write([Entry([b"old"], b"1")])

    def held_up():
        yield Entry([b"new"], b"2")
        has_begun.set()
        may_end.wait(10)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(store.write, held_up())
        assert has_begun.wait(10)
        assert store.read([b"old", b"new"]) == [[b"1"], []]
        may_end.set()
    assert store.read([b"new"]) == [[b"2"]]


def next_write_starts_the_log(path):
    """SQLite syncs the disk for that write. The offsets are from https://sqlite.org/walformat.html."""
    index = path.with_name(path.name + "-shm").read_bytes()
    (frames,), (copied_frames,) = struct.unpack_from("I", index, 16), struct.unpack_from("I", index, 96)
    return frames == copied_frames


def test_sqlite_makes_no_write_on_the_event_loop_that_waits_for_the_disk(tmp_path):
    store, on_the_loop = SQLiteStore(tmp_path / "records.db", max_bytes=5_000_000), []
    store.read([b"opens a connection"])
    for number in range(200):
        join_upkeep()
        entries, would_sync = [Entry([b"%d" % number], b"x")], next_write_starts_the_log(store.path)
        try:
            store.write_nowait(entries)
            on_the_loop.append(would_sync)
        except WouldBlock:
            store.write(entries)
    assert on_the_loop == [False] * 199
