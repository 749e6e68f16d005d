"""Print the table. Words on the command line choose the rows that contain them."""

import sys

import anyio

from .cases import Frames, History, LoopFrames
from .processes import ImportTime, InLiteLLM, OnRedis, Unavailable
from .relay import RelayFrame, RelayRequest

OTHERS = ("messages", "gemini", "responses", "converse", "invoke", "ollama")
CASES = [
    ("A lossy proxy", 0.4, History(proxy="lossy")),
    ("A proxy that parses and writes, and drops nothing", 0.4, History(proxy="parsing")),
    ("A sliding window", 0.6, History(edit="window")),
    ("An old result cleared on each step", 0.6, History(edit="clear")),
    ("A sliding window, through a lossy proxy", 1.0, History(edit="window", proxy="lossy")),
    ("An old result cleared, through a lossy proxy", 1.0, History(edit="clear", proxy="lossy")),
    ("A cold process", 2.0, History(cold=True)),
    ("A growing history", 0.3, History()),
    ("A vendor with no fields", 0.15, History(has_fields=False)),
    ("200 B results", 0.6, History(result_bytes=200)),
    ("5 calls, against the bare proxy's CPU", 1.5, History(calls=5, result_bytes=200, against_bare=True)),
    ("300 calls of 10 kB", None, History(calls=300, result_bytes=10_000)),
    *((f"The {name} API", 0.5, History(dialect=name)) for name in (*OTHERS, "mistral", "interactions", "code-assist")),
    ("A text frame", 0.35, Frames()),
    ("A reasoning frame", 0.5, Frames(kind="reasoning")),
    ("An arguments frame", 0.5, Frames(kind="arguments")),
    *((f"A text frame, {name}", None, Frames(name)) for name in OTHERS),
    *((f"A text frame in a gateway loop, {name}", 1.0, LoopFrames(name)) for name in ("messages", "chat", "responses")),
    ("A gateway tool is declared", None, History(gateway_tool=True)),
    ("An echoing client", None, History(echoes=True)),
    ("A sliding window, long ids", None, History(edit="window", ids="long")),
    ("A sliding window, a vendor with no fields", None, History(edit="window", has_fields=False)),
    ("Long ids, which get no tag", None, History(ids="long")),
    ("Positional ids", None, History(ids="positional")),
    ("The time in the system prompt", None, History(clock_in_prompt=True)),
    ("Positional ids and the time", None, History(ids="positional", clock_in_prompt=True)),
    ("4 kB of reasoning on each turn", None, History(thought_bytes=4000)),
    ("Ten images of 300 kB", None, History(images=10)),
    ("Four workers in turn", None, History(workers=4)),
    ("Four workers in turn, a window and a lossy proxy", None, History(workers=4, edit="window", proxy="lossy")),
    ("Two workers on Redis", None, OnRedis()),
    ("The relay's whole CPU, a short request, against a plain proxy", 0.75, RelayRequest(2, 200)),
    ("The relay's whole CPU, a frame, against a plain proxy", 0.5, RelayFrame()),
    ("The relay's whole CPU, 100 calls, 4 kB, against a plain proxy", None, RelayRequest(100, 4000)),
    ("The relay's whole CPU, a short request, against it on uvloop", None, RelayRequest(2, 200, tuned=True)),
    ("The relay's whole CPU, a frame, against it on uvloop", None, RelayFrame(tuned=True)),
    ("LiteLLM at 100 calls, against its own CPU", 0.02, InLiteLLM()),
    ("Import, against `import fastapi`", None, ImportTime()),
]


async def main(words: list[str]) -> None:
    print("| Case | Ours, µs | Yardstick, µs | Ratio | Goal |\n|---|--:|--:|--:|--:|")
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
