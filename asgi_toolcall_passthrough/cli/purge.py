"""Empty a store, and say which."""

import sqlite3
from contextlib import closing

from ..stores import MemoryStore, SQLiteStore, open_store


def purge_store(url: str | None) -> str:
    """Raises ValueError with the cause if nothing was emptied."""
    with closing(open_store(url)) as store:
        if isinstance(store, MemoryStore):
            raise ValueError("a store in memory belongs to its process. Restart that, or name another with --store.")
        where = str(store.path) if isinstance(store, SQLiteStore) else (url or "").rpartition("@")[2].partition("?")[0]
        if isinstance(store, SQLiteStore) and store.is_new:
            if url:
                store.path.unlink()
                raise ValueError(f"there is no store at {where}")
            return f"Nothing is stored at {where}."
        try:
            store.purge()
        except sqlite3.Error as error:
            raise ValueError(
                f"cannot empty {where}: {error}. Delete it instead, with its -wal and -shm files."
            ) from None
        except Exception as error:
            raise ValueError(f"cannot empty {where} ({type(error).__name__})") from None
    return f"Emptied {where}. Running workers may use what they have cached for up to an hour."
