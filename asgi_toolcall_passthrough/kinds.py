"""Kinds of plain value that an option or a setting can hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Kind:
    """Its errors start with the name that they are given, and never quote the value, which may be a secret."""

    type: Any
    description: str
    from_text: Callable[[str], Any] = str

    def check(self, name: str, value: Any) -> Any:
        try:
            # msgspec refuses a subclass of float, such as numpy's.
            return msgspec.convert(float(value) if isinstance(value, float) else value, self.type)
        except msgspec.ValidationError:
            raise self._error(name) from None

    def read(self, name: str, value: Any) -> Any:
        """Like `check`, but any value may also be spelled as text, as a variable must spell it."""
        try:
            return self.check(name, self.from_text(value.strip()) if isinstance(value, str) else value)
        except ValueError:
            raise self._error(name) from None

    def _error(self, name: str) -> ValueError:
        return ValueError(f"{name} must be {self.description}")


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


TEXT = Kind(str, "text")
NAMES = Kind(list[Annotated[str, Meta(min_length=1)]], "a list of names", words)
SWITCH = Kind(bool, "true or false", lambda text: _SWITCH_WORDS.get(text.lower()))
COUNT = Kind(Annotated[int, Meta(gt=0)], "a whole number above 0", int)
AMOUNT = Kind(Annotated[float, Meta(gt=0)], "a number above 0", float)
