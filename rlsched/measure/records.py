"""Records: every trial, in SQLite. They hold data only: JSON and numbers."""

import contextlib
import json
import math
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
_CHOSEN = "(instr(lower(name), lower(:match)) OR instr(lower(setting), lower(:match)))"
# `nearest` looks through this many of the latest workloads and compares this many, to stay quick in a large store.
_LATEST, _COMPARED = 1000, 128


class Summary(NamedTuple):
    workload: str
    setting: str
    trials: int
    failed: int
    best: float | None


class Record(NamedTuple):
    """One distinct kernel: `code` is a digest of its source. `choices` are the rules' decisions, if rules made it.

    It has a latency in seconds or a failure, never both. `retimed` is set on the winner of the latest final.
    """

    code: str
    trace: list[Any]
    choices: dict[str, Any]
    latency: float | None
    failure: Failure | None = None
    retimed: float | None = None


def home() -> Path:
    return Path(os.environ.get("RLSCHED_HOME") or platformdirs.user_cache_dir("rlsched")).expanduser()


def _loops(definition: dict[str, Any]) -> tuple[list[Any], list[int]]:
    """A stored workload's form and its loops' extents, read without building it."""
    stages = [(definition["buffers"][stage["outputs"][0]][0], stage["over"]) for stage in definition["stages"]]
    form = [definition["inputs"], definition["constants"], [(len(shape), len(over)) for shape, over in stages]]
    return form, [extent for shape, over in stages for extent in shape + over]


class Records:
    """A store that several processes may share. `setting` is everything but the workload that a timing depends on."""

    def __init__(self, path: Path | None = None, must_exist: bool = False) -> None:
        """With `must_exist`, a store that does not exist is an error and is not made."""
        self.path = Path(path).expanduser() if path else home() / "records.sqlite"
        if must_exist and not self.path.is_file():
            raise Error(f"there are no records at {self.path}; give the path of a records file")
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
            census = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
            version, tables = self._db.execute(census).fetchone()
            if version == 0 and (tables or must_exist):
                raise Error(f"{self.path} is not a file of rlsched's records; move it, or give another")
            if version > FORMAT_VERSION:
                raise Error(
                    f"{self.path} has format {version}, newer than this rlsched's {FORMAT_VERSION}; "
                    "upgrade rlsched, or set RLSCHED_HOME elsewhere"
                )
            # A commit survives the process being killed. Waiting for the disk as well would cost more than a trial.
            self._db.execute("PRAGMA synchronous = OFF")
            if version == 0:
                self._db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, LookupError, TypeError) as error:
            raise Error(
                f"cannot use the records in {self.path}: {error}. Mend or move it, or set RLSCHED_HOME elsewhere"
            ) from error

    def _execute(self, sql: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(sql, values).fetchall()

    def add(self, workload: Workload, setting: str, record: Record) -> None:
        if not self._execute("SELECT 1 FROM workloads WHERE key = ?", workload.key):
            definition = json.dumps(workload.to_json())
            self._execute("INSERT OR IGNORE INTO workloads VALUES (?, ?, ?)", workload.key, workload.name, definition)
        self._execute(
            "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(workload.key, setting, record.code, json.dumps(record.trace), json.dumps(record.choices)),
            *(record.latency, *(record.failure or (None, None)), record.retimed),
        )

    def revise(self, workload: Workload, setting: str, record: Record) -> None:
        """Replace a record's latency with a better figure."""
        sql = "UPDATE records SET latency = ? WHERE workload = ? AND setting = ? AND code = ?"
        self._execute(sql, record.latency, workload.key, setting, record.code)

    def crown(self, workload: Workload, setting: str, code: str, latency: float) -> None:
        """Note the winner of a final, with its fresh time."""
        sql = "UPDATE records SET retimed = CASE code WHEN ? THEN ? END WHERE workload = ? AND setting = ?"
        self._execute(sql, code, latency, workload.key, setting)

    def find(self, workload: Workload, setting: str) -> list[Record]:
        """Oldest first."""
        sql = (
            "SELECT code, trace, choices, latency, failure, message, retimed FROM records"
            " WHERE workload = ? AND setting = ? ORDER BY rowid"
        )
        with self._explained():
            return [
                Record(code, json.loads(trace), json.loads(choices), latency, kind and Failure(kind, message), retimed)
                for code, trace, choices, latency, kind, message, retimed in self._execute(sql, workload.key, setting)
            ]

    def nearest(self, workload: Workload, setting: str, count: int, within: float = math.inf) -> list[dict[str, Any]]:
        """The winning choices of other workloads with the same loops. Distance is the product of extents' ratios."""
        others = (
            f"SELECT key, definition FROM workloads WHERE rowid > (SELECT max(rowid) FROM workloads) - {_LATEST}"
            " AND key != ? AND json_array_length(definition, '$.stages') = ?"
            " AND EXISTS (SELECT 1 FROM records WHERE workload = key AND setting = ? AND latency IS NOT NULL)"
            f" ORDER BY rowid DESC LIMIT {_COMPARED}"
        )
        winner = (
            "SELECT choices FROM records WHERE workload = ? AND setting = ? AND latency IS NOT NULL"
            " ORDER BY retimed IS NULL, latency LIMIT 1"
        )
        with self._explained():
            (form, extents), found = _loops(workload.to_json()), []
            for key, definition in self._execute(others, workload.key, len(workload.stages), setting):
                its_form, its_extents = _loops(json.loads(definition))
                if its_form == form:
                    found.append((math.prod(max(a / b, b / a) for a, b in zip(extents, its_extents, strict=True)), key))
            near = [key for distance, key in sorted(found)[:count] if distance < within]
            return [json.loads(self._execute(winner, key, setting)[0][0]) for key in near]

    def contents(self) -> list[tuple[Workload, str]]:
        """Each workload with each setting that it has records for."""
        sql = "SELECT definition, setting FROM records JOIN workloads ON key = workload GROUP BY key, setting"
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
        """Add all of those that this store lacks, or none if one is damaged. Returns how many."""
        sql = f"SELECT DISTINCT definition, setting FROM records JOIN workloads ON key = workload WHERE {_CHOSEN}"
        with source._explained():
            chosen = source._db.execute(sql, {"match": match}).fetchall()
        if self.path.samefile(source.path):
            return 0
        added = 0
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for definition, setting in chosen:
                with source._explained():
                    workload = Workload.from_json(json.loads(definition))
                known = {record.code: record for record in self.find(workload, setting)}
                has_winner = any(record.retimed for record in known.values())
                for record in source.find(workload, setting):
                    if record.code not in known:
                        self.add(workload, setting, record._replace(retimed=None) if has_winner else record)
                        added += 1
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
            self._db.execute("VACUUM")
        return deleted

    def close(self) -> None:
        self._db.close()
