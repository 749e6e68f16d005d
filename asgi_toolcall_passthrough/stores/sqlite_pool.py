"""Connections to one SQLite file. Each call has its own, so no read waits behind a write that waits for the disk."""

import contextlib
import os
import random
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from .base import WouldBlock

T = TypeVar("T")
PATIENCE = 5.0
"""Seconds that a call in a thread waits for a locked database."""


class _Idle(NamedTuple):
    database: sqlite3.Connection
    inode: int | None


class Pool:
    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path, self._connect = path, connect
        # By process: a connection must be neither used nor closed after a fork.
        self._idle: defaultdict[int, list[_Idle]] = defaultdict(list)
        self._inode: int | None = None
        self._next_check = 0.0

    def attempt(self, job: Callable[[sqlite3.Connection], T], *, may_connect: bool = False) -> T:
        """Raises WouldBlock if the database is locked, or if no connection is idle and none may be opened."""
        try:
            connection = self._take(may_connect)
            try:
                with connection.database:
                    return job(connection.database)
            finally:
                self._idle[os.getpid()].append(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise WouldBlock from None
            raise

    def insist(self, job: Callable[[sqlite3.Connection], T]) -> T:
        # Not SQLite's busy timeout, which does not cover the switch to WAL.
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with contextlib.suppress(WouldBlock):
                return self.attempt(job, may_connect=True)
            time.sleep(random.uniform(0.0005, 0.004))
        raise TimeoutError("the database stayed locked")

    def close(self) -> None:
        while connection := self._pop():
            connection.database.close()

    def _take(self, may_connect: bool) -> _Idle:
        if time.monotonic() > self._next_check:
            self._look_at_file()
        while connection := self._pop():
            if connection.inode == self._inode:
                return connection
            connection.database.close()  # someone deleted the file, and we follow the other workers to the new one
        if not may_connect:
            raise WouldBlock
        return _Idle(self._connect(), self._look_at_file())

    def _pop(self) -> _Idle | None:
        """The one used last, whose cache is warm."""
        try:
            return self._idle[os.getpid()].pop()
        except IndexError:
            return None

    def _look_at_file(self) -> int | None:
        self._next_check = time.monotonic() + 1
        try:
            self._inode = self._path.stat().st_ino
        except FileNotFoundError:
            self._inode = None
        return self._inode
