"""Flags over variables over the file."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from .file import read_file, with_variables
from .keys import ANY_NAME, KEYS
from .variables import SEARCH_VARIABLES, read_variables, variable_for


class _Text(NamedTuple):
    """What a flag or a variable says."""

    text: str
    source: str


class Settings:
    """Raises ValueError, which names the source and the key, for a bad setting.

    A value is checked when it is asked for, so `purge` needs none of the variables that the file's tools name.
    """

    def __init__(self, flags: Mapping[str, object] | None = None) -> None:
        self._texts = {name: _Text(text, variable_for(name)) for name, text in read_variables().items()}
        if header := self._texts.get("tenant_header"):
            self._texts.setdefault("tenant", header._replace(text=f"header:{header.text}"))
        self._flags: dict[str, str] = {}
        for name, value in (flags or {}).items():
            self.set_flag(name, value)
        self.path = os.path.expanduser(self._texts["config"].text) if "config" in self._texts else ""
        self._file = read_file(self.path) if self.path else {}

    def set_flag(self, name: str, value: object) -> None:
        if value is not None and (text := str(value).strip()):
            self._texts[name] = _Text(text, "the command line")
            self._flags[name] = text

    def flags_as_variables(self) -> dict[str, str]:
        """With these, `Settings()` in a new process is the same as this one."""
        return {variable_for(name): text for name, text in self._flags.items()}

    def get(self, key: str, default: Any = None) -> Any:
        """Not for `[search]`, which has a method of its own."""
        described = KEYS[key]
        if key in self._texts:
            with self.naming_sources():
                return described.read(key, self._texts[key].text)
        if key in self._file:
            with errors_from(self.path):
                return _read(key, self._file[key], described)
        return default

    def require(self, key: str, on_the_command_line: str) -> Any:
        if value := self.get(key):
            return value
        raise ValueError(f"{key} is missing. Give {on_the_command_line}, {variable_for(key)}, or {key} in the file.")

    def search(self) -> dict[str, Any] | None:
        """The `[search]` table, with its variables laid over it. None if search is off."""
        given = {}
        for key, name in SEARCH_VARIABLES.items():
            if name in self._texts:
                with errors_from(self._texts[name].source):
                    given[key] = KEYS["search"][key].read(name, self._texts[name].text)
        if "backend" not in given and "search" not in self._file:
            return None
        in_file = self._file.get("search", {})
        replaced = set(given)
        backends = {str(each["backend"]).strip().lower() for each in (in_file, given) if "backend" in each}
        if len(backends) > 1:
            replaced |= {"api_key", "url"}  # one service's key must not go to another
        with errors_from(self.path):
            kept = {key: value for key, value in in_file.items() if key not in replaced}
            return {**_read("search", kept, KEYS["search"]), **given}

    @contextmanager
    def naming_sources(self) -> Iterator[None]:
        """An error that starts with a setting's key, as the middleware's do, is told where that came from."""
        try:
            yield
        except ValueError as error:
            key = re.split(r"\W", str(error))[0]
            if key not in self._texts and key not in self._file:
                raise
            source = self._texts[key].source if key in self._texts else self.path
            raise ValueError(f"{source}: {error}") from None


@contextmanager
def errors_from(source: str) -> Iterator[None]:
    """Put `source` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _read(key: str, value: Any, described: Any) -> Any:
    if not isinstance(described, dict):
        return described.read(key, with_variables(key, value))
    return {
        name: _read(f"{key}.{name}", each, described.get(name) or described[ANY_NAME]) for name, each in value.items()
    }
