"""The default store: one file that the workers of a host share."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ..events import describe, logger
from ..kinds import AMOUNT
from .base import MAX_AGE, VALUES_PER_KEY, Entry, Store, WouldBlock
from .sqlite_pool import PATIENCE, Pool

_SETUP = """
PRAGMA synchronous = NORMAL;
PRAGMA journal_mode = WAL;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = %d;
CREATE TABLE IF NOT EXISTS records (id INTEGER PRIMARY KEY, expires REAL, keys BLOB, value BLOB);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
CREATE TABLE IF NOT EXISTS keys (key BLOB, record INTEGER, PRIMARY KEY (key, record)) WITHOUT ROWID;
"""
_READ = f"""
SELECT column1, id, expires, CASE WHEN length(value) < 16384 THEN value END FROM (VALUES %s) JOIN records
ON id IN (SELECT record FROM keys WHERE key = column1 ORDER BY record DESC LIMIT {VALUES_PER_KEY})
WHERE expires > ?
"""
_FIND = f"""
SELECT id, keys FROM records
WHERE id IN (SELECT record FROM keys WHERE key = ? ORDER BY record DESC LIMIT {VALUES_PER_KEY}) AND value = ?
"""
_BATCH = 400
_INLINE_BYTES = 1024 * 1024
_PAGES_PER_WRITE = 6 * 4096


class SQLiteStore(Store):
    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int = 1 << 30, max_age: float = MAX_AGE) -> None:
        AMOUNT.check("max_bytes", max_bytes)
        AMOUNT.check("max_age", max_age)
        self.path = Path(path).absolute()
        self.max_age = max_age
        self._max_bytes = max_bytes
        self._upkeep_every = min(max_bytes // 10, 16 * 1024 * 1024)
        self._written = self._upkeep_every
        self._upkeep: threading.Thread | None = None
        self._pool = Pool(self.path, lambda: self._connect(timeout=0))
        self.is_new = not self.path.exists()
        self._create_file()
        # Making the tables waits for the disk, which no request should. A fault shows again on first use.
        with contextlib.suppress(sqlite3.Error, TimeoutError):
            self._pool.insist(lambda _: None)
        self.close()

    def _create_file(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # O_EXCL: closing a second descriptor of an open database would drop this process's locks on it.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if not (os.access(self.path, os.R_OK | os.W_OK) and os.access(self.path.parent, os.W_OK)):
            raise PermissionError(f"cannot write to {self.path}")

    def read_nowait(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        if len(keys) > _BATCH:
            raise WouldBlock
        return self._pool.attempt(lambda database: self._read(database, keys))

    def write_nowait(self, entries: Sequence[Entry]) -> None:
        # The write that starts the log waits for the disk. That is the first one, or the one after a checkpoint.
        if self._upkeep is None or self._upkeep.is_alive():
            raise WouldBlock
        if sum(len(entry.value) + _PAGES_PER_WRITE for entry in entries) > _INLINE_BYTES:
            raise WouldBlock
        self._pool.attempt(lambda database: self._write(database, entries))

    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        return self._pool.insist(lambda database: self._read(database, keys))

    def write(self, entries: Sequence[Entry]) -> None:
        self._pool.insist(lambda database: self._write(database, entries))

    def purge(self) -> None:
        script = "BEGIN IMMEDIATE; DELETE FROM keys; DELETE FROM records; COMMIT; VACUUM"
        self._pool.insist(lambda database: database.executescript(script))
        with contextlib.closing(self._connect(timeout=PATIENCE)) as database:
            database.execute("PRAGMA journal_size_limit = 0")  # the log still holds the old records
            self._checkpoint(database)

    def close(self) -> None:
        if self._upkeep:
            self._upkeep.join()
        self._upkeep, self._written = None, self._upkeep_every
        self._pool.close()

    def _connect(self, timeout: float) -> sqlite3.Connection:
        self._create_file()
        database = sqlite3.connect(self.path, timeout=timeout, isolation_level=None, check_same_thread=False)
        try:
            database.executescript(_SETUP % (2 * self._upkeep_every))
        except sqlite3.Error:
            database.close()
            raise
        return database

    def _read(self, database: sqlite3.Connection, keys: Sequence[bytes]) -> list[list[bytes]]:
        now = time.time()
        found: dict[bytes, list[bytes]] = {key: [] for key in keys}
        rows = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            rows += database.execute(_READ % ",".join(["(?)"] * len(batch)), (*batch, now)).fetchall()
        rows.sort(key=lambda row: -row[1])
        # A large value may have thousands of keys, and is read once for them all.
        large = {
            row: database.execute("SELECT value FROM records WHERE id=?", (row,)).fetchone()
            for row in {row for _, row, _, value in rows if value is None}
        }
        for key, row, _, value in rows:
            found[key] += (large[row] or ()) if value is None else (value,)
        if aged := {row[1] for row in rows if row[2] < now + self.max_age - self.refresh_after}:
            with contextlib.suppress(sqlite3.OperationalError):  # a full disk must not cost us what we have read
                database.execute("BEGIN IMMEDIATE")
                database.executemany("UPDATE records SET expires=? WHERE id=?", [(now + self.max_age, i) for i in aged])
                database.execute("COMMIT")
            database.rollback()
        return [found[key] for key in keys]

    def _write(self, database: sqlite3.Connection, entries: Sequence[Entry]) -> None:
        expires = time.time() + self.max_age
        database.execute("BEGIN IMMEDIATE")
        for keys, value in entries:
            names = b"".join([bytes((len(key),)) + key for key in keys])
            if stored := database.execute(_FIND, (keys[0], value)).fetchone():
                row = stored[0]
                database.execute("UPDATE records SET expires=?, keys=? WHERE id=?", (expires, stored[1] + names, row))
            else:
                row = database.execute("INSERT INTO records VALUES (NULL,?,?,?)", (expires, names, value)).lastrowid
            database.executemany("INSERT OR IGNORE INTO keys VALUES (?,?)", [(key, row) for key in keys])
            self._written += len(value) + _PAGES_PER_WRITE
        database.execute("COMMIT")
        if self._written >= self._upkeep_every and not (self._upkeep and self._upkeep.is_alive()):
            self._written = 0
            upkeep = threading.Thread(target=self._keep_up, name="toolcall-passthrough-upkeep")
            upkeep.start()
            self._upkeep = upkeep

    def _keep_up(self) -> None:
        """Evict and checkpoint. Both wait for the disk, so they have a thread and a connection of their own."""
        try:
            with contextlib.closing(self._connect(timeout=0.05)) as database:
                while self._evict(database):
                    time.sleep(0.002)  # lets the writers in
                self._checkpoint(database)
        except (sqlite3.Error, OSError) as error:
            logger.debug("store upkeep put off: %s", describe(error))

    def _checkpoint(self, database: sqlite3.Connection) -> None:
        """Copy the log into the database, and start the log over.

        Before SQLite 3.51.3, a write that does so while a checkpoint begins can corrupt the database (the "WAL-reset
        bug"). No checkpoint mode is safe by itself: those that keep writers out give up on that when they must wait.
        So a second connection holds a transaction, and the log cannot start over beneath it.
        """
        with contextlib.closing(self._connect(timeout=0.05)) as holder:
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
