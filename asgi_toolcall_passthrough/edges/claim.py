"""Which calls still belong to a request once its reply has ended.

Open WebUI answers at once, and runs the tool loop in a task. But a worker task that one request happened to start
inherits that request too, and goes on to serve other tenants. So a late call must show that it is this request's.
"""

import time

from ..dialects.base import Role
from ..ledger.history import History
from ..ledger.steps import read_entry

_FIRST_CALL_SECONDS = 60
_DISTINCTIVE_BYTES = 32


class Claim:
    def __init__(self) -> None:
        self.issued_ids: set[str] = set()
        """The long ids that the vendor gave in this request's calls."""
        self.has_had_first_call = False
        self._last_words = b""
        self._closed_at = 0.0

    def on_close(self, client: History | None) -> None:
        self._last_words = client.last_words if client and not self.has_had_first_call else b""
        self._closed_at = time.monotonic()

    @property
    def is_possible(self) -> bool:
        return bool(self.issued_ids) or self._awaits_first_call

    @property
    def _awaits_first_call(self) -> bool:
        is_in_time = time.monotonic() < self._closed_at + _FIRST_CALL_SECONDS
        return bool(self._last_words) and is_in_time and not self.has_had_first_call

    def accepts(self, call: History) -> bool:
        if any(not self.issued_ids.isdisjoint(ids) for ids in call.long_ids):
            return True
        if self._awaits_first_call and self._holds_last_words(call):
            self.has_had_first_call = True
            return True
        return False

    def _holds_last_words(self, call: History) -> bool:
        """Proxies wrap a message in a template. A few words could be in any message, so those must be all of it."""
        words = self._last_words
        if len(words) < _DISTINCTIVE_BYTES:
            return call.last_words == words
        entries = (read_entry(call.dialect, raw) for raw in reversed(call.document.entries))
        last = next((entry for entry in entries if entry.role is Role.USER), None)
        return bool(last and any(words in piece for piece in last.content))
