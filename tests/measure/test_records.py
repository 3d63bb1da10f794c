"""The store of trials: its key, sharing it, and what happens when it cannot be used."""

import contextlib
import dataclasses
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

import rlsched
from rlsched import Error, Graph, targets
from rlsched.measure import session
from rlsched.measure.pool import Failure
from rlsched.measure.records import Record, Records, home
from rlsched.measure.session import setting_of
from rlsched.workloads.specs import parse_spec
from tests.measure.kills import kill_repeatedly

CPU = targets.resolve("cpu")
WORKLOAD = parse_spec("row_sum:m=4,n=4")
TIMED = Record("z", [["unroll", "out0", "i", None]], {"unroll": 16}, 2e-6)
FAILED = Record("a", [], {}, None, Failure("run crash", 'it\'s "gone";\n行'))

WRITER = """
import sys
from rlsched.measure.records import Record, Records
from rlsched.workloads.specs import parse_spec

records, workload = Records(), parse_spec("row_sum:m=4,n=4")
for n in range(int(sys.argv[2])):
    records.add(workload, "s", Record(f"{sys.argv[1]}-{n}", [], {"padding": "x" * 5000}, n + 1.0))
    print(n, flush=True)
"""


@pytest.fixture
def store():
    with contextlib.closing(Records()) as records:
        yield records


def matmul(dtype="float32", name="matmul"):
    g = Graph()
    a, b = g.input((64, 64), dtype), g.input((64, 64), dtype)
    return g.workload(g.reduce("sum", (64, 64), (64,), lambda i, j, k: a[i, k] * b[k, j]), name=name)


def test_nearest_gives_the_winners_of_workloads_with_the_same_loops(store):
    def add(spec, setting="s"):
        store.add(parse_spec(spec), setting, TIMED._replace(code="slow", latency=1.0))
        store.add(parse_spec(spec), setting, TIMED._replace(choices={"from": spec}))

    near, far, asked = "row_sum:m=90,n=130", "row_sum:m=10,n=100", parse_spec("row_sum:m=100,n=100")
    for spec in (far, near, asked.name, "gated:m=100,n=100", "matmul:m=100,n=100,k=100"):
        add(spec)
    add("row_sum:m=101,n=100", "another")
    store.add(parse_spec("row_sum:m=99,n=100"), "s", FAILED)
    assert store.nearest(asked, "s", 5) == [{"from": near}, {"from": far}]
    assert store.nearest(asked, "s", 5, within=8) == store.nearest(asked, "s", 1) == [{"from": near}]


def alter(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(sql)


def test_records_come_back_whole_and_oldest_first(store):
    workload = matmul(name="'); DROP TABLE records; --\n名")
    for record in (TIMED, FAILED):
        store.add(workload, "s", record)
    with contextlib.closing(Records()) as reopened:
        assert reopened.find(matmul(), "s") == [TIMED, FAILED]
        assert [(w, w.name, setting) for w, setting in reopened.contents()] == [(workload, workload.name, "s")]


def test_only_the_latest_winner_keeps_its_fresh_time(store):
    for code in "ab":
        store.add(WORKLOAD, "s", TIMED._replace(code=code))
        store.mark_winner(WORKLOAD, "s", code, 3e-6)
    assert [record.retimed for record in store.find(WORKLOAD, "s")] == [None, 3e-6]


def test_whatever_a_time_depends_on_is_in_the_key(store, monkeypatch):
    sm_90 = targets.resolve("cuda:sm_90")
    for target in (sm_90, CPU):
        store.add(matmul(), setting_of(target), TIMED._replace(code=target.kind))
    assert [record.code for record in store.find(matmul(), setting_of(sm_90))] == ["cuda"]
    others = [
        targets.resolve("cuda:sm_75"),
        dataclasses.replace(sm_90, model="another card"),
        dataclasses.replace(CPU, threads=CPU.threads + 1),
        dataclasses.replace(CPU, model="another CPU"),
    ]
    assert [store.find(matmul(), setting_of(target)) for target in others] == [[]] * 4
    assert store.find(matmul("float64"), setting_of(sm_90)) == []
    assert store.find(matmul().with_constants([1]), setting_of(sm_90)) == []
    monkeypatch.setitem(session.CODEGEN_VERSIONS, "cpu", session.CODEGEN_VERSIONS["cpu"] + 1)
    assert store.find(matmul(), setting_of(CPU)) == []
    assert store.find(matmul(), setting_of(sm_90))


@pytest.mark.slow
def test_eight_processes_make_and_share_one_store():
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, str(n), "25"], stdout=subprocess.DEVNULL) for n in range(8)
    ]
    assert [writer.wait(120) for writer in writers] == [0] * 8
    with contextlib.closing(Records()) as store:
        assert {record.code for record in store.find(WORKLOAD, "s")} == {
            f"{a}-{b}" for a in range(8) for b in range(25)
        }


