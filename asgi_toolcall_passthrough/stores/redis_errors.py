"""redis-py's errors in our own words. Its messages are not passed on, since a server can quote a password in one."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import redis
from redis import exceptions

from ..events import describe
from .base import StoreFailure, StoreRefusal

_PASSWORD = "Redis refused the password: the password or the user name is wrong or missing"
_ACCESS_LIST = (
    "Redis's ACL forbids our commands: allow GET, SET, LPUSH, LRANGE, LTRIM, PTTL and PEXPIRE on toolcall-passthrough:*"
    " (on a cluster also INFO, COMMAND and CLUSTER SLOTS)"
)
_DATABASE = "Redis does not have the database number that the URL gives"

# An error's type, words that its message holds, and what we make of it. The first row that fits wins.
_CAUSES: list[tuple[type[Exception], str, type[StoreFailure], str]] = [
    (exceptions.AuthenticationError, "", StoreRefusal, _PASSWORD),
    (exceptions.AuthenticationWrongNumberOfArgsError, "", StoreRefusal, _PASSWORD),
    (exceptions.NoPermissionError, "", StoreRefusal, _ACCESS_LIST),
    (exceptions.ResponseError, "DB index", StoreRefusal, _DATABASE),
    (exceptions.ResponseError, "SELECT is not allowed", StoreRefusal, _DATABASE),
    (exceptions.ResponseError, "protected mode", StoreRefusal, "Redis is in protected mode: give it a password"),
    (exceptions.ResponseError, "unknown command", StoreRefusal, "the server lacks a Redis command that we use"),
    (ssl.SSLCertVerificationError, "", StoreRefusal, "Redis's TLS certificate is not trusted: see ssl_ca_certs"),
    (exceptions.BusyLoadingError, "", StoreFailure, "Redis is still loading its data"),
    (exceptions.OutOfMemoryError, "", StoreFailure, "Redis is out of memory"),
    (exceptions.ReadOnlyError, "", StoreFailure, "Redis is a read-only replica"),
    (exceptions.TimeoutError, "", StoreFailure, "Redis did not answer in time"),
    (exceptions.ConnectionError, "", StoreFailure, "Redis cannot be reached"),
]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, exceptions.RedisClusterException, OSError) as error:
        raise _failure_for(error) from None


def _failure_for(error: Exception) -> StoreFailure:
    for kind, words, failure, message in _CAUSES:
        if any(isinstance(each, kind) and words in str(each) for each in _chain(error)):
            return failure(message)
    return StoreFailure(describe(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """redis-py wraps an error of TLS, or of one node of a cluster, in its own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
