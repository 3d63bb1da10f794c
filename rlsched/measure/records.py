"""Records: every trial, in SQLite. They hold data only: JSON and numbers."""

import contextlib
import functools
import json
import logging
import math
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import platformdirs

from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.measure.pool import Failure

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS workloads (key TEXT PRIMARY KEY, name TEXT NOT NULL, definition TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS records (
    workload TEXT NOT NULL, setting TEXT NOT NULL, code TEXT NOT NULL,
    trace TEXT NOT NULL, choices TEXT NOT NULL,
    latency REAL, failure TEXT, message TEXT, retimed REAL,
    PRIMARY KEY (workload, setting, code)
);
"""
# This table is created with its first row. A store is valid without it, so it does not affect FORMAT_VERSION.
_FINDERS = """
CREATE TABLE IF NOT EXISTS finders (
    workload TEXT NOT NULL, setting TEXT NOT NULL, code TEXT NOT NULL, finder TEXT NOT NULL, name TEXT NOT NULL,
    PRIMARY KEY (workload, setting, finder, code)
)
"""
_REVISE = "UPDATE records SET latency = ? WHERE workload = ? AND setting = ? AND code = ? AND failure IS NULL"
_CHOSEN = "(instr(lower(name), lower(:match)) OR instr(lower(setting), lower(:match)))"
# `nearest` looks through this many of the latest workloads and compares this many, to stay quick in a large store.
_LATEST, _COMPARED = 1000, 128
_LOCKED_SECONDS, _OPTIONAL_LOCKED_SECONDS = 60, 10  # to wait for another process's transaction
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Summary(NamedTuple):
    workload: str
    setting: str
    trials: int
    failed: int
    best: float | None


class Record(NamedTuple):
    """One distinct kernel: `code` is a digest of its source. `choices` are the rules' decisions, if rules made it.

    It has a latency in seconds or a failure, never both. `retimed` is set on the winner of the latest re-timing.
    """

    code: str
    trace: list[Any]
    choices: dict[str, Any]
    latency: float | None
    failure: Failure | None = None
    retimed: float | None = None


class Finder(NamedTuple):
    """The search that proposed a kernel. Searches with the same `key` resume one another; `name` is for reports."""

    key: str
    name: str


def home() -> Path:
    return Path(os.environ.get("RLSCHED_HOME") or platformdirs.user_cache_dir("rlsched")).expanduser()


def _loops(definition: dict[str, Any]) -> tuple[list[Any], list[int]]:
    """A stored workload's form and its loops' extents, read without building it."""
    stages = [
        (stage["into"]["axes"] if "into" in stage else definition["buffers"][stage["outputs"][0]][0], stage["over"])
        for stage in definition["stages"]
    ]
    form = [definition["inputs"], definition["constants"], [(len(shape), len(over)) for shape, over in stages]]
    extents = [extent for shape, over in stages for extent in shape + over]
    # Ranges are alike whatever their ends, and unlike any fixed size.
    return [*form, list(map(type, extents))], [extent for extent in extents if isinstance(extent, int)]


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("rlsched").warning(message)


def _unless_optional(method: Callable[Concatenate["Records", _P], _T]) -> Callable[Concatenate["Records", _P], _T]:
    """Wrap a method so that an optional store that fails is replaced by one in memory, and the call is retried."""

    def guarded(records: "Records", /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            with records._explained():
                return method(records, *arguments, **options)
        except Error as error:
            records._do_without(error)
            return method(records, *arguments, **options)

    return guarded


class Records:
    """A store that several processes may share. `setting` is everything but the workload that a timing depends on."""

    def __init__(self, path: Path | None = None, must_exist: bool = False, optional: bool = False) -> None:
        """With `must_exist`, a store that does not exist is an error and is not made.

        An `optional` store is a cache: if it cannot be read or written, one warning is logged and nothing is stored.
        """
        self.path = Path(path).expanduser() if path else home() / "records.sqlite"
        self._optional, self._was_opened = optional, False
        if must_exist and not self.path.is_file():
            raise Error(f"there are no records at {self.path}; give the path of a records file")
        try:
            with self._explained():
                self._open(must_exist)
        except Error as error:
            self._do_without(error)

    def _open(self, must_exist: bool) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        timeout = _OPTIONAL_LOCKED_SECONDS if self._optional else _LOCKED_SECONDS
        self._db = sqlite3.connect(self.path, timeout=timeout, isolation_level=None, check_same_thread=False)
        self._was_opened = True
        census = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        version, tables = self._db.execute(census).fetchone()
        if version == 0 and (tables or must_exist):
            raise Error(f"{self.path} is not a file of rlsched's records; move it, or give another")
        if version > FORMAT_VERSION:
            raise Error(
                f"{self.path} has format {version}, newer than this rlsched's {FORMAT_VERSION}; "
                "upgrade rlsched, or set RLSCHED_HOME elsewhere"
            )
        # A commit survives a power cut. A write-ahead log would be quicker, but a store that has one is several
        # files, and cannot be read from a read-only folder or shared over a network.
        self._db.execute("PRAGMA synchronous = EXTRA")
        if version == 0:
            self._db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")

    def _do_without(self, error: Error) -> None:
        """Replace a failed optional store by an empty one in memory. If the store is not optional, raise `error`."""
        if not self._optional:
            raise error
        _say_once(f"rlsched goes on, and stores no trials: {error}")
        if self._was_opened:
            self.close()
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, LookupError, TypeError) as error:
            raise Error(
                f"cannot use the records in {self.path}: {self._diagnosis(error)}, or set RLSCHED_HOME elsewhere"
            ) from error

    def _diagnosis(self, error: Exception) -> str:
        """The cause and a remedy, since SQLite's own messages are often misleading."""
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_READONLY_DBMOVED" or (self._was_opened and not os.path.exists(self.path)):
            return "the file was deleted or moved while in use. Run the command again"
        is_full = os.path.isdir(self.path.parent) and shutil.disk_usage(self.path.parent).free < 1 << 16
        if is_full or name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
            return f"the disk is full, or a quota or a limit on file size was reached ({error}). Make room"
        if name.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")) or isinstance(error, OSError):
            return f"the file or its folder is read-only, or cannot be made ({error}). Allow writing there"
        if name.startswith("SQLITE_BUSY"):
            return "another process keeps them locked. Wait for it"
        return f"{error}. Mend or move the file"

    def _execute(self, sql: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(sql, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _has_finders(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'finders'"))

    @_unless_optional
    def add(self, workload: Workload, setting: str, record: Record, finder: Finder | None = None) -> None:
        with self._transaction():
            self._insert(workload, setting, record)
            if finder:
                self._credit(workload, setting, [record.code], finder)

    @_unless_optional
    def add_all(self, workload: Workload, setting: str, records: Sequence[Record]) -> None:
        """In one transaction. A record that is already stored keeps its place, and takes the new latency."""
        with self._transaction():
            for record in records:
                if not self._db.execute(_REVISE, (record.latency, workload.key, setting, record.code)).rowcount:
                    self._insert(workload, setting, record)

    def _insert(self, workload: Workload, setting: str, record: Record) -> None:
        if not self._execute("SELECT 1 FROM workloads WHERE key = ?", workload.key):
            definition = json.dumps(workload.to_json())
            self._execute("INSERT INTO workloads VALUES (?, ?, ?)", workload.key, workload.name, definition)
        self._execute(
            "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(workload.key, setting, record.code, json.dumps(record.trace), json.dumps(record.choices)),
            *(record.latency, *(record.failure or (None, None)), record.retimed),
        )

    @_unless_optional
    def credit(self, workload: Workload, setting: str, codes: Sequence[str], finder: Finder) -> None:
        """Count these stored trials as the finder's."""
        with self._transaction():
            self._credit(workload, setting, codes, finder)

    def _credit(self, workload: Workload, setting: str, codes: Sequence[str], finder: Finder) -> None:
        self._execute(_FINDERS)
        for code in codes:
            self._execute("INSERT OR IGNORE INTO finders VALUES (?, ?, ?, ?, ?)", workload.key, setting, code, *finder)

    @_unless_optional
    def revise(self, workload: Workload, setting: str, records: Sequence[Record]) -> None:
        """Replace the records' latencies with better figures."""
        with self._transaction():
            self._db.executemany(_REVISE, [(record.latency, workload.key, setting, record.code) for record in records])

    @_unless_optional
    def mark_winner(self, workload: Workload, setting: str, code: str, latency: float) -> None:
        """Mark one record as the winner, with its re-timed latency, and unmark the earlier winner."""
        sql = "UPDATE records SET retimed = CASE code WHEN ? THEN ? END WHERE workload = ? AND setting = ?"
        self._execute(sql, code, latency, workload.key, setting)

    @_unless_optional
    def find(self, workload: Workload, setting: str) -> list[Record]:
        """Oldest first."""
        sql = (
            "SELECT code, trace, choices, latency, failure, message, retimed FROM records"
            " WHERE workload = ? AND setting = ? ORDER BY rowid"
        )
        return [
            Record(code, json.loads(trace), json.loads(choices), latency, kind and Failure(kind, message), retimed)
            for code, trace, choices, latency, kind, message, retimed in self._execute(sql, workload.key, setting)
        ]

    def timings(self, workload: Workload, target_key: str, setting: str | None = None) -> list[Record]:
        """The kernels that worked in one of the target's settings, as two do not mix; by default, the fullest."""
        sql = (
            "SELECT setting FROM records WHERE workload = ? AND instr(setting, ?) = 1 AND latency IS NOT NULL"
            " AND setting = coalesce(?, setting) GROUP BY setting ORDER BY count(*) DESC, setting DESC LIMIT 1"
        )
        settings = self._execute(sql, workload.key, f"{target_key}|", setting)
        return [record for (own,) in settings for record in self.find(workload, own) if record.latency]

    @_unless_optional
    def finders(self, workload: Workload, setting: str) -> list[tuple[str, Finder]]:
        """Each kernel's code with each finder that measured it, oldest first."""
        sql = "SELECT code, finder, name FROM finders WHERE workload = ? AND setting = ? ORDER BY rowid"
        rows = self._execute(sql, workload.key, setting) if self._has_finders() else []
        return [(code, Finder(key, name)) for code, key, name in rows]

    @_unless_optional
    def nearest(
        self, workload: Workload, setting: str, count: int, within: float = math.inf, finder: Finder | None = None
    ) -> list[dict[str, Any]]:
        """The winning choices of other workloads with the same loops. Distance is the product of extents' ratios.

        With a `finder`, only its own trials count.
        """
        if finder and not self._has_finders():
            return []
        timed = "records.setting = :setting AND latency IS NOT NULL"
        if finder:
            timed += (
                " AND EXISTS (SELECT 1 FROM finders WHERE (finders.workload, finders.setting, finder, finders.code)"
                " = (records.workload, :setting, :finder, records.code))"
            )
        others = (
            f"SELECT key, definition FROM workloads WHERE rowid > (SELECT max(rowid) FROM workloads) - {_LATEST}"
            " AND key != :key AND json_array_length(definition, '$.stages') = :stages"
            f" AND EXISTS (SELECT 1 FROM records WHERE workload = key AND {timed})"
            f" ORDER BY rowid DESC LIMIT {_COMPARED}"
        )
        winner = f"SELECT choices FROM records WHERE workload = :key AND {timed} ORDER BY retimed IS NULL, latency"
        values = {"setting": setting, "finder": finder and finder.key, "stages": len(workload.stages)}
        (form, extents), found = _loops(workload.to_json()), []
        for key, definition in self._db.execute(others, values | {"key": workload.key}).fetchall():
            its_form, its_extents = _loops(json.loads(definition))
            if its_form == form:
                found.append((math.prod(max(a / b, b / a) for a, b in zip(extents, its_extents, strict=True)), key))
        near = [key for distance, key in sorted(found)[:count] if distance < within]
        return [
            json.loads(self._db.execute(f"{winner} LIMIT 1", values | {"key": key}).fetchall()[0][0]) for key in near
        ]

    def contents(self) -> list[tuple[Workload, str]]:
        """Each workload with each setting that it has records for."""
        # Grouping after the join would sort a copy of the definition for each record.
        pairs = "SELECT DISTINCT workload, setting FROM records"
        sql = f"SELECT definition, setting FROM ({pairs}) JOIN workloads ON key = workload ORDER BY key, setting"
        with self._explained():
            return [(Workload.from_json(json.loads(text)), setting) for text, setting in self._execute(sql)]

    def summary(self, match: str = "") -> list[Summary]:
        """Here and below, `match` chooses the records whose workload's name or setting holds it."""
        sql = (
            "SELECT name, setting, count(*), count(failure), coalesce(min(retimed), min(latency))"
            f" FROM records JOIN workloads ON key = workload WHERE {_CHOSEN} GROUP BY key, setting ORDER BY 1, 2"
        )
        with self._explained():
            return [Summary(*row) for row in self._db.execute(sql, {"match": match})]

    def merge(self, source: "Records", match: str = "") -> int:
        """Add the matching records of `source` that this store lacks, or none if one is damaged. Returns how many."""
        sql = f"SELECT DISTINCT definition, setting FROM records JOIN workloads ON key = workload WHERE {_CHOSEN}"
        with source._explained():
            chosen = source._db.execute(sql, {"match": match}).fetchall()
        if self.path.samefile(source.path):
            return 0
        added = 0
        with self._explained(), self._transaction():
            for definition, setting in chosen:
                with source._explained():
                    workload = Workload.from_json(json.loads(definition))
                known = {record.code: record for record in self.find(workload, setting)}
                has_winner = any(record.retimed for record in known.values())
                for record in source.find(workload, setting):
                    if record.code not in known:
                        self._insert(workload, setting, record._replace(retimed=None) if has_winner else record)
                        added += 1
                for code, finder in source.finders(workload, setting):
                    self._credit(workload, setting, [code], finder)
        return added

    def prune(self, keep: int, match: str = "") -> int:
        """Keep the winner and the next fastest of each workload and setting. Returns how many were deleted."""
        sql = (
            "DELETE FROM records WHERE rowid IN (SELECT id FROM (SELECT records.rowid AS id, latency, row_number() OVER"
            " (PARTITION BY key, setting ORDER BY retimed IS NULL, latency IS NULL, latency) AS place"
            f" FROM records JOIN workloads ON key = workload WHERE {_CHOSEN}) WHERE place > :keep OR latency IS NULL)"
        )
        with self._explained():
            deleted = self._db.execute(sql, {"match": match, "keep": keep}).rowcount
            if self._has_finders():
                self._execute(
                    "DELETE FROM finders WHERE NOT EXISTS (SELECT 1 FROM records WHERE (workload, setting, code)"
                    " = (finders.workload, finders.setting, finders.code))"
                )
            self._db.execute("VACUUM")
        return deleted

    def close(self) -> None:
        self._db.close()
