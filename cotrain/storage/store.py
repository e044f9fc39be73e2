"""The key-value store of replies and scores."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

from cotrain.storage.files import require_format
from cotrain.types import UserError

STORE_FORMAT = 1


class Store:
    """JSON values by key, in SQLite. Values are durable once `put` returns.

    SQLite is safe on a network filesystem if its locks work or if one client connects at a time. NFS may
    keep locks local to each node, so every connection also holds a lease: a file that is created
    exclusively, and that expires if its holder stops renewing it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._open_transaction() as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            require_format(path, version, STORE_FORMAT)
            if version < STORE_FORMAT:  # a job that only reads must not wait for the write lock
                connection.execute(
                    "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
                )
                connection.execute(f"PRAGMA user_version = {STORE_FORMAT}")

    def get(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the stored value of each of `keys` that exists."""
        query = "SELECT key, entries.value FROM entries WHERE key IN (SELECT value FROM json_each(?))"
        with self._open_transaction() as connection:
            return {
                key: json.loads(value) for key, value in connection.execute(query, [json.dumps(list(keys))])
            }

    def put(self, values: Mapping[str, Any]) -> None:
        """Store `values` in one transaction, replacing the entries that have the same keys."""
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._open_transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            lease = SoftFileLease(f"{self.path}-lease", poll_interval=0.01)
            with lease, closing(sqlite3.connect(self.path, timeout=120)) as connection, connection:
                # WAL requires shared memory, which nodes lack. In DELETE mode, NFS's negative lookup cache
                # can hide a killed writer's journal and prevent its rollback.
                connection.execute("PRAGMA journal_mode = PERSIST")
                yield connection
        except (sqlite3.DatabaseError, OSError) as error:
            raise UserError(
                f"Cannot use the cache {self.path}: {error}. Check the disk, or move the file elsewhere if "
                "it is corrupt."
            ) from error
