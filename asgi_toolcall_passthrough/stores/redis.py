"""A store that several hosts share: Redis or Valkey, alone or as a cluster."""

import os
from collections.abc import Sequence
from typing import Any

from ..events import describe
from ..kinds import AMOUNT
from .base import MAX_AGE, VALUES_PER_KEY, Entry, Store, StoreRefusal, name_of

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise ImportError("store: Redis needs this package's `redis` extra") from error

from .redis_errors import explained
from .redis_url import checked_url

_PREFIX = b"toolcall-passthrough:"
_VALUE_PREFIX = _PREFIX + b"value:"
_SOCKET_TIMEOUT = 1.0


class RedisStore(Store):
    """Each value is a Redis string, and each key is a list of the names of such strings.

    Uses the blocking client, which serves asyncio, trio and threads alike and belongs to no event loop.
    """

    def __init__(self, url: str, *, max_age: float = MAX_AGE) -> None:
        AMOUNT.check("max_age", max_age)
        self.max_age = max_age
        self._url = checked_url(url)
        # By process, and with no lock: a fork can come while another thread is connecting.
        self._clients: dict[int, Any] = {}

    def _connect(self) -> Any:
        if (client := self._clients.get(os.getpid())) is not None:
            return client
        options: dict[str, Any] = {
            "socket_timeout": _SOCKET_TIMEOUT,
            "socket_connect_timeout": _SOCKET_TIMEOUT,
            # One retry, for a pooled connection that the server has closed.
            "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        }
        client = redis.Redis.from_url(self._url, **options)
        if _is_cluster(client):
            client.close()
            client = redis.RedisCluster.from_url(self._url, **options)
        first = self._clients.setdefault(os.getpid(), client)
        if first is not client:
            client.close()
        return first

    @explained()
    def check_access(self) -> None:
        """Try each command that `read` and `write` use, on two keys that last a millisecond."""
        name, reference = _PREFIX + b"check", _VALUE_PREFIX + b"check"
        try:
            batch = self._connect().pipeline(transaction=False)
            batch.set(reference, b"", px=1)
            batch.get(reference)
            batch.lpush(name, reference)
            batch.ltrim(name, 0, 0)
            batch.lrange(name, 0, -1)
            batch.pttl(name)
            batch.pexpire(name, 1)
            batch.execute()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # redis-py looks at some options only when it connects.
            raise StoreRefusal(f"an option in the Redis URL has a wrong value ({describe(error)})") from None

    @explained()
    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        names = [_name(key) for key in keys]
        batch = self._connect().pipeline(transaction=False)
        for name in names:
            batch.lrange(name, 0, -1)
        lists = batch.execute()

        used = [name for name, items in zip(names, lists, strict=True) if items]
        references = list({item for items in lists for item in items if item.startswith(_VALUE_PREFIX)})
        for name in references:
            batch.get(name)
        for name in (*used, *references):
            batch.pttl(name)
        replies = batch.execute()
        values = dict(zip(references, replies, strict=False))

        fresh = (self.max_age - self.refresh_after) * 1000
        for name, time_left in zip((*used, *references), replies[len(references) :], strict=True):
            if -1 <= time_left < fresh:
                batch.pexpire(name, self._milliseconds)
        batch.execute(raise_on_error=False)
        # In format 1, a list holds the values themselves.
        return [[value for item in dict.fromkeys(items) if (value := values.get(item, item))] for items in lists]

    @explained()
    def write(self, entries: Sequence[Entry]) -> None:
        batch = self._connect().pipeline(transaction=False)
        for keys, value in entries:
            reference = _VALUE_PREFIX + name_of(value).encode()
            batch.set(reference, value, px=self._milliseconds)
            for name in map(_name, keys):
                batch.lpush(name, reference)
                batch.ltrim(name, 0, VALUES_PER_KEY - 1)
                batch.pexpire(name, self._milliseconds)
        batch.execute()

    def purge(self) -> None:
        client = self._connect()
        batch = client.pipeline(transaction=False)
        for name in client.scan_iter(match=_PREFIX + b"*", count=1000):
            batch.unlink(name)
            if len(batch) >= 1000:
                batch.execute()
        batch.execute()

    def close(self) -> None:
        if (client := self._clients.pop(os.getpid(), None)) is not None:
            client.close()

    @property
    def _milliseconds(self) -> int:
        return max(1, round(self.max_age * 1000))


def _name(key: bytes) -> bytes:
    return _PREFIX + key.hex().encode()


def _is_cluster(client: Any) -> bool:
    try:
        return bool(client.info("cluster").get("cluster_enabled"))
    except redis.ResponseError:  # an access list may forbid INFO
        return False
