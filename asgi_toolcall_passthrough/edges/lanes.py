"""Where the work on a history runs: on the event loop, in a thread, or in the thread for huge ones."""

import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..blocking import off_the_loop
from ..ledger.history import Allowance, History, TooMuch

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, T]]

MAX_ENTRIES = 20_000
_LONG_TURNS, _LARGE_BYTES = 1000, 4_000_000
# Each of these two takes about 5 ms.
_READ_ON_THE_LOOP = Allowance(entries=300, bytes=1_000_000, total_entries=4000)
_DECISIONS_ON_THE_LOOP = 120
_READ_IN_A_THREAD = Allowance(entries=2 * _LONG_TURNS, bytes=_LARGE_BYTES, total_entries=MAX_ENTRIES)
_READ_AT_MOST = Allowance(entries=MAX_ENTRIES, bytes=math.inf, total_entries=MAX_ENTRIES)


async def read_where_it_fits(read: Callable[[Allowance], Coroutine[Any, Any, History]]) -> History:
    """How much is unseen shows only on trying. Raises `TooMuch` past `MAX_ENTRIES`."""
    with suppress(TooMuch):
        return await read(_READ_ON_THE_LOOP)
    with suppress(TooMuch):
        return await off_the_loop(partial(read, _READ_IN_A_THREAD))
    return await off_the_loop(partial(read, _READ_AT_MOST), is_huge=True)


def rewriting(history: History, job: Job[T]) -> Coroutine[Any, Any, T]:
    """For a job that may decide all turns, and copy all bytes."""
    is_huge = len(history.turns) > _LONG_TURNS or len(history.document.text) > _LARGE_BYTES
    return off_the_loop(job, is_huge=True) if is_huge else job()


def going_over(history: History, job: Job[T]) -> Coroutine[Any, Any, T]:
    """For a job that may look at each turn."""
    return off_the_loop(job) if len(history.turns) > _LONG_TURNS else job()


def deciding(turns: int, job: Job[T]) -> Coroutine[Any, Any, T]:
    return off_the_loop(job) if turns > _DECISIONS_ON_THE_LOOP else job()
