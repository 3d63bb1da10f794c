"""Add an instruction: describe what it computes, give its LLVM IR, and the search offers it.

This one multiplies pairs of bfloat16 on any CPU. Each 32-bit lane holds a pair, whose halves need only a shift and a
mask to become float32.
"""

import torch

import rlsched
from rlsched.space import Space
from rlsched.targets import Intrinsic, register_intrinsic, resolve
from rlsched.workloads.specs import parse_spec

target = resolve("cpu")
lanes = target.lanes

g = rlsched.Graph()
a, b = g.input((2,), "bfloat16"), g.input((lanes, 2), "bfloat16")
computes = g.workload(g.reduce("sum", (lanes,), (2,), lambda j, k: a[k] * b[j, k]))

words, floats = f"<{lanes} x i32>", f"<{lanes} x float>"
llvm = f"""
    %word = bitcast <2 x i16> %a to i32
    %first = insertelement {words} poison, i32 %word, i32 0
    %x = shufflevector {words} %first, {words} poison, {words} zeroinitializer
    %y = bitcast <{2 * lanes} x i16> %b to {words}
"""
for side in "xy":
    llvm += f"""
        %{side}_low = shl {words} %{side}, splat (i32 16)
        %{side}_high = and {words} %{side}, splat (i32 -65536)
        %{side}0 = bitcast {words} %{side}_low to {floats}
        %{side}1 = bitcast {words} %{side}_high to {floats}
    """
llvm += f"""
    declare {floats} @llvm.fmuladd.v{lanes}f32({floats}, {floats}, {floats})
    %half = call {floats} @llvm.fmuladd.v{lanes}f32({floats} %x0, {floats} %y0, {floats} %acc)
    %result = call {floats} @llvm.fmuladd.v{lanes}f32({floats} %x1, {floats} %y1, {floats} %half)
"""
register_intrinsic(Intrinsic("pairs", computes, llvm, target.isa, cycles=1.2))

# It has passed its self-test, so it is an option of the decision "instruction".
workload = parse_spec("linear:m=3,n=100,k=77,dtype=bfloat16")
space = Space(workload, target)
schedule = space.complete({"out0.instruction": "pairs"}).schedule
print(schedule)
assert "by pairs" in str(schedule)

x, weight = torch.randn(3, 77).bfloat16(), torch.randn(100, 77).bfloat16()
torch.testing.assert_close(rlsched.build(schedule, target="cpu")(x, weight), x @ weight.T)
