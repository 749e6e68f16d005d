"""What an API must tell us: how to read a history and a reply, how to put fields back, and how it refuses them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from ..wire.document import Document
from ..wire.framing import Framing
from ..wire.json_objects import JsonObjects
from ..wire.sse import EventStream
from ..wire.values import BOM, Json, Object, Path, members, parse, splice_at
from .assembler import Assembler
from .refusals import Need, Wording
from .turns import Field, Turn

if TYPE_CHECKING:
    from .reader import ClientEditor, VendorReplies


class Role(Enum):
    SYSTEM = auto()
    USER = auto()
    TOOL = auto()
    TOOL_AND_USER = auto()
    """Results, and words of the user, in one entry."""
    ASSISTANT = auto()


def user_role(results: int, parts: int) -> Role:
    """For an API that sends results in the user's entries: the role of one with so many results among its parts."""
    return Role.USER if not results else Role.TOOL if results == parts else Role.TOOL_AND_USER


class Request(Struct, kw_only=True):
    """The view of a request. A dialect adds `entries`, and renames the others to its own keys."""

    model: str | None = None
    stream: Any = None
    system: Any = None
    tools: Raw = msgspec.field(default_factory=Raw)
    continues: Any = None
    """Names history that the vendor keeps."""
    conversation: Any = None
    """The same, if the name stays from one request to the next."""
    tool_choice: Any = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    @property
    def is_for_a_model(self) -> bool:
        """For an API whose path other services use too, as an archive does `/messages`."""
        return True

    @property
    def asks_for_state(self) -> bool:
        """Then the vendor is one that issues state, even if its first replies have none."""
        return False

    @property
    def asks_for_summaries(self) -> bool:
        """Whether the vendor takes the field `SUMMARY` in this request."""
        return False

    @property
    def end_user(self) -> list[Any]:
        """Each of the ways in which a body can say whom it is sent for."""
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        return [self.user, self.safety_identifier, user_id]


class Dialect(ABC):
    name: ClassVar[str]
    route: ClassVar[re.Pattern[str]]
    """Matches the end of a path."""
    route_without_turn: ClassVar[re.Pattern[str] | None] = None
    """The same for routes that take a history and answer with something else, such as a count of its tokens."""
    history_key: ClassVar[str]
    request_shape: ClassVar[msgspec.json.Decoder[Any]]
    joins_entries: ClassVar[bool] = False
    """Assistant entries that follow each other make one turn."""
    field_names: ClassVar[dict[Need, tuple[str, ...]]]
    """The fields that a complaint is about."""
    refusals: ClassVar[Sequence[Wording]] = ()
    """What only this API's vendors say. `refusals.py` has what any gateway may pass on."""
    has_sockets: ClassVar[bool] = False
    """Its route also takes WebSockets, whose frames a proxy may turn into HTTP calls."""
    home_family: ClassVar[str] = ""
    """The models that the API was made for."""
    no_id: ClassVar[Any] = ""
    """What stands in the place of the id of a call that has none."""
    turn_bytes: ClassVar[tuple[bytes, ...]] = (b'"assistant"',)
    """Each step of a history holds one of these. They only help to find a request's predecessor."""

    # Reading a request

    def makes_turn(self, path: str) -> bool:
        return not (self.route_without_turn and self.route_without_turn.search(path))

    def model_route(self, path: str) -> str:
        """The part of a path that a model's streamed, buffered and counting routes share."""
        has_own_segment = not self.makes_turn(path) and ":" not in path
        return path.rstrip("/").rpartition("/")[0] if has_own_segment else path.rstrip("/").partition(":")[0]

    def open(self, body: bytes, text: bytes) -> Document:
        return Document(body, text, self.request_shape.decode, (self.history_key,))

    def open_inside(self, body: bytes, text: bytes, *keys: str) -> Document:
        """For a request that stands under these keys."""

        def decode(whole: bytes) -> Any:
            inner: Json = whole
            for key in keys:
                inner = members(inner)[key]
            return self.request_shape.decode(inner)

        return Document(body, text, decode, (*keys, self.history_key))

    @abstractmethod
    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        """Whose entry it is, and its content as bytes, or for the assistant the parts that `read_turn` takes."""

    @abstractmethod
    def read_turn(self, parts: list[Any]) -> Turn: ...

    @abstractmethod
    def ids_in(self, entry: Any) -> dict[Path, Any]:
        """The ids on an entry's calls and results, by where they stand."""

    # Editing a request

    @abstractmethod
    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        """The turn's entries, changed so that its vendor fields are `fields`."""

    def with_ids(self, entry: Raw, rename: Callable[[str], str]) -> Raw:
        """The entry with other ids on its calls and results."""
        ids = {path: old for path, old in self.ids_in(parse(entry)).items() if isinstance(old, str)}
        edits = {path: new or self.no_id for path, old in ids.items() if (new := rename(old)) != old}
        return Raw(splice_at(entry, edits)) if edits else entry

    def restorable(self, field: Field) -> Field | None:
        """As much of an issued field as the vendor takes back."""
        return field

    def adopt(self, field: Field) -> Field | None:
        """The signature in a field of any dialect, alone and as this one writes it. None if it has no place here."""
        return None

    def take_over(self, field: Field) -> Field | None:
        """A field that the same model issued in another dialect, as this one writes it."""
        return self.adopt(field)

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        """What the vendor takes in place of a field that is gone."""
        return []

    def without_thinking(self, body: bytes) -> bytes:
        """The request with thinking off, for a vendor that takes no stand-in."""
        return body

    # Replies

    def framing(self, opening: bytes, limit: int) -> Framing | None:
        """How to cut a reply that starts with these bytes. None if they do not tell yet.

        Content-Type cannot be trusted: proxies label carelessly, and Gemini's streamed array is JSON too.
        """
        first = opening.lstrip(BOM + b" \t\r\n")[:1]
        if not first:
            return None
        return JsonObjects(limit) if first in b"{[" else EventStream(limit)

    @abstractmethod
    def assembler(self, request: Request) -> Assembler: ...

    def client_editor(self, upstream: "VendorReplies", limit: int) -> "ClientEditor | None":
        """For an API whose clients can carry vendor state that the proxy dropped."""
        return None

    @abstractmethod
    def error(self, status: int, message: str) -> Object:
        """An error body of ours, in this API's shape."""
