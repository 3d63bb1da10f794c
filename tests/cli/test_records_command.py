"""`rlsched records`."""

import contextlib
import json
import sqlite3

import pytest

from rlsched.cli import main
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record, Records
from rlsched.workloads.specs import parse_spec

SUM, ODD = parse_spec("row_sum:m=4,n=4"), parse_spec("softmax:m=4,n=4")
ODD = type(ODD).from_json({**ODD.to_json(), "name": "it's\n行'; DROP TABLE records; %"})


@pytest.fixture
def records(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Records()) as store:
        for code, latency in zip("abc", (3.0, 1.0, 2.0), strict=True):
            store.add(SUM, "here", Record(code, [], {}, latency, None, 2.5 if code == "a" else None))
        store.add(SUM, "here", Record("d", [], {}, None, Failure("run crash", "")))
        store.add(ODD, "there", Record("a", [], {}, 4.0))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(["records", *arguments])
        assert stopped.value.code == status
        return "".join(capsys.readouterr())

    return run


def codes(path=None):
    with contextlib.closing(Records(path)) as store:
        return {record.code: record.retimed for record in store.find(SUM, "here")}


def test_list(records):
    assert [list(row.values()) for row in json.loads(records("list", "--json"))] == [
        [ODD.name, "there", 1, 0, 4.0],
        [SUM.name, "here", 4, 1, 2.5],
    ]
    assert len(records().splitlines()) == 3 and "\n1 trials in " in records("list", "--match", "'; drop")


def test_export_and_merge_lose_nothing_and_keep_one_winner(records):
    assert records("export", "sums", "--match", "ROW_SUM").startswith("4 trials")
    assert codes("sums") == codes() and "exists" in records("export", "sums", status=1)
    with contextlib.closing(Records("other")) as other:
        other.add(SUM, "here", Record("b", [], {}, 9.0, None, 9.0))
    assert records("merge", "sums", "sums", "other", "--store", "other").split()[::5] == ["3", "0", "0"]
    assert codes("other") == {"a": None, "b": 9.0, "c": None, "d": None}


@pytest.mark.parametrize("name", ["out.csv", "out.JSON"])
def test_records_are_not_written_under_another_formats_name(records, tmp_path, name):
    assert "as SQLite" in records("export", name, status=1)
    records("export", "out.sqlite")
    assert "as SQLite" in records("merge", "out.sqlite", "--store", name, status=1)
    assert not (tmp_path / name).exists()


def test_a_bad_file_merges_nothing_and_is_not_changed(records, tmp_path):
    records("export", "damaged")
    with contextlib.closing(sqlite3.connect("damaged", isolation_level=None)) as db:
        db.execute("UPDATE records SET trace = '[' WHERE setting = 'there' OR code = 'd'")
    with contextlib.closing(sqlite3.connect("foreign", isolation_level=None)) as db:
        db.execute("CREATE TABLE mine (x)")
    before = (tmp_path / "foreign").read_bytes()
    for name, cause in [("damaged", "records in damaged"), ("foreign", "not a file of"), ("absent", "no records at")]:
        assert cause in records("merge", name, "--store", "new", status=1)
    assert not codes("new") and (tmp_path / "foreign").read_bytes() == before and not (tmp_path / "absent").exists()


def test_prune_keeps_the_winner_and_the_fastest(records):
    assert records("prune", "--keep", "0", "--match", "there").startswith("1 trials")
    assert records("prune", "--keep", "2").startswith("2 trials") and codes() == {"a": 2.5, "b": None}
