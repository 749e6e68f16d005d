"""The middleware's options, and their checks. `docs/options.md` describes each one."""

from collections.abc import Iterable
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from .dialects.chat import STANDARD_MESSAGE_KEYS
from .edges.callers import TenantOf
from .events import Listener
from .gateway.run import ChooseTools
from .gateway.tools import Tool, by_name
from .stores import Store

_MIB = 1024 * 1024
_Name = Annotated[str, Meta(min_length=1)]
_Host = Annotated[str, Meta(pattern="^[^/]+$")]

_SWITCH = bool, "True or False"
_COUNT = Annotated[int, Meta(gt=0)], "a whole number above 0"
_AMOUNT = Annotated[float, Meta(gt=0)], "a number above 0"
# For each option that is plain data: its type, and how an error describes that type.
_TYPES: dict[str, tuple[Any, str]] = {
    "secret": (Annotated[str, Meta(min_length=16)] | None, "random text of 16 characters or more"),
    "fields": (list[_Name], "a list of key names"),
    "same_origin": (list[list[_Host]], 'a list of lists of hosts, such as [["eu.example.com", "us.example.com:8443"]]'),
    "recover": _SWITCH,
    "observe": _SWITCH,
    "tag_ids": _SWITCH,
    "max_body_bytes": _COUNT,
    "cache_bytes": _AMOUNT,
    "max_rounds": _COUNT,
    "max_parallel_tools": _COUNT,
    "tool_timeout": _AMOUNT,
    "max_result_bytes": _COUNT,
    "ping_interval": _AMOUNT,
}


@dataclass(kw_only=True, eq=False, repr=False)  # no repr: a store's URL can hold a password
class Options:
    """Raises ValueError, which starts with the option's name, for a bad one."""

    store: str | Store | None = None
    tenant: TenantOf | None = None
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
        for name, (kind, description) in _TYPES.items():
            try:
                setattr(self, name, msgspec.convert(_listed(getattr(self, name)), kind))
            except msgspec.ValidationError:
                raise ValueError(f"{name} must be {description}") from None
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
