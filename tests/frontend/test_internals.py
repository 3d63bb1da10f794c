"""PyTorch's private names stay in one file, and still do what rlsched relies on."""

import ast

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from rlsched.frontend import internals
from rlsched.frontend.capture import Capture
from tests import ROOT

# Private attributes of torch's objects, which cannot be told from rlsched's own by where they are used.
ATTRIBUTES = {"_C", "_schema", "_overloadname", "_op_dk", "_version", "_base", "_cdata", "_current_level", "_getframe"}


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for parts in (name.split(".") for name in names):
            is_private = parts[-1].startswith("_") and not parts[-1].endswith("__")
            is_private |= not isinstance(node, ast.Attribute) and any(part.startswith("_") for part in parts)
            if parts[-1] in ATTRIBUTES or (is_private and "torch" in parts and "ops" not in parts):
                yield ".".join(parts)


def test_only_one_file_names_them():
    files = [path for folder in ("rlsched", "envs", "agents") for path in (ROOT / folder).rglob("*.py")]
    found = {str(path.relative_to(ROOT)): names for path in files if (names := set(private_names(path.read_text())))}
    assert {"torch._C", "torch._decomp.decomposition_table"} < found.pop("rlsched/frontend/internals.py")
    assert found == {}


def test_a_write_reaches_the_aliases_of_a_functional_tensor():
    plain = torch.zeros(2, 3)
    whole = internals.functional(plain)
    with internals.functionalizing(True):
        row, column = whole[0], whole[:, 1]
    internals.overwrite(row, torch.ones(3))
    internals.brought_up_to_date(column)
    assert internals.unwrapped(column).tolist() == [1, 0] and not plain.any()


def test_a_mark_lasts_until_a_write_and_is_not_cleared_by_looking():
    x = torch.zeros(4)
    internals.lazy_clone(x.detach())
    start, version = internals.data_address(x), internals.version_of(x)
    assert internals.is_copy_on_write(x) and internals.tensor_holders(x) == 1
    x.add_(1)
    assert not internals.is_copy_on_write(x) and (x.data_ptr(), internals.version_of(x)) == (start, version + 1)


def test_a_tape_can_have_symbolic_sizes():
    mode = internals.FakeTensorMode(shape_env=ShapeEnv())
    sizes = StatelessSymbolicContext([DimDynamic.DYNAMIC, DimDynamic.STATIC])
    x, weight = (
        mode.from_tensor(torch.ones(5, 8), symbolic_context=sizes),
        mode.from_tensor(torch.ones(6, 8), static_shapes=True),
    )
    capture = Capture(2)
    with capture.prepared(), mode:
        a, b = capture.input(0, x, False), capture.input(1, weight, True)
        with capture:
            y = torch.nn.functional.linear(a, b)
            y[:, :2].relu_()
            y = y.view(-1)
        (size,) = capture.ref(y).shape
    assert [op.name for op in capture.tape.ops[:3]] == ["linear", "relu_", "slice_scatter"]
    assert size.node.expr == 6 * x.shape[0].node.expr and not mode.shape_env.replacements
