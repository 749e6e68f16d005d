"""The work on a SQLite store that waits for the disk. It has a thread of its own, so that no request does it.

SQLite appends each write to a *log*. A *checkpoint* copies the log into the database, and lets it start over.
"""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ..events import describe, logger
from .sqlite_pool import PATIENCE

_BATCH = 400
_LOCK_SECONDS = 0.05
_LOOKS_PER_LOG = 16
"""How often a process looks at the size of the log, in the time that it would take to fill it alone."""


class Upkeep:
    def __init__(
        self, path: Path, connect: Callable[[float], sqlite3.Connection], max_bytes: int, max_age: float
    ) -> None:
        """`connect` takes the seconds to wait for a lock."""
        self.log_bytes = int(min(max_bytes / 10, 16 * 1024 * 1024))
        """A longer log gets a checkpoint, and is then cut to this size."""
        self._log, self._connect = path.with_name(path.name + "-wal"), connect
        self._max_bytes, self._max_age = max_bytes, max_age
        self._written = 0
        self._due_at = 0.0
        """A log that fills slowly must not keep expired records in the file."""
        self._to_renew: set[int] = set()
        self._thread: threading.Thread | None = None

    @property
    def may_delay_a_write(self) -> bool:
        """The write that starts the log waits for the disk. That is the first one, or the one after a checkpoint."""
        return self._thread is None or self._thread.is_alive()

    def note_write(self, size: int) -> None:
        self._written += size
        if self._written * _LOOKS_PER_LOG >= self.log_bytes or time.monotonic() >= self._due_at:
            self._written = 0
            if self._is_checkpoint_due():
                self._start()

    def renew(self, rows: Iterable[int]) -> None:
        """These records have been used, so they are to live longer."""
        self._to_renew.update(rows)
        self._start()

    def finish(self) -> None:
        if thread := self._thread:
            thread.join()
        self._thread, self._due_at = None, 0.0

    def empty_the_log(self) -> None:
        with contextlib.closing(self._connect(PATIENCE)) as database:
            database.execute("PRAGMA journal_size_limit = 0")
            self._checkpoint(database)

    def _is_checkpoint_due(self) -> bool:
        try:
            # The file's size, since the other workers write to it too.
            return time.monotonic() >= self._due_at or self._log.stat().st_size > self.log_bytes
        except OSError:
            return False

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            if is_due := self._is_checkpoint_due():
                self._due_at = time.monotonic() + min(3600, self._max_age)
            thread = threading.Thread(target=self._run, args=[is_due], name="toolcall-passthrough-upkeep")
            thread.start()
            self._thread = thread

    def _run(self, is_checkpoint_due: bool) -> None:
        try:
            with contextlib.closing(self._connect(_LOCK_SECONDS)) as database:
                self._renew(database)
                if is_checkpoint_due:
                    while self._evict(database):
                        time.sleep(0.002)  # lets the writers in
                    self._checkpoint(database)
                    self._renew(database)  # those that were read meanwhile
        except (sqlite3.Error, OSError) as error:
            logger.debug("store upkeep put off: %s", describe(error))

    def _renew(self, database: sqlite3.Connection) -> None:
        with contextlib.suppress(sqlite3.OperationalError):  # on a full disk, eviction must still have its turn
            while rows := list(self._to_renew):
                expires = time.time() + self._max_age
                with database:
                    database.execute("BEGIN IMMEDIATE")
                    database.executemany("UPDATE records SET expires=? WHERE id=?", [(expires, row) for row in rows])
                self._to_renew.difference_update(rows)

    def _checkpoint(self, database: sqlite3.Connection) -> None:
        """Before SQLite 3.51.3, a write that starts the log over while a checkpoint begins can corrupt the database.

        That is the "WAL-reset bug". No checkpoint mode is safe by itself: those that keep writers out give up on that
        when they must wait. So a second connection holds a transaction, and the log cannot start over beneath it.
        """
        with contextlib.closing(self._connect(_LOCK_SECONDS)) as holder:
            # Reading lets writers go on during the bulk of the work. The rest must keep them out.
            for transaction in ("BEGIN; SELECT 1 FROM records LIMIT 1", "BEGIN IMMEDIATE"):
                holder.executescript(transaction)
                database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                holder.rollback()
        # Any write now starts the log over, and waits for the disk. Let it be this one, and not a request's.
        database.execute("PRAGMA user_version = 0")

    def _evict(self, database: sqlite3.Connection) -> bool:
        """Delete one batch of what has expired or, past the size bound, was used longest ago."""
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        excess = (pages - free) * size - self._max_bytes * 0.8
        oldest = "SELECT id, expires, length(value), keys FROM records ORDER BY expires LIMIT ?"
        if excess <= 0 and not any(row[1] <= time.time() for row in database.execute(oldest, (1,)).fetchall()):
            return False
        with database:
            database.execute("BEGIN IMMEDIATE")
            rows = database.execute(oldest, (_BATCH,)).fetchall()
            for row, expires, length, names in rows:
                if excess <= 0 and expires > time.time():
                    break
                excess -= length
                database.execute("DELETE FROM records WHERE id=?", (row,))
                while names:
                    key, names = names[1 : 1 + names[0]], names[1 + names[0] :]
                    database.execute("DELETE FROM keys WHERE key=? AND record=?", (key, row))
        return bool(rows)
