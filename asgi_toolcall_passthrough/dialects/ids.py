"""How much a tool-call id says about which call it is."""

import re
from enum import IntEnum

from .turns import Call

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RUN = re.compile(r"[A-Za-z0-9]{6,}")
# Words and a counter: `functions`, `toolCall12`, `000017`. Random ids of 8 or 9 characters can look like any word.
_COUNTED = re.compile(r"(?:(?i:call|tool|functions?|use)+|(?!.{8,9}$)(?:[A-Z]?[a-z]{3,}+){0,3})0*\d{0,4}")


class Strength(IntEnum):
    POSITIONAL = 0
    SHORT = 1
    UNIQUE = 2


def strength(call: Call) -> Strength:
    # Kimi writes the tool's name into a positional id.
    text = call.id[:256]
    if len(call.name) > 3:
        text = text.replace(call.name, "_").replace(call.name.replace("_", ""), "_")
    level = Strength.POSITIONAL
    for run in _RUN.findall(text):
        variety = len(set(run))
        if variety > 2 and not _COUNTED.fullmatch(run):
            if len(run) >= 16 and variety >= 8 and not run.isdigit() and "00000" not in run:
                return Strength.UNIQUE
            level = Strength.SHORT
    uuid = _UUID.search(text) if "-" in text else None
    return Strength.UNIQUE if uuid and len(set(uuid[0])) >= 8 else level
