"""The TOML file. No error quotes a value, since any may be a secret."""

import os
import re
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .keys import ANY_NAME, KEYS, Table

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)\})?")


def read_file(path: str) -> dict[str, Any]:
    """The file's contents, with its keys checked. A value is checked when it is used."""
    try:
        contents = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))  # some editors start a file with a BOM
        _check_keys(contents, KEYS, "")
    except OSError as error:
        raise ValueError(f"{path}: cannot read it ({error.strerror})") from None
    except UnicodeError:
        raise ValueError(f"{path}: it must be in UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: it is not valid TOML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return contents


def _check_keys(given: dict[str, Any], table: Table, above: str) -> None:
    for key, value in given.items():
        described = table.get(key) or table.get(ANY_NAME)
        if described is None:
            raise ValueError(f"unknown key {above}{key}. {_advice(key, table, above)}")
        if isinstance(described, dict):
            if not isinstance(value, dict):
                heading = above + (ANY_NAME if ANY_NAME in table else key)
                if ANY_NAME in described:
                    heading += f".{ANY_NAME}"
                raise ValueError(f"{above}{key} must be a table, under a line such as [{heading}]")
            _check_keys(value, described, f"{above}{key}.")


def _advice(key: str, table: Table, above: str) -> str:
    if key in KEYS:  # TOML puts a line at the end of the file into the last table
        return f"Did you mean {key}, at the top of the file, before any [table]?"
    misspelt = [above + each for each in get_close_matches(key.lower(), table, n=1)]
    misplaced = list(_homes(key))
    if misspelt or misplaced:
        return f"Did you mean {' or '.join(misplaced + misspelt)}?"
    return f"The keys here are {', '.join(table)}."


def _homes(key: str, table: Table = KEYS, above: str = "") -> Iterator[str]:
    """The full name of the key in each table that has it."""
    for name, described in table.items():
        if name == key:
            yield above + name
        if isinstance(described, dict):
            yield from _homes(key, described, f"{above}{name}.")


def with_variables(key: str, value: Any) -> Any:
    """Replace each `${NAME}` by that variable, at any depth. `$${` stands for `${` itself."""

    def replacement(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if not reference["name"]:
            raise ValueError(f"{key} has a ${{ that is not a ${{NAME}}. Write $${{ for those two characters.")
        if text := os.environ.get(reference["name"], "").strip():
            return text
        raise ValueError(f"{key} needs the variable {reference['name']}, which is empty or not set")

    if isinstance(value, dict):
        return {name: with_variables(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_variables(key, each) for each in value]
    return _REFERENCE.sub(replacement, value) if isinstance(value, str) else value
