"""Vectors on disk, under a hash of what they encode. Each encoder has a database of its own."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from manyheads.errors import DataWarning, warn

_VARIABLE = "MANYHEADS_CACHE"
_WAIT = 60  # seconds, for another run that is writing


class Cache:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, it keeps nothing."""
        self._path = path

    @classmethod
    def of(cls, fingerprint: str) -> "Cache":
        folder = os.environ.get(_VARIABLE) or platformdirs.user_cache_path("manyheads") / "embeddings"
        return cls(
            None
            if str(folder).lower() in ("off", "0", "false")
            else Path(folder).expanduser() / f"{fingerprint}.sqlite"
        )

    def read(self, keys: list[bytes]) -> dict[bytes, np.ndarray]:
        rows = self._run("SELECT key, vector FROM vectors WHERE key = ?", ([key] for key in keys))
        return {key: np.frombuffer(vector, "<f4") for key, vector in rows}

    def write(self, keys: list[bytes], vectors: np.ndarray) -> None:
        rows = ((key, vector.tobytes()) for key, vector in zip(keys, vectors.astype("<f4"), strict=True))
        self._run("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)

    def _run(self, statement: str, arguments: Iterable[Sequence[bytes]]) -> list[Any]:
        """In one transaction. A cache that fails must not cost the run, so it is then given up."""
        if self._path is None:
            return []
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, _WAIT)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                return [row for own in arguments for row in database.execute(statement, own)]
        except (OSError, sqlite3.Error) as error:
            message = f"the cache {self._path} is not used ({error}). Delete it, or set {_VARIABLE} to another folder."
            warn(DataWarning(message))
            self._path = None
            return []
