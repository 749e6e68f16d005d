"""Many rounds in, one reply out: the part that every API shares."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ...wire.values import Object
from ..calls import Declared, ToolCall
from ..links import Source
from ..tools import Outcome
from .usage import joined_usage

if TYPE_CHECKING:
    from .base import LoopApi


class Composer(ABC):
    """Joins the rounds' replies into the one reply that the client sees."""

    ping: ClassVar[bytes] = b": ping\n\n"
    required_counts: ClassVar[tuple[str, ...]] = ()
    """Of an entry in `usage.iterations`."""

    def __init__(self, api: "LoopApi", declared: Mapping[str, Declared]) -> None:
        self.api, self.declared = api, declared
        self.rounds = 0
        self.earlier: list[Object] = []
        """The parts of earlier rounds that the client is shown, and the native calls."""
        self.shows_native_calls = False
        self.sources: dict[str, Source] = {}
        """The pages that this loop has found, by canonical URL."""
        self._parts_sent = 0
        self._earlier_usage: list[Object] = []
        self.usage: Object = {}

    def begin_round(self) -> None:
        if self.rounds:
            self._earlier_usage.append(self.usage)
        self.rounds += 1
        self.usage = {}
        self.ended = False
        """The protocol's own end marker has come."""
        self.failed = False
        """The stream held an error, which the client has been sent."""
        self.hides_calls = False
        self.stop: Any = None
        self._reply: Object = {}

    def _next_index(self) -> int:
        self._parts_sent += 1
        return self._parts_sent - 1

    def _end_with(self, reply: Object, stop: Any) -> None:
        """End the round on a whole reply, once its parts have been taken."""
        self._reply, self.stop, self.usage = reply, stop, reply.get("usage") or {}
        self.hides_calls, self.ended = any(map(self.is_ours, self.parts())), True

    def total_usage(self) -> Object:
        return joined_usage([*self._earlier_usage, self.usage], self.required_counts)

    def is_ours(self, part: Object) -> bool:
        call = self.api.call_of(part)
        return call is not None and call.name in self.declared

    def visible_parts(self) -> list[Object]:
        return [part for part in self.parts() if not self.is_ours(part)]

    def may_become_ours(self, name: str) -> bool:
        """For a name that may come in pieces."""
        return any(each.startswith(name) for each in self.declared)

    def our_calls(self) -> list[ToolCall]:
        return [call for call in self.api.open_calls(self.parts()).values() if call.name in self.declared]

    def has_client_calls(self) -> bool:
        return any(call.name not in self.declared for call in self.api.open_calls(self.parts()).values())

    def next_round_edits(self, settings: Object) -> Object:
        """What the next request must say of this round, outside its history."""
        return {}

    @property
    def is_untouched(self) -> bool:
        return self.rounds == 1 and not self.hides_calls

    @property
    @abstractmethod
    def is_whole(self) -> bool:
        """The model stopped by itself, so its calls are complete."""

    @abstractmethod
    def parts(self) -> list[Object]:
        """This round's parts."""

    @abstractmethod
    def take_frame(self, frame: bytes, payload: bytes) -> bytes:
        """Return what the client gets now."""

    def take_end_of_body(self) -> None:  # noqa: B027
        """For a protocol whose streams may end without a marker."""

    @abstractmethod
    def take_document(self, reply: Object) -> None: ...

    def native_call_begins(self, call: ToolCall) -> bytes:
        """Add a call of a native tool to `earlier`, and return its frames."""
        raise NotImplementedError

    def native_call_ends(self, outcome: Outcome) -> bytes:
        raise NotImplementedError

    @abstractmethod
    def last_frames(self, shown: list[Object]) -> bytes: ...

    @abstractmethod
    def document(self, shown: list[Object]) -> Object: ...

    @abstractmethod
    def error_frames(self, error: Object) -> bytes: ...

    def reply_ids(self) -> tuple[str, str] | None:
        """If a later request can name this reply: the id that the client has, and the last round's."""
        return None


def renumbered(frame: bytes, key: bytes, old: int | None, new: int) -> bytes:
    """For a frame that holds the key once. Within a string its quotes would be escaped."""
    if old is None or old == new:
        return frame
    spelled = b'"%s":%d' % (key, new)
    edited = frame.replace(b'"%s":%d' % (key, old), spelled, 1)
    return edited if edited != frame else re.sub(rb'"%s"\s*:\s*\d+' % key, spelled, frame, count=1)
