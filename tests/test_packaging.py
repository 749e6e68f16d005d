"""The package, installed as users install it."""

import shutil
import subprocess
import sys

import pytest

from .support import ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(source, tmp_path):
    if source == "git" and not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, wanted = tmp_path / "env/bin/pip", f"asgi-toolcall-passthrough[cli] @ git+file://localhost{ROOT}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        wanted = f"{next(tmp_path.glob('*.whl'))}[cli]"
    run(pip, "install", wanted, cwd=tmp_path)
    assert "It is sunny" in run(tmp_path / "env/bin/toolcall-passthrough", "demo", cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/asgi_toolcall_passthrough/py.typed"))
