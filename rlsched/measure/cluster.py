"""Building and timing on a Ray cluster. Each node is reserved whole, so nothing else runs beside a timing."""

import collections
import contextlib
import itertools
import logging
import math
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rlsched import targets
from rlsched.backends.artifact import CODEGEN_VERSIONS, Artifact
from rlsched.errors import Error
from rlsched.ir.workload import Workload
from rlsched.lower import Pass
from rlsched.measure.batches import Setup
from rlsched.measure.builder import Builder, Constants
from rlsched.measure.cores import Cores, Job, Request
from rlsched.measure.node import NodeService
from rlsched.measure.pool import Failure, work_until
from rlsched.measure.records import Record
from rlsched.measure.runner import Runner
from rlsched.schedule import Schedule
from rlsched.targets import Target

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as missing:
    raise Error("a cluster needs Ray; run pip install 'rlsched[ray]' here and on each node") from missing

_START_SECONDS = 60
_LOST = (ray.exceptions.RayActorError, ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError)
_PICKLING = threading.Lock()


def _with_users_code(*things: Any) -> bytes:
    """Pickle the arguments, with modules that are not installed pickled by value, since the nodes lack them."""
    if not any(map(callable, _leaves(things))):
        return cloudpickle.dumps(things)
    installed = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), sys.base_prefix)
    with _PICKLING, contextlib.ExitStack() as stack:
        known = {"__main__", "rlsched", *cloudpickle.list_registry_pickle_by_value()}
        for name, module in list(sys.modules.items()):
            path = str(getattr(module, "__dict__", {}).get("__file__"))
            is_own = path.endswith(".py") and not path.startswith(installed) and "-packages/" not in path
            if is_own and module.__name__ == name and known.isdisjoint([name, name.partition(".")[0]]):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(things)


def _leaves(thing: Any) -> Iterator[Any]:
    if isinstance(thing, tuple | list | dict) and not isinstance(thing, Record):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _leaves(part)
    else:
        yield thing


@dataclass(eq=False)
class _Actor:
    """The coordinator's record of one node service. One with no `workers` only times kernels, on a GPU."""

    handle: Any
    workers: int
    processes: int  # of its `Cores`
    may_time: bool = True
    is_busy: bool = False
    devices: dict[str, Target | None] = field(default_factory=dict)


class Cluster:
    """A Ray cluster whose `builder`, `runner` and `cores` replace the local ones, with the same timeouts and hooks."""

    def __init__(
        self,
        builder: Builder | None,
        runner: Runner | None,
        service: type[NodeService] = NodeService,
        passes: Sequence[tuple[int, Pass]] = (),
    ) -> None:
        builder, runner = builder or Builder(), runner or Runner()
        building = dict(zip(("timeout", "build", "export"), (builder.timeout, *builder.hooks), strict=True))
        names = ("timeout", "flush_cache", "allocate", "evaluate", "cleanup")
        running = dict(zip(names, (runner.timeout, runner.flush_cache, *runner.hooks), strict=True))
        options = _with_users_code(building, running, Setup.of(builder, runner, passes))
        self.actors, self._free = _reserve(service, options), threading.Condition()
        self.threads = ThreadPoolExecutor(len(self.actors))
        self.builder, self.runner = _Builder(self, building), _Runner(self, running)
        self.cores = _Cores(self)

    def resolve(self, name: str | Target) -> Target:
        """This machine's hardware if a node has it too, and else the commonest in the cluster."""
        if isinstance(name, Target):
            return name
        if name.strip().lower() == "auto":
            name = "cpu" if all(actor.workers for actor in self.actors) else "cuda"
        found = collections.Counter(own for actor in list(self.actors) if (own := self._device(actor, name)))
        if not found:
            targets.resolve(name)  # It explains a mistyped name.
            raise Error(f"no node of the cluster can run {name}; choose another target")
        with contextlib.suppress(Error):
            if (here := targets.resolve(name)) in found:
                return here
        return found.most_common(1)[0][0]

    def _device(self, actor: _Actor, name: str) -> Target | None:
        if actor.may_time and name not in actor.devices:
            with contextlib.suppress(*_LOST):
                actor.devices[name] = ray.get(actor.handle.resolve.remote(name))
        device = actor.devices.get(name)
        # A GPU's service never times CPU kernels: it shares its node's cores with the service that builds.
        return device if device and (device.kind == "cpu") == bool(actor.workers) else None

    def timers(self, target: Target) -> list[_Actor]:
        return [actor for actor in list(self.actors) if self._device(actor, str(target)) == target]

    def ask(self, actors: Sequence[_Actor], tool: str, method: str, *arguments: Any) -> Any:
        """Call a method on whichever of `actors` is free first, and retry on another if its node is lost."""
        request = _with_users_code(*arguments)
        while True:
            with self._free:
                while not (actor := next((s for s in actors if s in self.actors and not s.is_busy), None)):
                    if not any(own in self.actors for own in actors):
                        raise Error(f"no node is left for the {tool}; finished trials are stored, so run it again")
                    self._free.wait()
                actor.is_busy = True
            try:
                if isinstance(answer := ray.get(actor.handle.call.remote(tool, method, request)), Error):
                    raise answer
                return answer
            except _LOST:
                self.actors.remove(actor)
                ray.kill(actor.handle)  # The actor may be alive and merely unreachable.
            except ray.exceptions.RayTaskError as error:
                raise Error(f"a node failed with {error.cause!r}; install there what your hooks import") from error
            finally:
                with self._free:
                    actor.is_busy = False
                    self._free.notify_all()

    def close(self) -> None:
        for actor in list(self.actors):
            ray.kill(actor.handle)
        self.threads.shutdown(cancel_futures=True)


