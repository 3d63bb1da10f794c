"""Spec strings, files of them, and the suites."""

import hashlib
import math
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlsched.agents.models.inference import shipped_weights
from rlsched.agents.training.dataset import shipped_records, unpack
from rlsched.errors import Error
from rlsched.ir.reference import evaluate
from rlsched.workloads import suites
from rlsched.workloads.families import CPU_FAMILIES, sizes_of
from rlsched.workloads.operators import OPERATORS
from rlsched.workloads.specs import parse_spec, read_specs
from rlsched.workloads.suites import NARROW_RACE, PAPER, RACE, SUITES, suite, unseen
from rlsched.workloads.tracing import trace
from tests import ROOT

# A spec, the same computation in PyTorch, and the positions of its constants.
SAME_STAGES = [
    ("matmul:m=3,n=5,k=7", torch.matmul, ()),
    ("batch_matmul:b=2,m=3,n=5,k=7", torch.bmm, ()),
    ("batch_matmul:b=2,m=3,n=5,k=7,transposed=1", lambda q, k: q @ k.mT, ()),
    ("linear:m=1,n=5,k=7", F.linear, (1,)),
    ("linear:m=3,n=5,k=7,bias=1,activation=gelu", lambda x, w, b: F.gelu(F.linear(x, w, b)), (1, 2)),
    ("linear_relu:m=3,n=5,k=7", lambda x, w, b: torch.relu(x @ w.T + b), (1, 2)),
    ("mlp:m=3,n=5,k=7,activation=relu", lambda x, *w: F.linear(F.linear(x, *w[:2]).relu(), *w[2:]), (1, 2, 3, 4)),
    ("gated:m=3,n=5,activation=silu", lambda x, y: F.silu(x) * y, ()),
    ("transpose:b=2,m=3,n=5", lambda x: x.mT.contiguous(), ()),
    ("column_sum:m=3,n=5", lambda x: x.sum(0), ()),
    ("row_sum:m=3,n=5", lambda x: x.sum(1), ()),
    ("layer_norm:m=3,n=5,residual=1", lambda x, r, g, b: F.layer_norm(x + r, (5,), g, b), (2, 3)),
    ("group_norm:n=2,h=3,w=4,c=6,groups=3,activation=silu", lambda x, g, b: F.silu(F.group_norm(x, 3, g, b)), (1, 2)),
    ("softmax:m=3,n=5", lambda x: x.softmax(-1), ()),
    ("softmax:b=2,m=3,n=5", lambda x: x.softmax(-1), ()),
    ("layer_norm:m=3,n=5", lambda x, g, b: F.layer_norm(x, (5,), g, b), (1, 2)),
    ("rms_norm:m=3,n=5", lambda x, g: F.rms_norm(x, (5,), g, 2**-23), (1,)),
    ("norm:m=3,n=5", lambda x: torch.sqrt(torch.sum(x * x)), ()),
    ("matrix_norms:b=2,m=3,n=5", torch.linalg.matrix_norm, ()),
    ("attention:b=2,seq=5,dim=64", F.scaled_dot_product_attention, ()),
    ("attention:b=2,seq=5,dim=64", lambda q, k, v: torch.softmax(q @ k.mT / 8, -1) @ v, ()),
    ("attention:b=2,seq=5,dim=3,causal=1", lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), ()),
    ("head_scores:b=2,seq=5,heads=3,dim=4", lambda q, k: q.transpose(1, 2) @ k.permute(0, 2, 3, 1), ()),
    ("conv1d:n=2,w=9,ci=4,co=6,kernel=3,dilation=2,groups=2", lambda x, w: F.conv1d(x, w, None, 1, 0, 2, 2), (1,)),
    (
        "conv2d:n=1,h=7,w=6,ci=2,co=3,kernel=3,stride=2,padding=1,bias=1,residual=1,activation=relu",
        lambda x, w, b, r: F.relu(F.conv2d(x, w, b, 2, 1) + r),
        (1, 2),
    ),
    ("conv3d:n=1,d=3,h=4,w=5,ci=2,co=3,kernel=2", F.conv3d, (1,)),
    ("depthwise_conv2d:n=1,h=5,w=6,c=3,kernel=3,padding=1", lambda x, w: F.conv2d(x, w, padding=1, groups=3), (1,)),
    (
        "conv_transpose2d:n=1,h=3,w=4,ci=2,co=3,kernel=4,stride=2,padding=1,output_padding=1",
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
        (1,),
    ),
    ("max_pool2d:n=1,h=7,w=6,c=2,kernel=3,stride=2,padding=1", lambda x: F.max_pool2d(x, 3, 2, 1), ()),
    ("avg_pool2d:n=1,h=7,w=6,c=2,kernel=3,stride=2,padding=1", lambda x: F.avg_pool2d(x, 3, 2, 1), ()),
]


