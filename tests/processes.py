"""Real processes on loopback."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "asgi_toolcall_passthrough"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)


def folder_in_memory():
    """For the store of several processes. If a disk stalls, a write misses its deadline and the others do not see it."""
    folder = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class Server:
    """`{port}` in the command stands for its port."""

    def __init__(self, folder, command, environment=None, cwd=None):
        self.port = free_port()
        self.url, self._log = f"http://127.0.0.1:{self.port}", folder / f"{self.port}.log"
        self._command = [str(word).replace("{port}", str(self.port)) for word in command]
        self._environment, self._cwd = os.environ | (environment or {}), cwd or folder
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment, cwd=self._cwd, start_new_session=True
            )
        return self

    def ready(self, seconds=30):
        def listens():
            assert self.process.poll() is None, self.log
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens, seconds)
        return self

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text()


def redis_command(*options):
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("REQUIRE_REDIS") else pytest.skip)("redis-server is not installed")
    return ["redis-server", "--bind", "127.0.0.1", "--port", "{port}", "--save", "", "--rdbcompression", "no", *options]
