"""The output of a batch, which a kill at any moment leaves fit to go on with.

Replies finish out of order, and OUT only ever grows by the next row in order. So each row goes first into a journal,
an SQLite file beside OUT, and waits there on disk for its turn:

    1. The row and its checksum are committed to the journal.
    2. Once all rows before it are in OUT, it is appended.
    3. The journal drops the row, and keeps the checksum.

So each whole line of OUT has a checksum in the journal, which proves whose file it is. A row that is in neither
place is computed again.
"""

import json
import os
import re
import sqlite3
import zlib
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NoReturn

from tensorlift.backends.digest import digest
from tensorlift.errors import BadValueError, TensorliftError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"tlbt")
_TABLES = """
    CREATE TABLE identity (name TEXT PRIMARY KEY, digest TEXT);
    CREATE TABLE rows (place INTEGER PRIMARY KEY, checksum INTEGER, size INTEGER, is_error INTEGER, waiting BLOB);
"""
_ROW_START = b'{"line": '
# A commit waits for the disk, and an error row costs nothing to make again.
_ERRORS_PER_COMMIT = 1000
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def check_own(out: Path) -> None:
    """The part of the checks that needs no model."""
    if out.exists() and not out.is_file():
        raise BadValueError(f"--out must be a regular file, and {out} is not")
    if not out.resolve().parent.is_dir():
        raise BadValueError(f"the folder of {out} does not exist")
    if out.exists() and out.stat().st_size and not _journal_path(out).exists():
        raise BadValueError(f"{out} exists, and has no journal of a batch beside it. Delete it, or name another --out")


def _journal_path(out: Path) -> Path:
    return Path(f"{out.resolve()}.journal")


class Results(AbstractContextManager["Results"]):
    def __init__(self, out: Path, identity: dict[str, object]) -> None:
        """`identity` is what must be the same in each run, by the name that a refusal gives it."""
        self._path, self._journal_path = out, _journal_path(out)
        self._identity = {name: digest(value) for name, value in identity.items()}
        self._written = 0  # rows in OUT
        self.count = 0  # with those that wait

    def __enter__(self) -> "Results":
        check_own(self._path)
        with ExitStack() as self._on_exit:
            self._on_exit.push(self._explain)
            self._journal = sqlite3.connect(self._journal_path, timeout=0)
            self._on_exit.callback(self._journal.close)
            self._lock_journal()
            if not self._path.exists():  # Deleting OUT is the way to start again.
                self._journal.execute("DELETE FROM rows")
            self._check_identity()
            self._journal.commit()
            self._out = self._on_exit.enter_context(self._path.open("a+b"))
            self._take_up()
            self._on_exit = self._on_exit.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._on_exit.__exit__(*exception)

    def has(self, place: int) -> bool:
        return place < self._written or self._one("SELECT count(*) FROM rows WHERE place = ?", place) > 0

    def add(self, place: int, row: dict[str, Any]) -> None:
        text = _LINE_BREAKS.sub(lambda x: f"\\u{ord(x[0]):04x}", json.dumps(row, ensure_ascii=False))
        data = f"{text}\n".encode(errors="backslashreplace")  # A lone surrogate becomes JSON's own escape.
        values = place, zlib.crc32(data), len(data), "error" in row, data
        self._journal.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", values)
        self.count += 1
        if "error" not in row or self.count % _ERRORS_PER_COMMIT == 0:
            self._flush()

    def finish(self) -> int:
        """Returns the number of error rows."""
        self._flush()
        os.fsync(self._out.fileno())
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._out.fileno()))):
            raise TensorliftError(f"{self._path} was moved or replaced while the batch was writing it")
        self._journal.commit()
        self._journal.execute("VACUUM")
        return self._one("SELECT count(*) FROM rows WHERE is_error")

    def _lock_journal(self) -> None:
        """The lock is held until the journal is closed or the process dies."""
        self._journal.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._journal.execute("BEGIN EXCLUSIVE")
        if not self._one("SELECT count(*) FROM sqlite_master"):
            marks = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
            self._journal.executescript(f"BEGIN; {marks} {_TABLES} COMMIT;")
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            self._refuse(f"{self._journal_path} is not the journal of a batch")
        if (version := self._one("PRAGMA user_version")) != FORMAT:
            self._refuse(f"its journal has format {version}, and this tensorlift reads format {FORMAT}")
        self._journal.commit()
        self._journal.execute("PRAGMA journal_mode = WAL")  # one wait for the disk in each commit, not three

    def _check_identity(self) -> None:
        stored = dict(self._journal.execute("SELECT name, digest FROM identity"))
        changed = [name for name in self._identity | stored if self._identity.get(name) != stored.get(name)]
        if changed and self._one("SELECT count(*) FROM rows"):
            self._refuse(f"this run differs from the one that began it in {', '.join(changed)}")
        self._journal.execute("DELETE FROM identity")
        self._journal.executemany("INSERT INTO identity VALUES (?, ?)", self._identity.items())

    def _take_up(self) -> None:
        """Keeps the whole rows in OUT, and drops a torn one after them."""
        self._out.seek(0)
        end = 0
        for place, checksum, size in self._journal.execute("SELECT place, checksum, size FROM rows ORDER BY place"):
            if place != self._written or zlib.crc32(self._out.read(size)) != checksum:
                break
            self._written, end = place + 1, end + size
        self._out.seek(end)
        if not _ROW_START.startswith(self._out.read(len(_ROW_START))) or self._out.readline().endswith(b"\n"):
            self._refuse(f"its line {self._written + 1} is not what this batch wrote")
        self._out.truncate(end)
        self._journal.execute("DELETE FROM rows WHERE place >= ? AND waiting IS NULL", [self._written])
        self._journal.execute("UPDATE rows SET waiting = NULL WHERE place < ? AND waiting NOT NULL", [self._written])
        self.count = self._one("SELECT count(*) FROM rows")
        self._flush()

    def _flush(self) -> None:
        self._journal.commit()
        first = self._written
        while found := self._journal.execute("SELECT waiting FROM rows WHERE place = ?", [self._written]).fetchone():
            self._out.write(found[0])
            self._written += 1
        self._out.flush()
        self._journal.execute("UPDATE rows SET waiting = NULL WHERE place >= ? AND place < ?", [first, self._written])

    def _one(self, query: str, *values: object) -> int:
        return self._journal.execute(query, values).fetchone()[0]

    def _refuse(self, cause: str) -> NoReturn:
        raise BadValueError(f"cannot go on with {self._path}: {cause}. Name another --out, or delete it to start again")

    def _explain(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise TensorliftError(f"another batch is writing {self._path}") from error
        if isinstance(error, sqlite3.Error):
            raise TensorliftError(f"cannot use the journal {self._journal_path}: {error}") from error
