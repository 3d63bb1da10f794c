"""Where a narrow weight is expanded on a CPU: in registers for each tile, or into a panel that many rows then read."""

import functools
import math
from math import log2

from rlsched.ir.dtypes import DTYPE_BYTES
from rlsched.ir.rewrite import loads
from rlsched.schedule import Schedule, cache_operand
from rlsched.schedule.access import Access, pattern
from rlsched.schedule.intrinsics import operands_for
from rlsched.schedule.operands import operand_name, operand_of
from rlsched.space import facts
from rlsched.space.decisions import Chooser, Topic
from rlsched.space.rules.cpu_plan import Expanded, Facts, Plan

_FEWEST_ROWS, _USUAL_ROWS = 12, 48


def choose_expansion(schedule: Schedule, plan: Plan, choose: Chooser) -> tuple[Schedule, Plan]:
    """The panel gets its place with the other copies, once the loops are known."""
    work, use, reads = plan.stage, plan.use, pattern(plan.stage).reads
    read = next((own for own in reads if own.expansion and own.buffer.name in plan.constants), None)
    if read is None or plan.vector not in read.strides or plan.vector not in pattern(work).reused:
        return schedule, plan
    name, operand = read.buffer.name, use.operand(read) if use else None
    dtype, sides = work.term.dtype if operand is None else operand.dtype, operand_of(work, name)
    rows = math.prod([axis.extent for axis in work.axes if axis.name not in read.strides])
    if isinstance(sides, str) or rows < _FEWEST_ROWS or DTYPE_BYTES[dtype] <= read.itemsize or (use and work.group):
        return schedule, plan
    sources = [load.buffer for load in loads(sides[:1])]
    is_free = not any((source := schedule.nests.get(own.name)) and source.host for own in work.inputs)
    if not is_free or not plan.constants.issuperset(own.name for own in sources):
        return schedule, plan
    default = int(rows >= _USUAL_ROWS and read.expansion > 1)
    if not choose(
        Topic.CACHE_READ, work.name, "expand", (0, 1), default, 0, functools.partial(_describe, plan, read, rows)
    ):
        return schedule, plan
    expanded = Expanded(operand_name(schedule, name), tuple(own for own in reads if own.buffer in sources))
    schedule = cache_operand(schedule, work.name, name, dtype)
    work = schedule.nests[work.name].stage
    if use:
        operands = operands_for(work, use.intrinsic, use.axes)
        assert not isinstance(operands, str)
        use = use._replace(operands=operands)
    return schedule, plan.but(stage=work, use=use, expanded=expanded)


def _describe(plan: Plan, read: Access, rows: int, is_expanded: int) -> Facts:
    copy = facts.Copy(
        is_stored=is_expanded,
        is_attached=is_expanded,
        size=facts.over(read.buffer.nbytes, plan.target.caches[0]),
        recomputation=(1 - is_expanded) * read.expansion / 2,
        reads_of_each=log2(rows) / 3 - 1,
        is_constant=1,
        widens=is_expanded,
        suits_an_instruction=plan.use is not None,
    )
    return (copy,)
