"""The default store: one file that the workers of a host share."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from ..kinds import AMOUNT
from .base import MAX_AGE, VALUES_PER_KEY, Entry, Store, WouldBlock
from .sqlite_pool import Pool
from .sqlite_upkeep import Upkeep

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
    extra_write_seconds = 2.0  # while any worker makes a checkpoint, writes wait for a few syncs of the disk

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int = 1 << 30, max_age: float = MAX_AGE) -> None:
        AMOUNT.check("max_bytes", max_bytes)
        AMOUNT.check("max_age", max_age)
        self.path = Path(path).absolute()
        self.max_age = max_age
        self._upkeep = Upkeep(self.path, self._connect, max_bytes, max_age)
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
        if self._upkeep.may_delay_a_write or _log_bytes_for(entries) > _INLINE_BYTES:
            raise WouldBlock
        self._pool.attempt(lambda database: self._write(database, entries))

    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        return self._pool.insist(lambda database: self._read(database, keys))

    def write(self, entries: Sequence[Entry]) -> None:
        self._pool.insist(lambda database: self._write(database, entries))

    def purge(self) -> None:
        script = "BEGIN IMMEDIATE; DELETE FROM keys; DELETE FROM records; COMMIT; VACUUM"
        self._pool.insist(lambda database: database.executescript(script))
        self._upkeep.empty_the_log()  # it still holds the old records

    def close(self) -> None:
        self._upkeep.finish()
        self._pool.close()

    def _connect(self, timeout: float) -> sqlite3.Connection:
        self._create_file()
        database = sqlite3.connect(self.path, timeout=timeout, isolation_level=None, check_same_thread=False)
        try:
            database.executescript(_SETUP % self._upkeep.log_bytes)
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
            self._upkeep.renew(aged)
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
        database.execute("COMMIT")
        self._upkeep.note_write(_log_bytes_for(entries))


def _log_bytes_for(entries: Sequence[Entry]) -> int:
    return sum([len(entry.value) + _PAGES_PER_WRITE for entry in entries])