def channels_last(convolve, weight_order, **options):
    return lambda x, w: convolve(x.movedim(-1, 1), w.permute(weight_order), **options).movedim(1, -1)


def capsules(x, w):
    windows = F.pad(x, (0, 0) * 3 + (1, 1) * 2).unfold(1, 3, 2).unfold(2, 3, 2)
    return torch.einsum("nhwikcrs,rskjcf->nhwijf", windows, w)


OTHER_LAYOUTS = [
    ("conv1d:n=2,w=9,ci=2,co=3,kernel=3,stride=2,channels_last=1", channels_last(F.conv1d, (2, 1, 0), stride=2)),
    (
        "conv2d:n=1,h=7,w=6,ci=4,co=6,kernel=3,padding=1,dilation=2,groups=2,channels_last=1",
        channels_last(F.conv2d, (3, 2, 0, 1), padding=1, dilation=2, groups=2),
    ),
    (
        "conv2d:n=1,h=5,w=6,ci=2,co=3,kernel=3,bias=1,scale_shift=1,activation=relu,channels_last=1",
        lambda x, w, b, scale, shift: F.relu((channels_last(F.conv2d, (3, 2, 0, 1))(x, w) + b) * scale + shift),
    ),
    ("conv3d:n=1,d=3,h=4,w=5,ci=2,co=3,kernel=2,channels_last=1", channels_last(F.conv3d, (4, 3, 0, 1, 2))),
    (
        "depthwise_conv2d:n=1,h=5,w=6,c=3,kernel=3,stride=2,padding=1,channels_last=1",
        channels_last(F.conv2d, (3, 0, 1, 2), stride=2, padding=1, groups=3),
    ),
    (
        "conv_transpose2d:n=1,h=3,w=4,ci=2,co=3,kernel=4,stride=2,padding=1,channels_last=1",
        channels_last(F.conv_transpose2d, (2, 3, 0, 1), stride=2, padding=1),
    ),
    ("capsule_conv2d:n=1,h=5,w=6,ci=2,co=3,kernel=3,stride=2,padding=1", capsules),
]


def random_inputs(workload):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(buffer.shape, generator=generator) for buffer in workload.inputs]


@pytest.mark.parametrize(("spec", "fn"), [case[:2] for case in SAME_STAGES] + OTHER_LAYOUTS)
def test_spec_matches_pytorch(spec, fn):
    workload = parse_spec(spec)
    inputs = [x.double() for x in random_inputs(workload)]
    (actual,) = evaluate(workload, [x.numpy() for x in inputs])
    np.testing.assert_allclose(actual, fn(*inputs).numpy(), rtol=1e-9, atol=1e-12, strict=True)
    assert workload.name == spec


@pytest.mark.parametrize(("spec", "fn", "constants"), SAME_STAGES)
def test_spec_and_traced_function_have_one_key(spec, fn, constants):
    workload = parse_spec(spec)
    assert trace(fn, random_inputs(workload), constants).workload.key == workload.key


def test_a_quantised_layer_matches_pytorch_on_its_dequantised_weight():
    x, scale, bias = torch.randn(3, 8).double(), torch.rand(5, 2, 1).double(), torch.randn(5).double()
    numbers, zero = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((5, 8), (5, 2, 1)))
    workload = parse_spec("quantized_linear:m=3,n=5,k=8,bits=4,group=4,bias=1")
    actual = evaluate(workload, [own.numpy() for own in (x, numbers, scale, zero, bias)])[0]
    np.testing.assert_allclose(actual, F.linear(x, ((numbers.view(5, 2, 4) - zero) * scale).view(5, 8), bias))


def test_every_operator_is_tested_and_documented_and_has_a_canonical_example():
    assert {case[0].partition(":")[0] for case in SAME_STAGES + OTHER_LAYOUTS} == set(OPERATORS) - {"quantized_linear"}
    manual = (ROOT / "docs" / "workloads.md").read_text(encoding="utf-8")
    for name, operator in OPERATORS.items():
        assert f"| `{name}` |" in manual
        assert parse_spec(operator.example).name == operator.example


