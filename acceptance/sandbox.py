"""Where the agents run. They call home by default, so they get loopback and nothing else."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import ROOT

# The user namespace lets anyone do this. The process namespace ends whatever an agent leaves running.
UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")
TIMEOUT = 180


class NotIsolatedError(Exception):
    pass


class Sandbox:
    """Starts programs with a scratch home and none of the user's variables. It exists only in a new namespace."""

    def __init__(self, programs: Path) -> None:
        # Only a new namespace has even loopback down. On a host's loopback, a proxy to the outside could listen.
        if subprocess.check_output(["ip", "-oneline", "link", "show", "up"]).strip():
            raise NotIsolatedError("The agents run only in a new network namespace. Use scripts/clients.")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        self._path = f"{programs}{os.pathsep}{os.environ['PATH']}"

    def _environment(self, home: Path, variables: Mapping[str, str]) -> dict[str, str]:
        return {"PATH": self._path, "HOME": str(home), "TMPDIR": str(home), "LANG": "C.UTF-8", **variables}

    def run(self, command: Sequence[str], cwd: Path, home: Path, variables: Mapping[str, str], log: Path) -> bool:
        """Whether the command succeeded in time."""
        environment = self._environment(home, variables)
        with log.open("a") as output:
            print("$", *command, file=output, flush=True)
            ended = subprocess.run(
                ["timeout", "--verbose", "--kill-after=5", str(TIMEOUT), *command],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return ended.returncode == 0

    @contextmanager
    def serving(
        self, command: Sequence[str], port: int, home: Path, variables: Mapping[str, str], log: Path
    ) -> Iterator[None]:
        environment = self._environment(home, variables)
        with (
            log.open("a") as output,
            subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output) as server,
        ):
            try:
                deadline = time.monotonic() + TIMEOUT
                while not _listens(port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"The proxy did not start. See {log}")
                    time.sleep(0.05)
                yield
            finally:
                server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
