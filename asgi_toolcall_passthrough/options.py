"""The middleware's options, and their checks. `docs/options.md` describes each one."""

from collections.abc import Iterable
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Annotated, Any

from msgspec import Meta

from .dialects.chat import STANDARD_MESSAGE_KEYS
from .events import Listener
from .gateway.run import ChooseTools
from .gateway.tools import Tool, by_name
from .kinds import AMOUNT, COUNT, NAMES, SWITCH, Kind, words
from .stores import Store
from .tenants import tenant_rule

_MIB = 1024 * 1024
_SECRET = Kind(Annotated[str, Meta(min_length=16)] | None, "random text of 16 characters or more")
_HOST_GROUPS = Kind(
    list[list[Annotated[str, Meta(pattern="^[^/]+$")]]],
    'a list of lists of hosts, such as [["eu.example.com", "us.example.com:8443"]]',
    lambda text: [words(group) for group in text.split(";")],
)
# The options that are plain data. Each is also a key of the settings file, and a variable.
PLAIN_OPTIONS = {
    "secret": _SECRET,
    "fields": NAMES,
    "same_origin": _HOST_GROUPS,
    "recover": SWITCH,
    "observe": SWITCH,
    "tag_ids": SWITCH,
    "max_body_bytes": COUNT,
    "cache_bytes": AMOUNT,
    "max_rounds": COUNT,
    "max_parallel_tools": COUNT,
    "tool_timeout": AMOUNT,
    "max_result_bytes": COUNT,
    "ping_interval": AMOUNT,
}


@dataclass(kw_only=True, eq=False, repr=False)  # no repr: a store's URL can hold a password
class Options:
    """Raises ValueError, which starts with the option's name, for a bad one."""

    store: str | Store | None = None
    tenant: Any = None
    """A function of the ASGI scope, or text for `tenant_rule`, which becomes such a function."""
    secret: str | None = None
    fields: Iterable[str] = ()
    same_origin: Iterable[Iterable[str]] = ()
    recover: bool = True
    observe: bool = False
    tag_ids: bool = True
    on_event: Listener | None = None
    max_body_bytes: int = 128 * _MIB
    cache_bytes: int = 64 * _MIB
    tools: Iterable[Tool] | ChooseTools = ()
    max_rounds: int = 10
    max_parallel_tools: int = 5
    tool_timeout: float = 60
    max_result_bytes: int = _MIB
    ping_interval: float = 10

    def __post_init__(self) -> None:
        if isinstance(self.secret, str):
            self.secret = self.secret.strip()  # one that was read from a file often ends in a line break
        if isinstance(self.tenant, str):
            self.tenant = tenant_rule(self.tenant)

        for name, kind in PLAIN_OPTIONS.items():
            setattr(self, name, kind.check(name, _listed(getattr(self, name))))
        _require(STANDARD_MESSAGE_KEYS.isdisjoint(self.fields), "fields must not name a standard key of a message")

        for name, function in (("tenant", self.tenant), ("on_event", self.on_event)):
            is_plain = callable(function) and not iscoroutinefunction(function)
            _require(function is None or is_plain, f"{name} must be a function, and not an async one")

        _require(not iscoroutinefunction(self.tools), "tools must be a list, or a function that is not async")
        tools = self.tools = self.tools if callable(self.tools) else list(by_name(self.tools).values())
        _require(not (tools and self.observe), "observe changes nothing, so it cannot be used with tools")


def _listed(value: Any) -> Any:
    """Turn any iterable but text into a list, at every depth."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return [_listed(each) for each in value] if is_collection else value


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