def test_every_finished_record_survives_a_kill():
    with subprocess.Popen([sys.executable, "-c", WRITER, "w", "1000000"], stdout=subprocess.PIPE) as writer:
        for _ in range(50):
            writer.stdout.readline()
        writer.kill()
        finished = 50 + len(writer.stdout.readlines())
    with contextlib.closing(Records()) as store:
        assert [record.latency for record in store.find(WORKLOAD, "s")][:finished] == list(range(1, finished + 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b"not a database" * 99), "cannot use the records"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cannot use the records"),
        (lambda path: alter(path, "UPDATE records SET trace = '[['"), "cannot use the records"),
        (lambda path: alter(path, "PRAGMA user_version = 2"), "has format 2, newer than"),
    ],
    ids=["garbage", "truncated", "bad row", "newer"],
)
def test_a_damaged_or_newer_store_is_refused_and_left_as_it_is(store, spoil, message):
    store.add(WORKLOAD, "s", TIMED)
    store.close()
    spoil(store.path)
    before = store.path.read_bytes()
    with pytest.raises(Error, match=f"{message}.*RLSCHED_HOME"):
        Records().find(WORKLOAD, "s")
    assert store.path.read_bytes() == before


def test_a_home_that_cannot_be_made_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    monkeypatch.setenv("RLSCHED_HOME", str(tmp_path / "file"))
    with pytest.raises(Error, match="set RLSCHED_HOME elsewhere"):
        Records()
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    ("pragma", "cause"), [("query_only = ON", "read-only"), ("max_page_count = 1", "disk is full")]
)
def test_a_read_only_or_full_store_keeps_what_it_has(store, pragma, cause):
    store.add(WORKLOAD, "s", TIMED)
    store._db.execute(f"PRAGMA {pragma}")
    with pytest.raises(Error, match=f"{cause}.*RLSCHED_HOME"):
        store.add(WORKLOAD, "s", FAILED._replace(choices={"padding": "x" * 50_000}))
    assert store.find(WORKLOAD, "s") == [TIMED]


def test_a_commit_waits_for_the_disk(store):
    assert store._db.execute("PRAGMA synchronous").fetchone() == (3,)


def test_a_home_that_is_deleted_while_in_use_is_explained(store):
    shutil.rmtree(home())
    with pytest.raises(Error, match="deleted or moved while in use"):
        store.add(WORKLOAD, "s", TIMED)


def test_an_optional_store_that_cannot_be_written_is_read_and_then_done_without(store, caplog):
    store.add(WORKLOAD, "s", TIMED)
    with contextlib.closing(Records(optional=True)) as cache:
        cache._db.execute("PRAGMA query_only = ON")
        assert cache.find(WORKLOAD, "s") == [TIMED]
        cache.add(WORKLOAD, "s", FAILED)
    assert store.find(WORKLOAD, "s") == [TIMED] and "stores no trials" in caplog.text


@pytest.mark.parametrize("spoiled", ["home", "home/records.sqlite"])
def test_zero_trials_need_no_store(tmp_path, spoiled):
    (path := tmp_path / spoiled).parent.mkdir(exist_ok=True)
    path.write_text("mine" * 100)
    assert "@rlsched_run" in rlsched.tune(WORKLOAD, target="cpu", trials=0).source
    assert path.read_text() == "mine" * 100


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_home_is_explained():
    home().mkdir(mode=0o500)
    with pytest.raises(Error, match="set RLSCHED_HOME elsewhere"):
        Records()


@pytest.mark.parametrize(("command", "count"), [("tune", 4), ("train", 2)])
@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(command, count):
    assert kill_repeatedly(command, count, seed=0, longest=0.8) > 0
