"""The hook's settings and log, in the real LiteLLM proxy. `.ci/litellm` installs it and runs these."""

import pytest

from asgi_toolcall_passthrough.testing import FakeVendor, serve

from .processes import free_port
from .test_litellm import config_for, outcome, start_litellm

pytestmark = [pytest.mark.litellm, pytest.mark.anyio, pytest.mark.timeout(900)]


async def test_the_hook_reads_the_file_and_logs_at_its_level(tmp_path, monkeypatch):
    file, port, vendor = tmp_path / "passthrough.toml", free_port(), FakeVendor(steps=2)
    file.write_text(f"log_level = 'debug'\nstore = 'sqlite:///{tmp_path}/named.db'")
    monkeypatch.setenv("TOOLCALL_PASSTHROUGH_CONFIG", str(file))
    monkeypatch.setenv("TOOLCALL_PASSTHROUGH_STROE", "memory://")
    server = start_litellm(tmp_path, config_for(port), "hook", workers=1)
    try:
        with serve(vendor, port):
            assert await outcome(server, vendor, "deepseek", "chat", False, "drops") == "exact"
    finally:
        server.kill()
    assert (tmp_path / "named.db").exists()
    assert server.log.count("Did you mean TOOLCALL_PASSTHROUGH_STORE?") == 1
    assert "DEBUG     toolcall-passthrough: restored=1" in server.log