def test_spelling_changes_neither_the_name_nor_the_key():
    plain = parse_spec("linear:m=2,n=3,k=4,bias=1")
    loose = parse_spec(" Linear : K = 4,\tm=02, BIAS=True, n=3, activation=None, \r\n")
    assert (loose.name, loose.key) == ("linear:m=2,n=3,k=4,bias=1", plain.key)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmull:m=1,n=1,k=1", "unknown operator 'matmull'; did you mean 'matmul'?"),
        ("linear:m=1,n=1,k=1,bais=1", "no parameter 'bais'; did you mean 'bias'?"),
        ("linear:m=1,n=1,k=1,activation=gleu", "unknown activation 'gleu'; did you mean 'gelu'?"),
        ("linear:m=1,n=1,k=1,bias=2", "use 0, 1, false or true"),
        ("", "write it like matmul:m="),
        ("matmul(m=1,n=1,k=1)", "an operator, a colon and its parameters"),
        ("matmul:64,64,64", "'64' is not one name=value"),
        ("matmul:m=1 n=1 k=1", "separate parameters with commas"),
        ("matmul:m=,n=1,k=1", "'m=' is not one name=value"),
        ("matmul:m=1,n=1,k=1,M=2", "m is given twice; keep one"),
        ("matmul:m=1", "missing n, k; write it like matmul:m="),
        ("row_sum", "missing m, n; write it like row_sum:m="),
        ("matmul:m=0,n=1,k=1", "m=0 is too small; use 1 or more"),
        ("matmul:m=1,n=-4,k=1", "n=-4 is too small; use 1 or more"),
        ("matmul:m=1.5,n=1,k=1", "m=1.5 is not a whole number"),
        ("matmul:m=1000000,n=1000000,k=1", "past the limit of 16 GiB"),
        ("conv1d:n=1,w=4,ci=1,co=1,kernel=3,padding=-1", "use 0 or more"),
        ("conv1d:n=1,w=2,ci=1,co=1,kernel=3", "larger than the padded input"),
        ("conv1d:n=1,w=4,ci=4,co=6,kernel=3,groups=4", "choose a common divisor"),
        ("conv_transpose2d:n=1,h=1,w=1,ci=1,co=1,kernel=2,padding=1", "pad less"),
        ("max_pool2d:n=1,h=4,w=4,c=1,kernel=2,stride=1,padding=2", "more than half of the window"),
        (None, "a spec is a string"),
    ],
)
def test_bad_spec_names_its_cause_and_remedy(spec, message):
    with pytest.raises(Error, match=re.escape(message)):
        parse_spec(spec)


def test_file_saved_on_windows_with_comments(tmp_path):
    path = tmp_path / "specs.txt"
    path.write_bytes("\ufeffROW_SUM: m=2, n=3  # größe\r\n\r\n# a comment\r\n  softmax:m=4,n=5".encode())
    assert [workload.name for workload in read_specs(path)] == ["row_sum:m=2,n=3", "softmax:m=4,n=5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# sizes\r\n\r\nrowsum:m=2,n=3\r\n", "specs.txt, line 3: .*did you mean 'row_sum'"),
        (b"# nothing\n", "holds no spec"),
        ("row_sum:m=2,n=3".encode("utf-16"), "save it as UTF-8"),
        (None, "cannot read .*specs.txt"),
    ],
)
def test_bad_file_names_its_cause(tmp_path, content, message):
    path = tmp_path / "specs.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Error, match=message):
        read_specs(path)


def test_specs_and_suites_do_not_import_torch():
    code = "import sys, rlsched.workloads.specs, rlsched.workloads.suites, rlsched.frontend.structure"
    run = subprocess.run([sys.executable, "-c", code + "; print('torch' in sys.modules)"], capture_output=True)
    assert run.stdout.split() == [b"False"]


def sizes(spec):
    return tuple(sorted(map(int, re.findall(r"\b[mnk]=(\d+)", spec))))


def test_suite_is_repeatable_and_shares_no_sizes_with_what_is_reported():
    name, counts, flops = "matmul", (96, 4), 0.6e9
    train, held_out = suite(name)
    assert name in SUITES and suite(name) == (train, held_out) and (len(train), len(held_out)) == counts
    drawn = {sizes(spec) for spec in train + held_out}
    assert len(drawn) == sum(counts)
    assert drawn.isdisjoint(sizes(spec) for spec in [*RACE.values(), *PAPER.values()])
    for spec in train + held_out:
        workload = parse_spec(spec)
        assert workload.name == spec and 2 * workload.stages[0].points <= flops


