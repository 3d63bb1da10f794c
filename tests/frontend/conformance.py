"""PyTorch's own operator samples (OpInfo, in float32) through `tune`. It resumes, and writes docs/operators.md.

An operator is right if every sample tried gives PyTorch's result, and refused if one raises an `rlsched.Error`. It is
wrong if a result differs, also where `tune`'s own comparison with the function is what finds that.
"""

import argparse
import collections
import copy
import hashlib
import json
import random
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

import rlsched
from rlsched.frontend.conversions import viewed_by_torch
from rlsched.ir.reference import evaluate
from rlsched.workloads.tracing import trace
from tests import ROOT

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    found = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and "jiterator" not in op.name]
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in found}


def _is_empty(tree):
    return any(isinstance(leaf, torch.Tensor) and not leaf.numel() for leaf in tree_leaves(tree))


def _copies(tensors):
    """With the same strides. A sparse tensor has no deep copy."""
    return [copy.deepcopy(x) if x.layout == torch.strided else x.clone() for x in tensors]


def calls(op):
    """Each sample without an empty tensor, as a function of its tensors, those, and PyTorch's result."""
    torch.manual_seed(0)
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=False):
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # The function holds no tensor of its own, so a kernel can only have read its inputs.
        holes = [... if isinstance(leaf, torch.Tensor) else [leaf] for leaf in leaves]

        def function(*tensors, holes=holes, spec=spec):
            each = iter(tensors)
            first, args, kwargs = spec.unflatten([next(each) if hole is ... else hole[0] for hole in holes])
            return op.op(first, *args, **kwargs)

        if not _is_empty(tensors) and not _is_empty(expected := function(*_copies(tensors))):
            yield function, _copies(tensors), expected  # Some samples change the tensors of earlier ones.


def by_kernel(function, tensors):
    return rlsched.tune(function, tensors, trials=0, target="cpu")(*[x.clone() for x in tensors])


def by_reference(function, tensors):
    traced = trace(function, tensors)
    outputs = evaluate(traced.workload, [x.numpy(force=True) for x in (*tensors, *traced.bound)], True)
    return traced.pack([viewed_by_torch(x.copy()) for x in outputs])


def verdict(op, count, run=by_kernel, seed=0):
    """Of up to `count` samples, with the cause. None if it has no sample, or no defined result."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        found = [] if op.has_nondeterministic_output or "empty" in op.name else list(calls(op))
        refusal = None
        for function, tensors, expected in random.Random(seed).sample(found, min(count, len(found))):
            try:
                for ours, theirs in zip(tree_leaves(run(function, tensors)), tree_leaves(expected), strict=True):
                    ours = ours if ours is None else torch.as_tensor(ours)
                    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-4, equal_nan=True)
            except Exception as error:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                if not isinstance(error, rlsched.Error) or "differs from" in cause or "the kernel for" in cause:
                    return WRONG, cause
                refusal = refusal or cause
    return (REFUSED, refusal) if refusal else (RIGHT, "") if found else None


def page(verdicts, count):
    names = {
        kind: sorted(name for name, own in verdicts.items() if own and own[0] == kind) for kind in (RIGHT, REFUSED)
    }
    tried = sum(map(bool, verdicts.values()))
    paragraphs = [
        "# Operators",
        f"`make conformance` writes this page. It gives `tune` up to {count} of PyTorch's own float32 samples (OpInfo, "
        f"of torch {torch.__version__.partition('+')[0]}) for each of {tried} operators, and compares the kernels' "
        "results with PyTorch's. Samples with an empty tensor are left out. The names are OpInfo's, where a suffix is "
        "a variant.",
        f"## Right on every sample: {len(names[RIGHT])}",
        ", ".join(f"`{name}`" for name in names[RIGHT]),
        f"## Refused on some or all: {len(names[REFUSED])}",
        "The error names the operator, or the [limit](workloads.md#limits). The `torch.compile` back end leaves these "
        "cases to PyTorch.",
        ", ".join(f"`{name}`" for name in names[REFUSED]),
    ]
    return "\n\n".join(textwrap.fill(text, 120) for text in paragraphs) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators; the page is then left as it is")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--reference", action="store_true", help="evaluate the traces with NumPy, and build nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/conformance"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sorted((ROOT / "rlsched").rglob("*.py"))))).hexdigest()[:8]
    path = options.out / f"{'reference' if options.reference else 'kernels'}-{options.samples}-{code}.json"
    verdicts, ops = json.loads(path.read_text()) if path.exists() else {}, operators()
    for name in options.names or [name for name in ops if name not in verdicts]:
        verdicts[name] = own = verdict(ops[name], options.samples, by_reference if options.reference else by_kernel)
        path.write_text(json.dumps(verdicts))
        if own and (own[0] == WRONG or options.names):
            print(name, *own, flush=True)
    counts = collections.Counter(own[0] for own in verdicts.values() if own)
    print(", ".join(f"{counts[kind]} {kind}" for kind in (RIGHT, REFUSED, WRONG)))
    if not (options.names or options.reference or counts[WRONG]):
        (ROOT / "docs" / "operators.md").write_text(page(verdicts, options.samples))
    return counts[WRONG] > 0


if __name__ == "__main__":
    sys.exit(main())
