"""Custom lowering passes: what each phase sees, and what happens to a pass that goes wrong."""

import functools

import numpy as np
import pytest

from rlsched.errors import Error
from rlsched.lower import lower, steps
from rlsched.lower.program import For, Store, map_statements, walk
from rlsched.schedule import replay
from rlsched.workloads.specs import parse_spec
from tests.backends.cpu.harness import HOST, check, random_inputs, run

SCHEDULE = replay(parse_spec("row_sum:m=3,n=20"), [("unroll", "out0", "i"), ("vectorize", "out0", "k")])


def test_each_phase_sees_its_own_form():
    seen = []

    def look(program):
        statements = list(walk(program.kernels[0]))
        seen.append(("in0[i, k" in str(program), {str(s.kind) for s in statements if isinstance(s, For)}))
        return program

    lower(SCHEDULE, HOST, [(phase, look) for phase in range(4)])
    assert seen == [(True, {"unrolled", "vector"}), (False, {"unrolled", "vector"}), (False, set()), (False, set())]


def double_outputs(program):
    def double(statement):
        is_result = isinstance(statement, Store) and statement.place.buffer.name == "out0"
        return (statement._replace(value=statement.value * 2.0) if is_result else statement,)

    return program.mapped(lambda body: map_statements(body, double))


@pytest.mark.parametrize("phase", range(4))
def test_a_pass_changes_the_kernel(phase):
    inputs, passes = random_inputs(SCHEDULE.workload), [(phase, double_outputs)]
    np.testing.assert_array_equal(run(SCHEDULE, HOST, inputs, passes)[0], 2 * check(SCHEDULE, inputs=inputs)[0])
    assert "* 2.0" in str(dict(steps(SCHEDULE, HOST, passes))["double_outputs"])


@pytest.mark.parametrize("phase", [-1, 1.0, "1", None, True])
def test_a_bad_phase_is_refused(phase):
    with pytest.raises(Error, match="is not a phase"):
        lower(SCHEDULE, HOST, [(phase, double_outputs)])


@pytest.mark.parametrize("passes", [[double_outputs], [(1, "double_outputs")], [(1, double_outputs, 2)]])
def test_anything_but_pairs_is_refused(passes):
    with pytest.raises(Error, match=r"\(phase, function\) pair"):
        lower(SCHEDULE, HOST, passes)


def test_a_failing_pass_is_named():
    def broken(program):
        raise KeyError("lost")

    def forgetful(program):
        pass

    with pytest.raises(Error, match="broken raised KeyError: 'lost'"):
        lower(SCHEDULE, HOST, [(1, broken)])
    with pytest.raises(Error, match="forgetful returned NoneType"):
        lower(SCHEDULE, HOST, [(2, forgetful)])
    with pytest.raises(Error, match=r"passes\[1\] raised ZeroDivisionError"):
        lower(SCHEDULE, HOST, [(2, lambda program: program), (0, lambda program: 1 / 0)])
    with pytest.raises(Error, match="pass broken raised"):
        lower(SCHEDULE, HOST, [(1, functools.partial(broken))])


def test_passes_from_a_generator_still_run():
    assert "* 2.0" in str(lower(SCHEDULE, HOST, ((phase, double_outputs) for phase in [2])))
