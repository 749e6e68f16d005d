"""Print the table. Words on the command line choose the rows that contain them."""

import sys

import anyio

from .cases import Frames, History, LoopFrames
from .processes import ImportTime, InLiteLLM, OnRedis, RelayProcess, Unavailable

OTHERS = ("messages", "gemini", "responses", "converse", "invoke", "ollama")
CASES = [
    ("100 calls, 200 B results", 0.5, History(result_bytes=200)),
    ("100 calls, 4 kB results", 0.35, History()),
    *(
        (f"100 calls, 4 kB, {name}", 0.5, History(dialect=name))
        for name in (*OTHERS, "mistral", "interactions", "code-assist")
    ),
    ("300 calls, 10 kB results", 0.25, History(calls=300, result_bytes=10_000)),
    ("100 calls, 4 kB, a vendor with no fields", 0.15, History(has_fields=False)),
    ("5 calls, against the bare proxy's CPU", 1.0, History(calls=5, result_bytes=200, against_bare=True)),
    ("A text frame", 0.35, Frames()),
    ("A reasoning frame", 0.5, Frames(kind="reasoning")),
    ("An arguments frame", None, Frames(kind="arguments")),
    *((f"A text frame, {name}", None, Frames(name)) for name in OTHERS),
    *((f"A text frame in a gateway loop, {name}", 1.0, LoopFrames(name)) for name in ("messages", "chat", "responses")),
    ("100 calls, 4 kB, an echoing client", None, History(echoes=True)),
    ("100 calls, 4 kB, tagged ids", None, History(short_ids=True)),
    ("100 calls, 4 kB, positional ids", None, History(positional_ids=True)),
    ("100 calls, 4 kB, the time in the system prompt", None, History(clock_in_prompt=True)),
    ("100 calls, 4 kB, both of those", None, History(positional_ids=True, clock_in_prompt=True)),
    ("100 calls, 4 kB, 4 kB of reasoning each", None, History(thought_bytes=4000)),
    ("100 calls, 4 kB, ten 300 kB images", None, History(images=10)),
    ("100 calls, 4 kB, four workers in turn", None, History(workers=4)),
    ("100 calls, 4 kB, a sliding window", None, History(window=True)),
    ("100 calls, 4 kB, a cold process", None, History(cold=True)),
    ("100 calls, 4 kB, two workers on Redis", None, OnRedis()),
    ("The relay at 100 calls, against a plain httpx reverse proxy", None, RelayProcess()),
    ("LiteLLM at 100 calls, against its own CPU", 0.02, InLiteLLM()),
    ("Import, against `import fastapi`", None, ImportTime()),
]


async def main(words: list[str]) -> None:
    print("| Case | Added, µs | Yardstick, µs | Ratio | Goal |\n|---|--:|--:|--:|--:|")
    for name, goal, case in CASES:
        if not words or any(word in name for word in words):
            try:
                added, yardstick = await case.measure()
            except Unavailable as reason:
                print(f"| {name} | | | {reason} | |")
                continue
            digits, ratio = 1 if yardstick < 50_000 else 0, added / yardstick
            figures = f"{added / 1000:,.{digits}f} | {yardstick / 1000:,.{digits}f}"
            print(f"| {name} | {figures} | {ratio:.{3 if ratio < 0.05 else 2}f} | {goal or ''} |", flush=True)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
