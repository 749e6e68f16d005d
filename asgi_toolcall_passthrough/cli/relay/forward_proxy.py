"""The forward proxy that the environment names for a URL.

It is worked out once. aiohttp's `trust_env` would do it in a thread for each request, would not read ALL_PROXY,
and would add passwords from ~/.netrc.
"""

from base64 import b64encode
from typing import NamedTuple
from urllib.request import getproxies

import httpx


class ForwardProxy(NamedTuple):
    url: str
    """Without the user name and password, so that no error can quote them."""
    headers: dict[str, str]


def forward_proxy_for(url: httpx.URL) -> ForwardProxy | None:
    variables = getproxies()
    kind = url.scheme if variables.get(url.scheme, "").strip() else "all"
    address = variables.get(kind, "").strip()
    if not address or any(_covers(entry.strip().lower(), url) for entry in variables.get("no", "").split(",")):
        return None
    try:
        proxy = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        proxy = httpx.URL()
    if proxy.scheme not in ("http", "https") or not proxy.host or not 0 < (proxy.port or 1) < 65536:
        raise ValueError(
            f"{kind.upper()}_PROXY must be an http:// or https:// URL. The relay cannot use a SOCKS proxy. "
            "To go without a proxy, put the upstream's host in NO_PROXY."
        )
    login = b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
    headers = {"proxy-authorization": f"Basic {login}"} if proxy.userinfo else {}
    return ForwardProxy(f"{proxy.scheme}://{proxy.netloc.decode()}", headers)


def _covers(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY, such as `example.com`, `.example.com:8443` or `http://[::1]`, is for this URL."""
    scheme, _, place = entry.rpartition("://")
    place = place.partition("/")[0]
    if not place or scheme not in ("", "all", url.scheme):
        return False
    host = url.raw_host.decode()
    in_url = f"[{host}]" if ":" in host else host
    names = (host, in_url, f"{in_url}:{url.port or (443 if url.scheme == 'https' else 80)}")
    # `example.com` is that host and those under it. `.example.com` and `*.example.com` are only those under it.
    return place == "*" or place in names or any(name.endswith("." + place.lstrip("*.")) for name in names)
