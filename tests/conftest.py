import logging
import sys

import pytest

from asgi_toolcall_passthrough.stores import guard
from asgi_toolcall_passthrough.testing import serve

from .processes import Server, folder_in_memory, redis_command


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    """The default store must not be the developer's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    if sys.platform != "linux":
        monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(autouse=True)
def no_swallowed_fault(request, caplog):
    """The middleware passes traffic on after a fault of its own, which would hide a bug from any test."""
    yield
    records = caplog.get_records("call")
    faults = [r.getMessage() for r in records if r.name == "asgi_toolcall_passthrough" and r.levelno >= logging.ERROR]
    assert bool(faults) == bool(request.node.get_closest_marker("reports_fault")), faults


@pytest.fixture(autouse=True)
def patience_with_the_store(request, monkeypatch):
    """A test that is not about a slow store must not fail because the machine or its disk stalls."""
    if not request.node.get_closest_marker("store_deadline"):
        monkeypatch.setattr(guard, "DEADLINE", 30.0)


class Switch:
    """Lets tests share a running server: each sets `app`."""

    app = None

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await self.app(scope, receive, send)


@pytest.fixture(scope="session")
def servers():
    front, back = Switch(), Switch()
    with serve(front) as front.url, serve(back) as back.url:
        yield front, back


@pytest.fixture
def launch(tmp_path, own_state_folder, monkeypatch):
    started = []
    monkeypatch.setenv("XDG_STATE_HOME", str(folder_in_memory()))

    def start(*command, **options):
        started.append(Server(tmp_path, command, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def redis_server(launch):
    server = launch(*redis_command()).ready()
    server.url = f"redis://127.0.0.1:{server.port}"
    return server
