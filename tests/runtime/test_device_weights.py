"""Weights that change on a real GPU. `make gpu-check` runs these."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import rlsched
from rlsched import targets
from rlsched.graph.backend import backend

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not targets.device_count(), reason="no CUDA device")]


class Scaled(nn.Module):
    """The sum depends on the weight alone, so it is folded."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 96, device="cuda"))

    def forward(self, x):
        return (x * self.weight.sum(0)).tanh()


@pytest.fixture(autouse=True)
def no_earlier_cuda_graph():
    gc.collect()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def both(model, x):
    torch.compiler.reset()
    kernel, fast = rlsched.tune(model, (x,), trials=0), torch.compile(model, backend=backend, options={"trials": 0})
    assert kernel._artifact.folded
    return kernel, fast


def fused_step(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.AdamW([model.weight], lr=0.5, fused=True).step()


@torch.no_grad()
def test_each_change_is_seen_and_an_unchanged_weight_costs_no_wait():
    import cupy

    model, x = Scaled(), torch.randn(32, 96, device="cuda")
    calls = both(model, x)
    changes = [
        lambda _: None,
        lambda model: model.weight.data[5, 7].add_(1),
        fused_step,
        lambda model: torch._foreach_mul_([model.weight.data], 0.01),
        lambda model: cupy.asarray(model.weight.detach())[3].fill(1),
        lambda model: model.load_state_dict(Scaled().state_dict(), assign=True),
    ]
    for number, change in enumerate(changes):
        change(model)
        for call in calls * 2:
            torch.testing.assert_close(call(x), model(x), atol=1e-3, rtol=0, msg=f"change {number} went unseen")
    torch.cuda._sleep(2_000_000_000)
    for call in calls:
        call(x)
    assert not torch.cuda.current_stream().query()
    assert (report := rlsched.report(calls[1])).missed.total() == 1 and not report.compared


@torch.no_grad()
def test_a_cupy_view_that_was_taken_before_the_first_call():
    import cupy

    model, x = Scaled(), torch.randn(32, 96, device="cuda")
    view = cupy.from_dlpack(model.weight.detach())
    for call in both(model, x) * 3:
        view[3] += 1
        close(call(x), model(x))


@pytest.mark.parametrize("is_promised", [False, True])
def test_a_cupy_weight_is_read_afresh_unless_it_is_promised(is_promised):
    import cupy

    g = rlsched.Graph()
    x, w = g.input((8, 96)), g.input((64, 96))
    total = g.reduce("sum", (96,), (64,), lambda j, k: w[k, j])
    workload = g.workload(g.compute((8, 96), lambda i, j: x[i, j] * total[j]), constants=[1])
    kernel = rlsched.tune(workload, target="cuda", trials=0, constants=[1] * is_promised)
    x, w = cupy.ones((8, 96), "float32"), cupy.ones((64, 96), "float32")
    assert (kernel(x, w) == 64).all()
    w[3] += 1
    assert (kernel(x, w) == (64 if is_promised else 65)).all()
    kernel.repack()
    assert (kernel(x, w) == 65).all()


@torch.no_grad()
def test_a_captured_graph_reads_the_weights_at_each_replay():
    model, x = Scaled(), torch.randn(32, 96, device="cuda")
    for call in both(model, x):
        for _ in range(2):
            call(x)
        model.weight.data[1] += 1  # Nothing may wait for the device during the capture, although this is new.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = call(x)
        for _ in range(2):
            model.weight.data[2] -= 1
            close(call(x), model(x))
            graph.replay()
            close(y, model(x))


@torch.no_grad()
def test_a_graph_that_writes_and_is_random_is_checked_and_served():
    def function(x, state):
        state += x.softmax(1)
        return (state * torch.rand_like(x)).tanh()

    torch.compiler.reset()
    fast, x, results = torch.compile(function, backend=backend, options={"trials": 0}), torch.randn(8, 96).cuda(), []
    for call in (fast, function):
        torch.manual_seed(0)
        state = torch.zeros_like(x)
        results.append([call(x, state) for _ in range(3)])
    close(*results)
    assert rlsched.report(fast).served == 2


@torch.no_grad()
def test_a_captured_graph_that_writes_a_weight():
    model, x = Scaled(), torch.randn(32, 96, device="cuda")
    calls = both(model, x)
    for call in calls * 2:
        call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.weight[3].add_(0.5)
    for call in calls * 3:
        graph.replay()
        close(call(x), model(x))
    assert rlsched.report(calls[1]).compared


@torch.no_grad()
def test_a_warm_kernel_on_another_stream_or_thread_in_a_capture_and_on_an_unaligned_view(monkeypatch):
    model, x = Scaled(), torch.randn(32, 96, device="cuda")
    kernel, checked = rlsched.tune(model, (x,), trials=0), []
    kernel(x)
    checked_call = kernel._checked_call
    monkeypatch.setattr(kernel, "_checked_call", lambda inputs: checked.append(1) or checked_call(inputs))
    close(kernel(x), model(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the kernel would read `late` before it is written.
        late = x + 1
        close(kernel(late), model(late))
    with ThreadPoolExecutor(1) as pool:
        close(pool.submit(torch.no_grad()(kernel), x).result(), model(x))
    assert not checked
    unaligned = torch.randn(32 * 96 + 1, device="cuda")[1:].view(32, 96)
    close(kernel(unaligned), model(unaligned))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel(x)
    graph.replay()
    close(y, model(x))
    assert len(checked) == 2
