import contextlib
import copy
import dataclasses
import itertools
import json
import math
import os
import pickle
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rlsched
from rlsched import backends, targets
from rlsched.cost.analysis import Analysis
from rlsched.envs.schedule_env import FAILURE_PENALTY
from rlsched.lower import lower
from rlsched.lower.program import Allocate, Store, walk
from rlsched.schedule import replay
from rlsched.schedule.trace import PRIMITIVES
from rlsched.space import Space
from rlsched.space.free import offers
from rlsched.space.postprocs import postprocess
from rlsched.space.postprocs.verify import scratch_bytes
from rlsched.workloads.specs import parse_spec

ID = "rlsched.envs:rlsched/Schedule-v0"
MATMUL = "matmul:m=37,n=70,k=150"
SPECS = [
    MATMUL,
    "linear_relu:m=20,n=50,k=130",
    "row_sum:m=9,n=1009",
    "softmax:m=3,n=1009",
    "conv2d:n=1,h=7,w=18,ci=4,co=18,kernel=3,padding=1",
    "quantized_linear:m=13,n=20,k=64,bits=4,group=16,dynamic=1,dtype=bfloat16",
]
# Limits so tight that many moves are masked.
TIGHT = dataclasses.replace(targets.resolve("cpu"), max_scratch_bytes=6000, max_unrolled=40)


def make(workloads=(MATMUL,), target="cpu", reward="model", **options):
    return gymnasium.make(ID, workloads=workloads, target=target, reward=reward, **options)


def legal_action(env, random):
    legal = np.flatnonzero(env.action_masks())
    return random.choice(legal[1:]) if len(legal) > 1 else 0


def play(env, seed):
    """Yields each step's result, for an episode that never stops early."""
    random, done = np.random.default_rng(seed), False
    env.reset(seed=seed)
    while not done:
        yield (result := env.step(legal_action(env, random)))
        done = result[2] or result[3]


@pytest.mark.parametrize(
    "options",
    [{"reward": "measured"}, {}, {"mode": "free"}, {"target": "cuda:sm_90"}, {"target": "cuda:sm_90", "mode": "free"}],
    ids=str,
)
def test_check_env_passes_without_a_warning(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(["matmul:m=16,n=32,k=8"], render_mode="ansi", **options).unwrapped)


