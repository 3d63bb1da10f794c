"""What a user can do for a GPU that the machine does not have."""

import sys

import pytest
import torch

import rlsched
from rlsched.cli import main
from rlsched.targets import cuda
from tests.backends.cuda.emulator import check


def printed(capsys, command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert not stop.value.code
    return capsys.readouterr().out


def test_cpu_tensors_serve_as_examples_without_cupy_or_nvrtc(tmp_path, monkeypatch):
    for package in ("cupy", "cuda"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('absent')")
    monkeypatch.syspath_prepend(tmp_path)  # Workers inherit the path.
    monkeypatch.setitem(sys.modules, "cupy", None)
    x, w, builder = torch.randn(20, 48), torch.randn(48, 36), rlsched.Builder(workers=1)
    kernel = rlsched.tune(lambda x, w: (x @ w).softmax(-1), (x, w), target="cuda:sm_90", trials=0, builder=builder)
    builder.close()
    assert (kernel.latency, kernel.report["guide"]) == (None, "analytic prior")
    assert 'extern "C" __global__' in kernel.source
    assert "#include" not in kernel.source
    (y,) = check(kernel.schedule, [x.numpy(), w.numpy()])
    torch.testing.assert_close(torch.from_numpy(y), (x @ w).softmax(-1))
    with pytest.raises(rlsched.Error, match="not a device of this machine"):
        kernel(x, w)


def test_tune_says_that_the_prior_was_used_and_nothing_timed(capsys):
    out = printed(capsys, "tune softmax:m=64,n=64 --target cuda:sm_80 --trials 0")
    assert "on cuda:sm_80: not timed" in out
    assert "guided by: analytic prior" in out


def test_show_names_the_limit_that_masks_a_move(capsys):
    out = printed(capsys, "show matmul:m=2048,n=2048,k=2048 --target cuda:sm_75")
    masked = [line for line in out.splitlines() if " is masked: " in line]
    assert any("threads in a block, over the target's limit of 1024" in line for line in masked)
    assert any("bytes of shared memory, over the target's limit of 65536" in line for line in masked)
    assert "not timed here" in out
    assert "__global__" in out


def test_doctor_says_which_extra_the_driver_needs(capsys, monkeypatch):
    monkeypatch.setattr(cuda, "_ask_driver", {"cuDriverGetVersion": 13000}.get)
    monkeypatch.setattr(cuda, "device_count", lambda: 0)
    for module in ("cupy", "cuda.bindings"):
        monkeypatch.setitem(sys.modules, module, None)
    lines = dict(line.split(": ", 1) for line in printed(capsys, "doctor").splitlines())
    assert lines["driver"].startswith("CUDA 13.0")
    assert lines["cupy"] == "not usable: it is not installed; install rlsched[cuda13]"
    assert lines["nvrtc"].endswith("needs NVRTC; install rlsched[cuda13]")
