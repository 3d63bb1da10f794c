"""The benchmark that judges the GPU's prior, on made-up tables in the public files' formats."""

import gzip
import importlib
import itertools
import json
import math
import zipfile

import pytest

from tests import ROOT

HEADER = "m,k,n,mat1_dtype,mat2_dtype,mat1_stride_0,mat1_stride_1,mat2_stride_0,mat2_stride_1,choice,feedback"
TILES = list(itertools.product((32, 64, 128), (32, 64, 128)))


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_prior")


def triton_table(path, milliseconds):
    shape = "4096,1024,2048,torch.float16,torch.float16,1024,1,1,1024"
    rows = [f"{shape},extern_mm,0.001"] + [
        f"{shape},type=triton_BLOCK-M={m}_BLOCK-K=32_BLOCK-N={n}_numstages=3_numwarps=4,{milliseconds(m, n)}"
        for m, n in TILES
    ]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("gpu/table.txt", "\n".join(['{"name": "mm"}', HEADER, *rows]))


@pytest.mark.parametrize("name", ["a100_mm.zip", "h100_mm.zip"])
@pytest.mark.parametrize(("milliseconds", "first"), [(lambda m, n: 1 / m + 1 / n, 1), (lambda m, n: m + n, 0.25)])
def test_the_share_follows_the_timings(benchmark, tmp_path, name, milliseconds, first):
    triton_table(tmp_path / name, milliseconds)
    (problem,) = benchmark.problems_in(tmp_path, 5)
    assert [own.shape for own in problem.workload.inputs] == [(4096, 1024), (2048, 1024)]
    shares = benchmark.judge(problem)
    assert (shares.first, shares.ranked) == (first, 1)


def test_a_configuration_that_the_space_lacks_can_be_the_best(benchmark, tmp_path):
    def row(columns, time):
        return {"MWG": columns, "MDIMC": 16, "NWG": 64, "NDIMC": 16, "KWG": 32, "SA": 1, "SB": 1, "time": time}

    rows = [row(64, 4.0), row(64, 2.0), row(128, 1.0), row(32, "RuntimeFailedConfig")]
    (tmp_path / "RTX_3090.json.gz").write_bytes(gzip.compress(json.dumps({"cache": dict(enumerate(rows))}).encode()))
    (problem,) = benchmark.problems_in(tmp_path, 5)
    assert benchmark.judge(problem) == (0.5, 0.5, 0.5, 0.5, 0.5)


def test_random_choice_is_the_mean_over_all_draws(benchmark):
    shares = [0.3, 1.0, 0.5, 0.2, 0.9]
    for count in (1, 3):
        expected = sum(map(max, itertools.combinations(shares, count))) / math.comb(5, count)
        assert benchmark.expected_best(shares, count) == pytest.approx(expected)