def test_maskable_ppo_trains_on_measurements_with_no_wrapper():
    from sb3_contrib import MaskablePPO

    env = gymnasium.make(ID, workloads=["row_sum:m=8,n=200"], target="cpu")
    agent = MaskablePPO("MultiInputPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0)
    before = agent.policy.parameters_to_vector()
    assert not np.array_equal(agent.learn(32).policy.parameters_to_vector(), before)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("target", [TIGHT, targets.resolve("cuda:sm_75")], ids=["cpu", "cuda"])
def test_the_mask_is_what_postprocessing_from_scratch_says(spec, target):
    env, workload = make([spec], target, max_changes=1), parse_spec(spec)
    for *_, info in play(env, 0):
        for action, move in enumerate(env.moves):
            # Neither the resumed rules nor any cache: a new space, and the trace through JSON.
            unfinished = Space(workload, target, is_plain=True).complete(move.result.choices).unfinished
            try:
                finished, reason = postprocess(replay(workload, json.loads(json.dumps(unfinished.trace))), target), None
            except rlsched.ScheduleError as error:
                finished, reason = None, str(error)
            assert (bool(info["action_mask"][action]), env.why_masked(action)) == (reason is None, reason)
            assert reason or finished == move.result.schedule
        assert info["action_mask"][0] and not info["action_mask"][len(env.moves) :].any()


def test_each_limit_masks_moves_and_what_is_offered_lowers_within_it():
    env, reasons = make([MATMUL], TIGHT, max_changes=2), set()
    for seed in range(6):
        for _ in play(env, seed):
            reasons.update(env.why_masked(action) or "" for action in range(len(env.moves)))
        statements = [s for body in lower(env.schedule, TIGHT).kernels for s in walk(body)]
        scratch = {s.buffer for s in statements if isinstance(s, Allocate) and s.buffer.scope == "local"}
        counted = sum(scratch_bytes(env.schedule, root) for root in env.schedule.roots())
        assert sum(buffer.nbytes for buffer in scratch) == counted <= TIGHT.max_scratch_bytes
        assert all(s.lane.extent <= TIGHT.lanes for s in statements if isinstance(s, Store) and s.lane is not None)
    assert any("scratch" in reason for reason in reasons)
    assert any("unrolled" in reason for reason in reasons)


def test_a_masked_move_changes_nothing_and_counts_toward_truncation():
    env = make(render_mode="ansi")
    first, _ = env.reset(seed=0)
    text, outcomes = env.render(), [env.step(40) for _ in range(32)]
    assert [truncated for *_, truncated, _ in outcomes] == [False] * 31 + [True]
    assert all(reward == 0 and not done for _, reward, done, _, _ in outcomes)
    assert all(np.array_equal(first[name], outcomes[-1][0][name]) for name in first)
    assert env.render() == text and "in vector(" in text


def test_the_return_is_the_log_speed_up():
    def seconds(schedule):
        return 1.0 + len(str(schedule)) % 17

    env = make(reward=seconds)
    env.reset(seed=3)
    first = seconds(env.schedule)
    rewards = [reward for _, reward, *_ in play(env, 3)]
    assert sum(rewards) == pytest.approx(math.log(first / seconds(env.schedule)))
    assert any(rewards) and not any(rewards[:5])


def test_every_mutator_is_a_kind_of_move():
    env = make(["matmul:m=300,n=300,k=300"], dataclasses.replace(targets.resolve("cpu"), threads=4))
    env.reset(seed=0)
    while env.moves[1].kind == "decide":
        env.step(1)
    kinds = {move.kind for move in env.unwrapped._state.moves()}
    assert kinds >= {"stop", "tile size", "location", "unroll", "parallel", "vector axis", "prefetch"}


@pytest.mark.parametrize("target", ["cpu:avx2", "cuda:sm_90"])
def test_stopping_at_once_earns_nothing_and_gives_a_slow_kernel(target):
    env = make(["matmul:m=300,n=300,k=300"], target)
    env.reset(seed=0)
    assert env.step(0)[1:3] == (0, True)
    usual = Space(env.schedule.workload, env.target).default.schedule
    assert Analysis(env.schedule, env.target).log_seconds > Analysis(usual, env.target).log_seconds + 1


def test_no_observation_depends_on_the_reward_or_asks_the_formula(monkeypatch):
    monkeypatch.setattr(Analysis, "seconds", None)
    one, other = (play(make(reward=lambda own, n=n: 1 + len(str(own)) % n), 0) for n in (7, 11))
    steps = list(zip(one, other, strict=True))
    assert all(np.array_equal(a[0][name], b[0][name]) for a, b in steps for name in a[0])
    assert any(a[1] != b[1] for a, b in steps)


def test_an_episodes_candidate_is_what_a_strategy_proposes():
    class Plays:
        def propose(self, start, session, count, random):
            self.env = make([session.workload], session.target)
            list(play(self.env, 0))
            return [self.env.candidate]

    kernel = rlsched.tune(MATMUL, target="cpu", trials=1, strategy=(agent := Plays()))
    assert (kernel.schedule, kernel.report["moves"]) == (agent.env.schedule, agent.env.candidate.choices)


def test_a_measured_failure_earns_the_penalty_and_only_measurements_are_called_latency():
    workload, target = parse_spec("row_sum:m=8,n=300"), targets.resolve("cpu")
    default = Space(workload, target, is_plain=True).default.schedule.trace

    def only_the_default(schedule, target, constants):
        assert schedule.trace == default
        return backends.build(schedule, target)

    env = make([workload], reward="measured", builder=rlsched.Builder(build=only_the_default), max_changes=0)
    env.reset(seed=0)
    _, reward, done, _, info = env.step(0)
    assert (reward, done) == (0, True) and 0 < info["latency"] < 1
    *_, (_, reward, _, _, info) = play(env, 0)
    assert (reward, info["failure"]) == (FAILURE_PENALTY, "build error") and "latency" not in info
    assert not any("latency" in info for *_, info in play(make(), 0))


def test_no_move_is_lost_when_the_table_overflows():
    env = make([SPECS[-1]], mode="free")
    observation, _ = env.reset(seed=0)
    seen = []
    while str(env.moves[1]) not in seen:
        assert env.action_masks()[-1] and observation["moves"][-1].any() and env.moves[0].kind == "stop"
        seen += map(str, env.moves[1:])
        observation, reward, done, truncated, _ = env.step(47)
        assert (reward, done, truncated) == (0, False, False)
    assert seen == [str(move) for move in env.unwrapped._state.moves()[1:]]
    assert len(seen) > 48


def test_only_the_page_in_view_is_completed():
    finished = []
    env = make([SPECS[-1]], mode="free", postprocessors=[lambda schedule, target: finished.append(1) or schedule])
    finished.clear()
    env.step(47)
    assert len(finished) <= 48 < len(env.unwrapped._state.moves())


def test_turning_pages_is_free_until_all_have_been_seen():
    env = make([SPECS[-1]], mode="free")
    env.reset(seed=0)
    pages = math.ceil((len(env.unwrapped._state.moves()) - 1) / 46)
    assert [env.step(47)[3] for _ in range(pages + 31)] == [False] * (pages + 30) + [True]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_free_mode_offers_every_primitive(target):
    moves = make(["linear_relu:m=20,n=50,k=4,dtype=bfloat16"], target, mode="free").unwrapped._state.moves()
    offered = {move.subject.step[0] for move in moves[1:] if move.is_legal}
    # A GPU's annotations belong to loops that hold other stages. tensorize and swizzle wait for their tiles.
    absent = ["bind"] if target == "cpu" else ["parallel", "annotate"]
    # A rewrite waits for its operator, and the two primitives that take a whole trace are no moves.
    assert set(PRIMITIVES) - offered <= {"tensorize", "swizzle", "rewrite", "fall_back", "split_range", *absent}


def test_free_mode_offers_to_swizzle_a_shared_tile():
    spec = "linear:m=1024,n=1024,k=1024,dtype=bfloat16"
    workload, trace = parse_spec(spec), rlsched.tune(spec, target="cuda:sm_90", trials=0).schedule.trace
    at = [step[0] for step in trace].index("swizzle")
    before, after = (replay(workload, trace[:end]) for end in (at, at + 1))
    target = targets.resolve("cuda:sm_90")
    assert trace[at] in [offer.step for offer in offers(before, target)]
    assert trace[at] not in [offer.step for offer in offers(after, target)]


@pytest.mark.parametrize("spec", SPECS[1:4])
def test_free_mode_leaves_out_no_legal_placement_or_decomposition(spec):
    env, workload = make([spec], TIGHT, mode="free", max_changes=4), parse_spec(spec)
    for _ in play(env, 2):
        state = env.unwrapped._state
        schedule, accepted = state.candidate.unfinished, set()
        loops = [(name, loop.name) for name, nest in schedule.nests.items() for loop in nest.loops]
        tried = [("decompose_reduction", *loop) for loop in loops]
        for stage, loop in itertools.product(schedule.nests, loops):
            tried += [("reverse_compute_at", stage, *loop), ("compute_at", stage, *loop, "local")]
        for step in tried:
            with contextlib.suppress(rlsched.ScheduleError):
                postprocess(replay(workload, [*schedule.trace, step]), TIGHT)
                accepted.add(step)
        assert accepted == {m.subject.step for m in state.moves()[1:] if m.is_legal and m.subject.step in tried}


def test_a_bad_action_or_reward_is_explained():
    env = make(reward=lambda schedule: 0)
    env.reset(seed=0)
    assert env.why_masked(-1) == env.why_masked(99) == "no move has this number here"
    with pytest.raises(rlsched.Error, match="not an action"):
        env.step(env.moves[1])
    with pytest.raises(rlsched.Error, match="returned 0; return the schedule's seconds"):
        env.step(0)


def reversed_copy():
    g = rlsched.Graph()
    x = g.input((5, 19))
    return g.workload(g.compute((5, 19), lambda i, j: x[4 - i, 18 - j]))


def row_max():
    g = rlsched.Graph()
    x = g.input((1, 37))
    return g.workload(g.reduce("max", (1,), (37,), lambda i, k: x[i, k]))


@pytest.mark.parametrize("mode", ["guided", "free"])
@pytest.mark.parametrize(
    "workload", [row_max(), reversed_copy(), "max_pool2d:n=1,h=9,w=9,c=3,kernel=3,stride=2", MATMUL]
)
def test_every_offered_move_gives_a_right_kernel(workload, mode):
    env = make([workload], reward="measured", mode=mode, max_changes=6 if mode == "free" else 1)
    infos = [info for *_, info in play(env, 1)]
    assert any("latency" in info for info in infos)
    assert not any("failure" in info for info in infos)


_REPLAY = """
import gymnasium, hashlib, json, sys
env = gymnasium.make(sys.argv[1], workloads=[sys.argv[2]], target="cpu", reward="model", mode=sys.argv[3])
env.reset(seed=0)
steps = [env.step(action) for action in json.loads(sys.argv[4])]
arrays = [*steps[-1][0].values(), steps[-1][4]["action_mask"]]
print(hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest(), [s[1] for s in steps], env.schedule)
"""


@pytest.mark.parametrize("mode", ["guided", "free"])
def test_a_state_can_be_copied_and_replayed(mode):
    env, random, actions = make([SPECS[1]], mode=mode), np.random.default_rng(0), []
    env.reset(seed=0)
    for _ in range(3):
        actions.append(int(legal_action(env, random)))
        env.step(actions[-1])
    before, action = env.schedule, int(legal_action(env, random))
    copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    results = [twin.step(action) for twin in copies]
    assert env.schedule is before
    observation, reward, *_ = env.step(action)
    for twin, (other, other_reward, *_) in zip(copies, results, strict=True):
        assert (twin.schedule, other_reward) == (env.schedule, reward)
        assert all(np.array_equal(observation[name], other[name]) for name in observation)

    command = [sys.executable, "-c", _REPLAY, ID, SPECS[1], mode, json.dumps([*actions, action])]
    first, second = (subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": s}, text=True) for s in "12")
    assert first == second and str(env.schedule) in first


@pytest.mark.parametrize("how", ["sync", "async"])
@pytest.mark.parametrize("mode", ["guided", "free"])
def test_vector_environments_measure(how, mode):
    options = {"workloads": ["row_sum:m=4,n=100"], "target": "cpu", "mode": mode}
    envs = gymnasium.make_vec(ID, 2, vectorization_mode=how, **options)
    try:
        _, info = envs.reset(seed=0)
        assert info["action_mask"].shape == (2, 48)
        envs.step(np.array([1, 1]))
        *_, done, _, info = envs.step(np.array([0, 1]))
        assert done.tolist() == [True, False]
        assert (info["latency"][info["_latency"]] > 0).all()
    finally:
        envs.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workloads": []}, "at least one"),
        ({"workloads": ["matmull:m=1,n=1,k=1"]}, "did you mean 'matmul'"),
        ({"mode": "fre"}, "did you mean 'free'"),
        ({"reward": "modle"}, "did you mean 'model'"),
        ({"target": "cuda:sm_90", "reward": "measured"}, "not a device of this machine"),
        ({"rules": print}, r"rules=\[function\]"),
        ({"passes": [(-1, print)]}, "phase"),
        ({"passes": print}, "not a list"),
        ({"workloads": math.exp}, r"trace\(fn, inputs\).workload"),
        ({"max_changes": -1}, "0 or more"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(rlsched.Error, match=message):
        make(**options)