def test_matmul_suite_mixes_operators_and_kinds_of_size():
    train = suite("matmul").train
    operators = Counter(spec.partition(":")[0] for spec in train)
    assert operators == {"matmul": 58, "batch_matmul": 12, "linear": 8, "linear_relu": 10, "row_sum": 8}
    sides = [side for spec in train for side in sizes(spec)]
    assert min(sides) == 1 and 800 < max(sides) <= 900
    assert sum(side % 32 == 0 for side in sides) > 60
    assert sum(side > 16 and all(side % d for d in range(2, math.isqrt(side) + 1)) for side in sides) > 30


@pytest.mark.parametrize(("name", "kind", "counts"), [("all", "cpu", (800, 12)), ("gpu", "cuda", (1200, 16))])
def test_a_broad_suite_has_every_operator_and_nothing_like_what_is_reported(name, kind, counts):
    (train, held_out), test = suite(name), unseen(kind)
    assert (len(train), len(held_out), len(test)) == (*counts, 36)
    assert {spec.partition(":")[0] for spec in train} == set(OPERATORS) - {"linear_relu"}
    drawn = {sizes_of(spec) for spec in train + held_out + test}
    assert len(drawn) > 800 and drawn.isdisjoint(map(sizes_of, [*RACE.values(), *PAPER.values()]))
    assert {*map(sizes_of, train)}.isdisjoint(map(sizes_of, [*held_out, *test, *NARROW_RACE.values()]))
    assert sizes_of("conv2d:n=4,h=7,w=7,ci=512,co=512,kernel=1,bias=1") == sizes_of(RACE["conv_deep"])


def test_new_shapes_repeat_and_are_like_no_suites_or_reported_models():
    families = [*CPU_FAMILIES, *["linear", "convolution"] * 40]
    *specs, varying = suites.new_shapes(0, [*families, "ranges"])
    assert specs[:2] == suites.new_shapes(0, families[:2]) != suites.new_shapes(1, families[:2]) and ".." in varying
    taken = [*suite("all").train, *suite("all").held_out, *unseen(), *RACE.values(), *PAPER.values()]
    assert {*map(sizes_of, specs)}.isdisjoint(map(sizes_of, taken))
    assert not any(map(suites._is_of_a_reported_model, specs))
    assert suites._is_of_a_reported_model("linear:m=197,n=3072,k=768,bias=1")
    assert suites._is_of_a_reported_model("conv2d:n=8,h=28,w=28,ci=512,co=128,kernel=1")


def test_the_packages_records_and_weights_stay_small():
    assert shipped_records("cpu").stat().st_size < 20e6 and shipped_weights("cpu").stat().st_size < 2e6


def test_the_test_set_never_changes():
    assert hashlib.sha256(" ".join(unseen()).encode()).hexdigest()[:12] == "16dcc9b11cb8"


def test_unknown_suite_suggests_the_nearest():
    with pytest.raises(Error, match="did you mean 'matmul'"):
        suite("matmuls")


def test_reported_workloads_build_with_their_published_shapes():
    workloads = {name: parse_spec(spec) for name, spec in (RACE | PAPER).items()}
    assert (len(RACE), len(PAPER)) == (16, 52)
    assert [workload.name for workload in workloads.values()] == [*RACE.values(), *PAPER.values()]
    expected = {
        "matmul_odd": [(127, 251), (251, 509), (127, 509)],
        "conv_residual": [(1, 256, 14, 14), (1024, 256, 1, 1), (1, 1024, 14, 14), (1, 1024, 14, 14)],
        "deconv": [(1, 256, 8, 8), (256, 128, 4, 4), (1, 128, 16, 16)],
        "DIL-0": [(1, 224, 224, 3), (7, 7, 3, 64), (1, 109, 109, 64)],
        "GRP-0": [(1, 56, 56, 64), (3, 3, 16, 128), (1, 28, 28, 128)],
        "CAP-2": [(1, 16, 16, 4, 4, 8), (3, 3, 4, 4, 8, 16), (1, 8, 8, 4, 4, 16)],
    }
    assert {name: [b.shape for b in workloads[name].inputs + workloads[name].outputs] for name in expected} == expected


@pytest.mark.slow
def test_the_packages_policy_learned_from_nothing_that_results_are_reported_on(tmp_path):
    learned = {workload for workload, _ in unpack("cpu", tmp_path).records().contents()}
    reported = [*suites.unseen(), *suites.RACE.values(), *suites.suite("all").held_out]
    assert len(learned) > 600 and learned.isdisjoint(map(parse_spec, reported))
