"""A turn that is a list of blocks. Its vendor state is whole blocks, and unknown keys on the others."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Raw

from ..wire.values import Json, Object, elements, encode, first_byte, members, parse, splice
from .block_order import OURS, TEXT, interleave, is_call, places
from .turns import Field, Turn, field_edits


def key_fields(kinds: Sequence[str], keys: Sequence[Object]) -> list[Field]:
    """A field for each unknown key, given the kind and the unknown keys of each block."""
    if not any(keys):
        return []
    return [
        Field(prefix + key, value, call)
        for (prefix, call), own in zip(_holders(kinds), keys, strict=True)
        for key, value in own.items()
    ]


def key_edits(kinds: Sequence[str], old: Sequence[Field], new: Sequence[Field]) -> dict[int, Object]:
    """The keys to set and to remove, by the position of their block."""
    edits = field_edits(old, new)
    by_holder: dict[tuple[str, int | None], Object] = {("", call): keys for call, keys in edits.items()}
    for name, value in by_holder.pop(("", None), {}).items():
        block, colon, key = name.partition(": ")
        if colon:
            by_holder.setdefault((block + colon, None), {})[key] = value
    return (
        {at: by_holder[holder] for at, holder in enumerate(_holders(kinds)) if holder in by_holder} if by_holder else {}
    )


def _holders(kinds: Sequence[str]) -> list[tuple[str, int | None]]:
    """For each block, how its fields' names start and which call it is.

    Other blocks are known only by their place, as `text 1 of 2: `. If some are merged or dropped, none is known.
    """
    totals, seen, calls = Counter(kinds), Counter[str](), 0
    holders: list[tuple[str, int | None]] = []
    for kind in kinds:
        seen[kind] += 1
        holders.append(("", calls) if is_call(kind) else (f"{kind} {seen[kind]} of {totals[kind]}: ", None))
        calls += is_call(kind)
    return holders


def keys_beyond(known: frozenset[str], block: Object) -> Object:
    """Null ones too, since a vendor can refuse those. They are never restored."""
    if known.issuperset(block):
        return {}
    return {key: value for key, value in block.items() if key not in known}


class Blocks(ABC):
    """One API's blocks."""

    groups: ClassVar[Mapping[str, bool]]
    """The fields that are lists of whole blocks, in the order of putting back, and whether each is chained."""

    @abstractmethod
    def kind(self, block: Object) -> str:
        """For a layout. See `block_order.py`."""

    @abstractmethod
    def group(self, block: Object) -> str | None:
        """The field that the whole block belongs to."""

    def unknown_keys(self, block: Object) -> Object:
        return {}

    def with_keys(self, block: Raw, keys: Object) -> Json:
        return splice(block, keys)

    def fields(self, blocks: Sequence[Object]) -> list[Field]:
        kinds, groups = list(map(self.kind, blocks)), list(map(self.group, blocks))
        keys = [{} if group else self.unknown_keys(block) for block, group in zip(blocks, groups, strict=True)]
        fields: list[Field] = []
        known: set[str | None] = {None}
        for name, is_chained in self.groups.items() if any(groups) else ():
            if own := [block for block, group in zip(blocks, groups, strict=True) if group == name]:
                # A layout leaves out the groups that are put back later.
                pairs = [pair for pair in zip(kinds, groups, strict=True) if pair[1] in known or pair[1] == name]
                layout = tuple([OURS if group == name else kind for kind, group in pairs])
                fields.append(Field(name, own, chained=is_chained, layout=layout))
            known.add(name)
        return fields + key_fields(kinds, keys)

    def write(self, raws: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> list[Any]:
        """The blocks, changed so that their vendor state is `fields`."""
        blocks = [parse(raw) for raw in raws]
        kinds, groups = list(map(self.kind, blocks)), list(map(self.group, blocks))
        edits = key_edits(kinds, turn.fields, fields)
        edited = [Raw(self.with_keys(raw, edits[at])) if at in edits else raw for at, raw in enumerate(raws)]
        old, new = (
            [each for each in side if each.call is None and each.name in self.groups] for side in (turn.fields, fields)
        )
        if old == new:
            return edited
        written: list[tuple[Any, str]] = [
            (raw, kind) for raw, kind, group in zip(edited, kinds, groups, strict=True) if not group
        ]
        for name in self.groups:
            spelled = [raw for raw, group in zip(raws, groups, strict=True) if group == name]
            for field in (each for each in new if each.name == name):
                own = zip(spelled if field in old else field.value, map(self.kind, field.value), strict=True)
                written = interleave(
                    written, zip(places(field.layout, [kind for _, kind in written]), own, strict=True)
                )
        return [block for block, _ in written]

    def content(self, message: Json, turn: Turn, fields: Sequence[Field]) -> list[Any]:
        """The same for a message that has its blocks, or a string, in `content`."""
        content = members(message).get("content", Raw(b"null"))
        if first_byte(content) != b"[":
            content = Raw(encode([{"type": TEXT, TEXT: content}] if parse(content) else []))
        return self.write(elements(content), turn, fields)

    def write_content(self, message: Json, turn: Turn, fields: Sequence[Field]) -> list[Json]:
        """The message with that content, unless none is left."""
        content = self.content(message, turn, fields)
        return [splice(message, {"content": content})] if content else []
