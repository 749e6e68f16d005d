"""Some senders put a finish reason on every frame. To go over the whole reply for each one would be quadratic."""

_AT_ONCE = 8


class Pace:
    """Allows a job the first few times, and after that whenever the reply has doubled in size."""

    def __init__(self) -> None:
        self._times = 0
        self._size = 0

    def allows(self, size: int) -> bool:
        if self._times >= _AT_ONCE and size < 2 * self._size:
            return False
        self._times += 1
        self._size = size
        return True
