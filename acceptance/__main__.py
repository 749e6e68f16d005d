"""The only part that has a network: download the agents, and hand over to `offline` in a new namespace."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT
from .agents import AGENTS
from .sandbox import UNSHARE

FOLDER = ROOT / ".clients"


def download(packages: list[str], folder: Path) -> None:
    # Install scripts run later, with no network: opencode's starts the agent.
    quiet = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "install", "--prefix", folder, *quiet, *packages], stdout=sys.stderr, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/clients",
        description="Run real coding agents against fake vendors, bare and wrapped, in a network namespace.",
        epilog="Exits with 0 if all work was done and no wrapped turn was lost but the known one, 1 if not, "
        "and 2 if it cannot run.",
    )
    parser.add_argument("agents", nargs="*", type=str.lower, help=f"any of {', '.join(AGENTS)} (default: all)")
    parser.add_argument("--latest", action="store_true", help="take the latest versions instead of the pinned ones")
    options = parser.parse_args()
    names = options.agents or list(AGENTS)
    if unknown := [name for name in names if name not in AGENTS]:
        parser.error(f"no agent is called {unknown[0]}; choose from {', '.join(AGENTS)}")
    if missing := [program for program in ("npm", "unshare", "ip") if not shutil.which(program)]:
        parser.error(f"this needs Linux with {' and '.join(missing)} on the PATH")
    if subprocess.run([*UNSHARE, "true"]).returncode:
        parser.error("this system does not let you make a network namespace, and the agents run only in one")
    packages = [f"{AGENTS[name].package}@{'latest' if options.latest else AGENTS[name].version}" for name in names]
    try:
        download(packages, FOLDER)
    except subprocess.CalledProcessError:
        parser.error("npm could not install the agents")
    return subprocess.run([*UNSHARE, sys.executable, "-m", "acceptance.offline", FOLDER, *names], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
