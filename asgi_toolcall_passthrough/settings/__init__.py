"""Settings of the commands and the LiteLLM hook: from flags, then variables, then one TOML file.

keys.py describes each setting. file.py and variables.py read one source each, and merged.py lays them over each other.
startup.py and tools.py make the log, the middleware and its tools from the result.
"""

from .merged import Settings
from .startup import start_log, wrap
from .variables import PREFIX

__all__ = ["PREFIX", "Settings", "start_log", "wrap"]
