"""Rules: the ways to schedule a stage, each a function that asks for its decisions as it goes."""

from collections.abc import Sequence

from rlsched.errors import Error
from rlsched.schedule import Schedule
from rlsched.space.decisions import Chooser, Phase, Rule, Then, check_custom
from rlsched.space.rules.cpu_marking import mark_for_cpu
from rlsched.space.rules.cpu_placement import choose_location
from rlsched.space.rules.cpu_tiling import tile_for_cpu
from rlsched.space.rules.cuda_attention import attend_in_two_passes
from rlsched.space.rules.cuda_binding import bind_points
from rlsched.space.rules.cuda_cross_thread import CrossThreadReduction
from rlsched.space.rules.cuda_staging import inline_into_readers, tile_transposition
from rlsched.space.rules.cuda_tensor_cores import tile_for_tensor_cores
from rlsched.space.rules.cuda_tiling import tile_for_cuda
from rlsched.space.rules.graph import factor_reduction, fuse_epilogue, inline_elementwise
from rlsched.space.rules.rewriting import Rewrite, block_attention, choose_col2im, choose_winograd
from rlsched.targets import Target

__all__ = ["CrossThreadReduction", "Rewrite", "sweeps"]

_CROSS_THREAD = CrossThreadReduction((4, 8, 16, 32, 64, 128, 256, 512, 1024), narrow_products=True)


def sweeps(target: Target, custom: Sequence[Rule] = (), may_fail: bool = True) -> list[Phase]:
    """The rules to apply, in order. Each visits every stage, consumers first.

    Custom rules see each stage after inlining and fusion. Once one changes the schedule, the rest skip that stage.
    A `CrossThreadReduction` among them takes the place of the built-in one, and a `Rewrite` comes before all others.
    Unless a schedule `may_fail`, no built-in rewrite is offered that needs a fallback.
    """
    rewrites: list[Phase] = [rule for rule in custom if isinstance(rule, Rewrite)]
    custom = [rule for rule in custom if not isinstance(rule, Rewrite)]
    # A user's rule is written for the workload's own stages, which a built-in rewrite would take away.
    if not custom:
        on_cpu = [block_attention, *[choose_winograd] * may_fail]
        rewrites += [choose_col2im, *(on_cpu if target.kind == "cpu" else [attend_in_two_passes])]
    is_replaced = any(isinstance(rule, CrossThreadReduction) for rule in custom)

    def schedule_stage(schedule: Schedule, stage: str, choose: Chooser) -> Schedule | Then:
        nest, rewritten = schedule.nests[stage], schedule.rewritten.stages
        if rewritten and not custom and target.kind == "cpu":  # Blocked attention has placed its stages, and no more.
            if nest.host is not None:
                return Then(schedule, tile_for_cpu)
            if any(loop.attached for loop in nest.loops):
                return schedule
        for rule in custom:
            made = len(choose.made)
            changed = rule(schedule, stage, choose)
            for decision in choose.made[made:]:
                check_custom(decision)
            if changed is not schedule:
                if not isinstance(changed, Schedule):
                    raise Error(f"the rule {rule} returned {changed!r}; return the schedule, changed or not")
                return changed
        # A consumer's rule attached this stage, and has scheduled its loops.
        if schedule.nests[stage].host is not None:
            return schedule
        if target.kind == "cuda":
            schedule = tile_for_tensor_cores(schedule, stage, choose)
            return tile_for_cuda(schedule if is_replaced else _CROSS_THREAD(schedule, stage, choose), stage, choose)
        return Then(choose_location(schedule, stage, choose), tile_for_cpu)

    common: list[Phase] = [*rewrites, inline_elementwise, fuse_epilogue, factor_reduction, schedule_stage]
    # On a GPU, elementwise stages are bound last, because a reduction attached to one decides its threads.
    return (
        [*common, mark_for_cpu]
        if target.kind == "cpu"
        else [*common, inline_into_readers, tile_transposition, bind_points]
    )
