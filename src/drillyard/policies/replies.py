"""The replies of served models, kept on disk so that no request is paid for twice."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from drillyard.errors import DrillyardError, InputError


class ReplyCache:
    """Every model shares the file, so a request must say whose reply it is."""

    def __init__(self, folder: str | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self._file = Path(folder or f"{home}/drillyard").expanduser() / "replies.db"
        if self._file.parent.is_file():
            raise InputError(f"{self._file.parent} is a file. Give --cache-dir a folder.")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch(0o600)
        self._execute("CREATE TABLE IF NOT EXISTS replies (request TEXT PRIMARY KEY, reply TEXT)")

    def get(self, request: object) -> Any:
        row = self._execute("SELECT reply FROM replies WHERE request = ?", _key(request))
        return row and json.loads(row[0])

    def add(self, request: object, reply: object) -> None:
        self._execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", _key(request), json.dumps(reply))

    def _execute(self, statement: str, *values: str) -> Any:
        try:
            with closing(sqlite3.connect(self._file, timeout=60)) as connection, connection:
                return connection.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise DrillyardError(f"{self._file} failed: {error}. Remove it, or pass --no-reply-cache.") from None


def _key(request: object) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
