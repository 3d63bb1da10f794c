import warnings

import torch
from torch.utils._pytree import tree_leaves


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="rlsched", dynamic=dynamic, options={"trials": 0, **options})


def assert_same(ours, theirs):
    for found, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale, equal_nan=True)
        assert [s for s, n in zip(found.stride(), found.shape, strict=True) if n > 1] == [
            s for s, n in zip(expected.stride(), expected.shape, strict=True) if n > 1
        ]


def check(model, make, calls=3, dynamic=None, **options):
    """Eager's results and eager's changes to the inputs, on new values each time, and with no fall back to PyTorch."""
    fast = compiled(model, dynamic, **options)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "rlsched")
        results = []
        for seed in range(calls):
            for function in (fast, model):
                torch.manual_seed(seed)
                results.append((function(*(inputs := make())), inputs))
    # Only now, so that a later call has had its chance to overwrite an earlier one's result.
    assert_same(results[::2], results[1::2])
    return fast
