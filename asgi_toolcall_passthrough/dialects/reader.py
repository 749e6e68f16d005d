"""Read and edit a reply as it passes, frame by frame."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace
from xxhash import xxh3_64

from ..wire.framing import Framing
from ..wire.long_strings import LONG, LongStrings
from ..wire.values import renamed, splice_at
from .assembler import Followers
from .base import Dialect, Request
from .heads import is_error, may_hold_error, model_in
from .ids import IdTagger, without_tag
from .pace import Pace
from .turns import Call, Turn

_FIRST_BATCH_BYTES, _BATCH_BYTES = 4 * 1024, 32 * 1024
"""The first is small, since it shows what the frames that follow will be like."""
_EARLY_RUNS = 16
"""A vendor that refuses a request after its 200 does so before the model has said anything."""
_MAY_HOLD_STATE = re.compile(rb'(?:ignature"\s*:\s*"[^"]|encrypted|"name"\s*:\s*"[^"])').search
"""A signature, a ciphertext or the start of a call, in any API."""

VendorReplies = Callable[[], Sequence["ReplyReader"]]
"""Gives the replies that the vendor has begun for one request."""


class FrameEditor(ABC):
    """Holds back only a frame that is not whole yet. After a fault, it passes everything on as it came."""

    def __init__(self, dialect: Dialect, upstream: VendorReplies, limit: int) -> None:
        self.dialect = dialect
        self.framing: Framing | None = None
        """None until the body has begun."""
        self.fault: Exception | None = None
        self.has_news = False
        """The owner must act before it passes on what `feed` returned: there is a fault, or a turn to record."""
        self.long_strings = LongStrings()
        self._upstream, self._limit = upstream, limit
        self._followers: Followers | None = None
        """Frames that have gone on, and that `_catch_up` has yet to read."""
        self._output = xxh3_64()

    def feed(self, chunk: bytes) -> bytes:
        """Take a chunk, and return what can go on now."""
        framing = self.framing
        if framing is None:
            framing = self.framing = self.dialect.framing(chunk, self._limit)
        if framing is None or self.fault:
            self._output.update(chunk)
            return chunk
        run = b""
        try:
            run = framing.feed(chunk)
            if run and not (self._followers and self._followers.take(run)):
                run = self._edit(framing, run) if len(run) < LONG else self._edit_large(framing, run)
        except Exception as error:
            self.fail(error)
            run += framing.rest()
        self._output.update(run)
        return run

    def close(self) -> bytes:
        """The body has ended in good order. Return the rest."""
        rest = self.abandon()
        if self.framing and not self.fault:
            try:
                rest = self._edit_last(self.framing, rest)
            except Exception as error:
                self.fail(error)
        self._output.update(rest)
        return rest

    def digest_of_output(self) -> int:
        return self._output.intdigest()

    def fail(self, error: Exception) -> None:
        self.fault, self.has_news = error, True

    def abandon(self) -> bytes:
        """The body has broken off. Return what is held."""
        return self.framing.rest() if self.framing else b""

    def _edit_large(self, framing: Framing, run: bytes) -> bytes:
        if not framing.is_text:
            return self._edit(framing, run)
        self._catch_up()
        parsed = [reply.long_strings for reply in self._upstream()]
        edited = self.long_strings.edit(run, partial(self._edit, framing), parsed)
        self._catch_up()  # while the stand-ins are known
        return edited

    @abstractmethod
    def _catch_up(self) -> None:
        """Read the frames that have gone on unread."""

    @abstractmethod
    def _edit(self, framing: Framing, run: bytes) -> bytes: ...

    @abstractmethod
    def _edit_last(self, framing: Framing, rest: bytes) -> bytes: ...


class ReplyReader(FrameEditor):
    """Assembles a reply's turns. With a `tagger` it also tags their ids, and mends what the assembler asks for.

    No frame waits, but three kinds of work do:

    - Parsing. A frame that cannot end a turn or need an edit is put in `_unread`, and parsed later in a batch.
    - Even that, for frames just like the last one. `_followers` keeps only what they add.
    - Recording a turn again and again, when every frame claims to end it. A `Pace` spaces that out.

    `_catch_up` does the first two, in order, before any other frame is parsed or any turn is asked for.
    """

    def __init__(
        self, dialect: Dialect, request: Request, upstream: VendorReplies, limit: int, tagger: IdTagger | None = None
    ) -> None:
        super().__init__(dialect, upstream, limit)
        self.refusal = b""
        """An error that came in place of the reply. The owner takes it out."""
        self.model = ""
        """As the reply names it. Only a reader that has no tagger looks."""
        self._early_runs = _EARLY_RUNS
        self.recorded: dict[int, Turn] = {}
        """What `new_turns` has returned, by choice."""
        self._assembler = dialect.assembler(request)
        self._assembler.long_strings = self.long_strings
        self._tagger = tagger
        self._ids: dict[tuple[int, int], str] = {}
        """The id that each call goes on with, by choice and position."""
        self._size = 0
        """How many bytes have been parsed."""
        self._unread, self._batch_bytes = bytearray(), _FIRST_BATCH_BYTES
        self._ends, self._text_pace, self._state_pace = (0, False), Pace(), Pace()
        self._is_behind = False
        """The pace has put off the recording of a change."""
        self._latest: list[bytes] = []
        """The payloads that were read last."""
        self._is_closed = False
        self._is_tagged = False
        self._frames_read = 0

    def _edit(self, framing: Framing, run: bytes) -> bytes:
        if self._early_runs:
            self._read_early(framing, run)
        if self._followers:
            self._catch_up()
        assembler = self._assembler
        # Most frames of a stream go on at once, and are parsed later.
        if framing.can_batch and not (assembler.ended or assembler.is_urgent(run)):
            self._unread += run
            if len(self._unread) > self._batch_bytes:
                self._batch_bytes = _BATCH_BYTES
                self._catch_up()
                self._expect_followers()
            return run
        self._catch_up()
        if self.fault:
            return run
        self._latest = []
        frames = [self._read(framing, frame, payload) if payload else frame for frame, payload in framing.frames(run)]
        edited = b"".join(frames)
        self._size += len(run)
        if edited == run and framing.can_batch:
            self._expect_followers()
        self._note_ends(framing, run)
        return edited

    def _expect_followers(self) -> None:
        if self._latest and not (self._assembler.ended or self.fault):
            self._followers = self._assembler.followers(self._latest[-1])
            self._early_runs = 0 if self._followers else self._early_runs

    def _note_ends(self, framing: Framing, run: bytes) -> None:
        """What ends for the first time is recorded at once. Changes after that are recorded at a pace."""
        ends = self._assembler.ends(), framing.has_met_its_end
        if ends != self._ends:
            self._ends, self._text_pace, self._state_pace = ends, Pace(), Pace()
        elif not (any(ends) and self._latest):
            return
        # Text must not use up the turns of the frame that matters most, which often comes last.
        pace = self._state_pace if _MAY_HOLD_STATE(run) else self._text_pace
        self._is_behind = not pace.allows(self._size + self.long_strings.total_size)
        self.has_news |= not self._is_behind

    def abandon(self) -> bytes:
        self.has_news |= self._is_behind
        return super().abandon()

    def _read_early(self, framing: Framing, run: bytes) -> None:
        if not run.startswith(b":"):  # comments keep a waiting stream alive
            self._early_runs -= 1
        if not (self._tagger or self.model):
            self.model = model_in(next(filter(None, framing.payloads(run)), b""))
        if may_hold_error(run) and (refusal := next(filter(is_error, framing.payloads(run)), None)):
            self.refusal, self.has_news = self.long_strings.spelled_out(refusal), True

    def _edit_last(self, framing: Framing, rest: bytes) -> bytes:
        edited = rest and (self._edit if len(rest) < LONG else self._edit_large)(framing, rest)
        self._catch_up()
        self._is_closed = True
        # One JSON document that has ended its turns can have nothing to add.
        is_one_document = self._frames_read == 1 and not framing.can_batch
        self.has_news |= not (is_one_document and self._assembler.ended)
        return edited

    def _read(self, framing: Framing, frame: bytes, payload: bytes) -> bytes:
        self._assembler.add((payload,))
        self._frames_read += 1
        if self._tagger and (edited := self._tagged_and_mended(payload, self._tagger)):
            payload, frame = edited, framing.with_payload(frame, edited)
        self._latest.append(payload)
        return frame

    def _tagged_and_mended(self, payload: bytes, tagger: IdTagger) -> bytes | None:
        assembler = self._assembler
        edits, names = assembler.mends(), []
        for place in assembler.id_places():
            call, issued = (place.choice, place.position), place.id if isinstance(place.id, str) else ""
            if call not in self._ids:
                self._ids[call] = tagger.id_for(place.choice, issued, place.name, assembler.has_fields)
            elif issued and not without_tag(self._ids[call]):  # the vendor's id comes after an empty one
                self._ids[call] = issued + self._ids[call]
            if self._ids[call] != issued:
                edits[place.path], self._is_tagged = self._ids[call], True
                names.append((issued, self._ids[call]))
        if not edits:
            return None
        return (len(names) == len(edits) and renamed(payload, names)) or splice_at(payload, edits)

    def _catch_up(self) -> None:
        try:
            if followers := self._followers:
                self._followers = None
                self._add(followers.as_events())
            if self._unread and self.framing:
                unread, self._unread = bytes(self._unread), bytearray()
                self._latest = self.framing.payloads(unread)
                self._add(self._latest)
        except Exception as error:
            self.fail(error)

    def _add(self, payloads: list[bytes]) -> None:
        self._size += sum(map(len, payloads))
        self._assembler.add(payloads)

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
        recorded, self._is_behind = self.recorded, False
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

    def progress(self) -> int:
        """A number that grows whenever the turns may have changed."""
        self._catch_up()
        return self._size

    def has_fields(self) -> bool:
        self._catch_up()
        return self._assembler.has_fields()

    def turns_so_far(self) -> dict[int, Turn]:
        self._catch_up()
        return self._turns(unfinished=True)


class ClientEditor(FrameEditor):
    """Edits the reply that the client gets."""

    def __init__(self, dialect: Dialect, upstream: VendorReplies, limit: int) -> None:
        super().__init__(dialect, upstream, limit)
        self.added: list[Turn] = []
        """Finished turns that got a field from us, with those fields' names. The owner takes them out."""

    @abstractmethod
    def takes_unchanged(self, chunk: bytes) -> bool:
        """A quick stand-in for `feed`. If true, the chunk has been taken, and goes on as it is."""