def _reserve(service: type[NodeService], options: bytes) -> list[_Actor]:
    """Start services on each node: one with all its CPUs, and one for each GPU. Nodes in use are left out."""
    actors = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for own_cpus, own_gpus, number in [(cpus, 0, 0)] * bool(cpus) + [(0, 1, n) for n in range(gpus)]:
            remote = ray.remote(service).options(num_cpus=own_cpus, num_gpus=own_gpus, scheduling_strategy=pinned)
            processes = max(1, own_cpus or cpus // gpus)
            actors.append(_Actor(remote.remote(options, processes, number), own_cpus, processes))
    greetings = [actor.handle.start.remote() for actor in actors]
    ray.wait(greetings, num_returns=len(greetings), timeout=_START_SECONDS)
    ready, claimed, cause = [], collections.defaultdict[str, set[int]](set), "it has no CPUs"
    for actor, greeting in zip(actors, greetings, strict=True):
        try:
            version, machine, cores = ray.get(greeting, timeout=0.1)
            if version != CODEGEN_VERSIONS:
                raise Error("a node has another version of rlsched")
        except (Error, ray.exceptions.RayError) as error:
            is_taken = isinstance(error, ray.exceptions.GetTimeoutError)
            cause = "other jobs hold its CPUs" if is_taken else str(error).strip().splitlines()[-1]
            print(f"rlsched leaves out a node of the cluster: {cause}", file=sys.stderr)
            ray.kill(actor.handle)
            continue
        if actor.workers:  # Two nodes may be on one machine's cores.
            actor.may_time = claimed[machine].isdisjoint(cores)
            claimed[machine] |= cores
        ready.append(actor)
    if not any(actor.workers for actor in ready):
        for actor in ready:
            ray.kill(actor.handle)
        raise Error(f"no node of the cluster can build ({cause}); each needs this version of rlsched, and free CPUs")
    return ready


class _Builder(Builder):
    def __init__(self, cluster: Cluster, options: dict[str, Any]) -> None:
        self._cluster, self._actors = cluster, [actor for actor in cluster.actors if actor.workers]
        super().__init__(workers=sum(actor.workers for actor in self._actors), **options)

    def warm_up(self, count: int) -> None:
        pass

    def build(
        self,
        schedules: Sequence[Schedule],
        target: Target,
        passes: Sequence[tuple[int, Pass]] = (),
        constants: Constants | None = None,
    ) -> list[Artifact | Failure]:
        def part(start: int) -> list[Artifact | Failure]:
            own, sent = list(schedules[start : start + size]), constants if self.hooks[0] else None
            return self._cluster.ask(self._actors, "builder", "build", own, target, passes, sent)

        size = max(1, min(math.ceil(len(schedules) / len(self._actors)), max(actor.workers for actor in self._actors)))
        parts = [self._cluster.threads.submit(part, start) for start in range(0, len(schedules), size)]
        work_until(lambda: all(own.done() for own in parts))
        return [built for own in parts for built in own.result()]


class _Runner(Runner):
    def __init__(self, cluster: Cluster, options: dict[str, Any]) -> None:
        super().__init__(**options)
        self._cluster, self._expected = cluster, dict[str, Future[Any]]()

    def warm_up(self, target: Target) -> Any:
        pass

    def prepare(self, workload: Workload, target: Target) -> Any:
        pass

    def await_reference(self, workload: Workload, target: Target, seconds: float) -> bool:
        return self._on_a_node("await_reference", target, workload, target, seconds)

    def expect(self, artifacts: Sequence[Artifact], workload: Workload, target: Target, cutoff: float) -> None:
        # Cancel or finish the timings that were started and never collected, before the cores are used for anything
        # else.
        wait([future for future in self._expected.values() if not future.cancel()])
        timers, submit = self._cluster.timers(target), self._cluster.threads.submit
        self._expected = {
            digest: submit(self._cluster.ask, timers, "runner", "run", artifact, workload, target, cutoff)
            for digest, artifact in {artifact.digest: artifact for artifact in artifacts}.items()
        }

    def run(self, artifact: Artifact, workload: Workload, target: Target, cutoff: float = math.inf) -> float | Failure:
        if future := self._expected.pop(artifact.digest, None):
            return future.result()
        return self._on_a_node("run", target, artifact, workload, target, cutoff)

    def check(self, artifact: Artifact, workload: Workload, target: Target) -> Failure | None:
        return self._on_a_node("check", target, artifact, workload, target)

    def compare(
        self,
        artifacts: Sequence[Artifact],
        workload: Workload,
        target: Target,
        brief: bool = False,
        seconds: float = math.inf,
    ) -> list[float] | Failure:
        return self._on_a_node("compare", target, artifacts, workload, target, brief, seconds)

    def _on_a_node(self, method: str, target: Target, *arguments: Any) -> Any:
        return self._cluster.ask(self._cluster.timers(target), "runner", method, *arguments)


class _Cores(Cores):
    """A node gets a few requests for each of its workers at a time, and shares them out itself."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.workers = cluster, sum(actor.workers for actor in cluster.actors)

    def warm_up(self) -> None:
        pass

    def map(
        self, job: Job[Request], requests: Iterable[Request], target: Target | None = None
    ) -> Iterator[tuple[Request, Any]]:
        cluster, waiting = self._cluster, iter(requests)
        actors = cluster.timers(target) if target else [actor for actor in cluster.actors if actor.workers]
        size, running = 2 * max([1, *(actor.processes for actor in actors)]), dict[Future[Any], list[Request]]()
        while True:
            while len(running) < max(1, len(actors)) and (part := list(itertools.islice(waiting, size))):
                running[cluster.threads.submit(cluster.ask, actors, "cores", "run_all", job, part, target)] = part
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield from zip(running.pop(future), future.result(), strict=True)

    def close(self) -> None:
        pass


@contextlib.contextmanager
def connected(
    address: str, builder: Builder | None = None, runner: Runner | None = None, passes: Sequence[tuple[int, Pass]] = ()
) -> Iterator[Cluster]:
    """A connection to Ray that the caller already has is used, and left open."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError, RuntimeError) as error:
                raise Error(
                    f"cannot reach a Ray cluster at {address!r} ({error}); start one, or leave out ray"
                ) from error
            stack.callback(ray.shutdown)
        yield stack.enter_context(contextlib.closing(Cluster(builder, runner, passes=passes)))
