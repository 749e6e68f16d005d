"""What can be known of a Redis URL without connecting. No message repeats the URL, which may hold a password."""

import os
from urllib.parse import parse_qsl, unquote, urlencode

import redis

_FILE_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


def checked_url(url: str) -> str:
    """The URL to connect with. Raises ValueError with the cause if it cannot work."""
    address, _, query = url.strip().partition("?")
    if not _is_accepted(address):
        raise ValueError("check the host, port and options of the URL")
    options = dict(parse_qsl(query))
    # Many apps' URLs have this one, and records are not text.
    options.pop("decode_responses", None)
    # After an unescaped `?` or `&`, what looks like an option's name is a piece of the password.
    may_name = "@" not in unquote(query) and "password" not in options
    for name, value in options.items():
        if not _is_accepted(f"{address}?{urlencode({name: value})}"):
            option = f"the option {name!r}" if may_name else "an option"
            raise ValueError(f"{option} in the Redis URL is unknown, or has a wrong value")
        if name in _FILE_OPTIONS and not os.access(value, os.R_OK):
            raise ValueError(f"cannot read the path that {name} gives in the Redis URL")
    return f"{address}?{urlencode(options)}" if options else address


def _is_accepted(url: str) -> bool:
    try:
        redis.ConnectionPool.from_url(url).make_connection()  # connects nowhere
    except Exception:  # redis-py passes options on unchecked, so a wrong one can raise anything
        return False
    return True
