"""Read and edit a reply as it passes, frame by frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec.structs import replace
from xxhash import xxh3_64

from ..wire.framing import Framing
from ..wire.values import splice_at
from .base import Dialect, Request
from .heads import MAY_HOLD_ERROR, is_error, model_in
from .ids import IdTagger, without_tag
from .turns import Call, Turn

_BATCH_BYTES = 32 * 1024
_EARLY_RUNS = 16
"""A vendor that refuses a request after its 200 does so before the model has said anything."""


class FrameEditor(ABC):
    """Holds back only a frame that is not whole yet. After a fault, it passes everything on as it came."""

    def __init__(self, dialect: Dialect, limit: int) -> None:
        self.dialect = dialect
        self.framing: Framing | None = None
        """None until the body has begun."""
        self.fault: Exception | None = None
        self.has_news = False
        """The owner must act before it passes on what `feed` returned: there is a fault, or a turn to record."""
        self._limit = limit

    def feed(self, chunk: bytes) -> bytes:
        """Take a chunk, and return what can go on now."""
        framing = self.framing
        if framing is None:
            framing = self.framing = self.dialect.framing(chunk, self._limit)
        if framing is None or self.fault:
            return chunk
        run = b""
        try:
            run = framing.feed(chunk)
            return run and self._edit(framing, run)
        except Exception as error:
            self.fail(error)
            return run + framing.rest()

    def close(self) -> bytes:
        """The body has ended in good order. Return the rest."""
        rest = self.abandon()
        if self.framing is None or self.fault:
            return rest
        try:
            return self._edit_last(self.framing, rest)
        except Exception as error:
            self.fail(error)
            return rest

    def fail(self, error: Exception) -> None:
        self.fault, self.has_news = error, True

    def abandon(self) -> bytes:
        """The body has broken off. Return what is held."""
        return self.framing.rest() if self.framing else b""

    @abstractmethod
    def _edit(self, framing: Framing, run: bytes) -> bytes: ...

    @abstractmethod
    def _edit_last(self, framing: Framing, rest: bytes) -> bytes: ...


class ReplyReader(FrameEditor):
    """Assembles a reply's turns. With a `tagger` it also tags their ids, and mends what the assembler asks for."""

    def __init__(self, dialect: Dialect, request: Request, limit: int, tagger: IdTagger | None = None) -> None:
        super().__init__(dialect, limit)
        self.refusal = b""
        """An error that came in place of the reply. The owner takes it out."""
        self.model = ""
        """As the reply names it. Only a reader that has no tagger looks."""
        self._early_runs = _EARLY_RUNS
        self._passed = xxh3_64()
        self.recorded: dict[int, Turn] = {}
        """What `new_turns` has returned, by choice."""
        self._assembler = dialect.assembler(request)
        self._tagger = tagger
        self._ids: dict[tuple[int, int], str] = {}
        """The id that each call goes on with, by choice and position."""
        self._unread = bytearray()
        self._latest: list[bytes] = []
        """The payloads that were read last."""
        self._is_closed = False
        self._is_tagged = False
        self._frames_read = 0

    def _edit(self, framing: Framing, run: bytes) -> bytes:
        assembler = self._assembler
        if self._early_runs:
            self._read_early(framing, run)
        # Most frames of an event stream go on at once, and are parsed later.
        if framing.can_batch and not (assembler.ended or assembler.is_urgent(run)):
            self._unread += run
            if len(self._unread) > _BATCH_BYTES:
                self._catch_up()
            return run
        self._catch_up()
        if self.fault:
            return run
        self._latest, self.has_news = [], True
        edited = [self._read(framing, frame, payload) if payload else frame for frame, payload in framing.frames(run)]
        self._passed.update(run := b"".join(edited))
        return run

    def _read_early(self, framing: Framing, run: bytes) -> None:
        if not run.startswith(b":"):  # comments keep a waiting stream alive
            self._early_runs -= 1
        if not (self._tagger or self.model):
            self.model = model_in(next(filter(None, framing.payloads(run)), b""))
        if MAY_HOLD_ERROR(run) and (refusal := next(filter(is_error, framing.payloads(run)), None)):
            self.refusal, self.has_news = refusal, True

    def _edit_last(self, framing: Framing, rest: bytes) -> bytes:
        edited = rest and self._edit(framing, rest)
        self._catch_up()
        self._is_closed = True
        # One JSON document that has ended its turns can have nothing to add.
        self.has_news |= not (self._assembler.ended and self._frames_read == 1 and not framing.can_batch)
        return edited

    def _read(self, framing: Framing, frame: bytes, payload: bytes) -> bytes:
        assembler = self._assembler
        assembler.add((payload,))
        self._frames_read += 1
        if tagger := self._tagger:
            edits = assembler.mends()
            for place in assembler.id_places():
                call, issued = (place.choice, place.position), place.id if isinstance(place.id, str) else ""
                if call not in self._ids:
                    self._ids[call] = tagger.id_for(place.choice, issued, place.name, assembler.has_fields)
                elif issued and not without_tag(self._ids[call]):  # the vendor's id comes after an empty one
                    self._ids[call] = issued + self._ids[call]
                if self._ids[call] != issued:
                    edits[place.path], self._is_tagged = self._ids[call], True
            if edits:
                payload = splice_at(payload, edits)
                frame = framing.with_payload(frame, payload)
        self._latest.append(payload)
        return frame

    def _catch_up(self) -> None:
        if self._unread and self.framing:
            unread, self._unread = bytes(self._unread), bytearray()
            self._passed.update(unread)
            try:
                self._latest = self.framing.payloads(unread)
                self._assembler.add(self._latest)
            except Exception as error:
                self.fail(error)

    def _turns(self, *, unfinished: bool) -> dict[int, Turn]:
        """With the ids that the proxy was given."""
        turns = self._assembler.turns(unfinished=unfinished)
        for choice, turn in turns.items() if self._is_tagged else ():
            calls = [
                Call(self._ids.get((choice, position), call.id), call.name, call.arguments)
                for position, call in enumerate(turn.calls)
            ]
            turns[choice] = replace(turn, calls=tuple(calls))
        return turns

    def new_turns(self) -> list[Turn]:
        """The turns that ended, or changed after their end, since the last call."""
        recorded = self.recorded
        # Some vendors put a finish on every frame. A turn without fields is not worth a write for each.
        new = {
            choice: turn
            for choice, turn in self._turns(unfinished=self._is_closed).items()
            if choice not in recorded or (recorded[choice] != turn and (turn.fields or self._is_closed))
        }
        recorded |= new
        return list(new.values())

    def has_sent(self, payload: bytes) -> bool:
        """Whether this is one of the last payloads that the proxy was given, byte for byte."""
        if payload not in self._latest:
            self._catch_up()
        return payload in self._latest

    def digest_of_output(self) -> int:
        self._catch_up()
        return self._passed.intdigest()

    def has_fields(self) -> bool:
        self._catch_up()
        return self._assembler.has_fields()

    def turns_so_far(self) -> dict[int, Turn]:
        self._catch_up()
        return self._turns(unfinished=True)


VendorReplies = Callable[[], Sequence[ReplyReader]]
"""Gives the replies that the vendor has begun for one request."""


class ClientEditor(FrameEditor):
    """Edits the reply that the client gets."""

    def __init__(self, dialect: Dialect, upstream: VendorReplies, limit: int) -> None:
        super().__init__(dialect, limit)
        self.added: list[Turn] = []
        """Finished turns that got a field from us, with those fields' names. The owner takes them out."""
        self._upstream = upstream

    @abstractmethod
    def passes(self, chunk: bytes) -> bool:
        """A quick way to know that `feed` would return this chunk, and need not see it."""
