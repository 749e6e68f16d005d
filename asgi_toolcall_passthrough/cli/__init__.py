"""The `toolcall-passthrough` command."""

import sys
from importlib.util import find_spec


def main() -> None:
    if missing := [name for name in ("aiohttp", "httptools", "rich", "typer", "uvicorn") if find_spec(name) is None]:
        sys.exit(f'toolcall-passthrough needs {", ".join(missing)}. Install its `cli` extra: pip install ".[cli]"')
    from .commands import commands

    commands()
