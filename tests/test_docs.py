"""The manual is true of the code."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest

from asgi_toolcall_passthrough import EventKind, ToolCallPassthroughMiddleware
from asgi_toolcall_passthrough.testing import FakeVendor

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_code_sample_runs(code, tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"app": FakeVendor(), "ToolCallPassthroughMiddleware": ToolCallPassthroughMiddleware}
    exec(code, names)
    assert isinstance(names["app"], ToolCallPassthroughMiddleware) == ("\napp = ToolCall" in f"\n{code}")


def test_every_option_and_event_is_in_its_table():
    options = list(inspect.signature(ToolCallPassthroughMiddleware).parameters)[1:]
    for page, names in [("options", options), ("monitoring", EventKind)]:
        first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE)
        assert set(re.findall(r"\w+", " ".join(first_cells))) == set(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
