"""Real coding agents against fake vendors, bare and wrapped. `scripts/clients` runs this.

`__main__` installs the agents and starts `offline` in a new network namespace. There, `session` plays the script of
each of the `agents`, and `score` counts the turns that came back exact.
"""

from pathlib import Path

ROOT = Path(__file__).parent.parent
