"""The quick call of a GPU kernel and the search for CUDA graphs, on a fake CuPy with CPU tensors."""

import pytest
import torch

from rlsched import backends, targets
from rlsched.frontend import internals
from rlsched.runtime.arrays import TorchArrays
from rlsched.runtime.fast_call import fast_call
from rlsched.runtime.marks import has_cuda_graphs
from rlsched.runtime.weights import stamp
from tests.backends.cuda import test_fake_device as fake

cupy = fake.cupy


@pytest.mark.parametrize("artifact", [fake.PACKED, fake.STAGED], ids=["folded", "scratch"])
def test_the_quick_call_declines_what_needs_the_full_checks(cupy, artifact, monkeypatch):
    def stand_in(name, value):
        monkeypatch.setattr(torch._C, name, lambda *_: value[0], raising=False)

    arrays = TorchArrays(fake.ADD.inputs, fake.ADD.outputs, targets.resolve("cpu"))
    stand_in("_cuda_getDevice", device := [arrays.device.index])
    stand_in("_cuda_isCurrentStreamCapturing", is_capturing := [False])
    stand_in("_cuda_getCurrentRawStream", [7])
    x, w, executable = torch.randn(1024), torch.randn(1024), backends.load(artifact, fake.GPU)
    (watch,) = stamp([w])
    executable.setup([0, arrays.address(w), 0])
    call = fast_call(executable, arrays, (x, w), 2, (1,), {1: watch.holds}, None, ())
    assert torch.equal(*call(2 * x, w), 2 * x + w)
    assert call(torch.randn(1025)[1:], w) is None
    for state, other in ((device, 1), (is_capturing, True)):
        state.insert(0, other)
        assert call(x, w) is None
        state.pop(0)
        assert call(x, w)
    w.data[5] = 1
    assert call(x, w) is None


def test_live_cuda_graphs_are_found(monkeypatch):
    kind = type("CUDAGraph", (), {})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", kind)
    for own in (kind, type("Mine", (kind,), {})):
        assert not has_cuda_graphs()
        graph = own()
        assert has_cuda_graphs()
        del graph


def test_a_hook_sees_every_list_of_tensors_that_an_operator_writes():
    seen, (a, b, c) = [], torch.ones(3, 4).unbind()
    hooked = internals.before_list_writes(seen.append)
    torch._foreach_add_([a, b], [c, c], alpha=2)
    torch._foreach_mul([c], 3)
    with torch.inference_mode():
        torch.split_copy(torch.arange(8.0), 4, out=[b, c])
    weight = torch.nn.Parameter(torch.zeros(4))
    weight.grad = torch.ones(4)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    hooked._destroy()
    assert [list(map(id, own)) for own in seen[:3]] == [[id(a), id(b)], [id(b), id(c)], [id(weight)]]
    assert [own.tolist() for own in (a, c, weight)] == [[3] * 4, [4, 5, 6, 7], [-0.5] * 4]
