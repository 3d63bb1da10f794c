"""Which builder and runner a search uses: this process's own, or a cluster's."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence

from rlsched import targets
from rlsched.errors import Error
from rlsched.lower import Pass
from rlsched.measure.batches import Setup
from rlsched.measure.builder import Builder
from rlsched.measure.cores import Cores
from rlsched.measure.runner import Runner
from rlsched.targets import Target

_LOCAL: dict[int, tuple[Builder, Runner]] = {}
_REMOTE = contextvars.ContextVar[tuple[Builder, Runner] | None]("workers", default=None)


def shared_workers() -> tuple[Builder, Runner]:
    """The default builder and runner, whose workers live from one search to the next."""
    return _REMOTE.get() or _LOCAL.setdefault(os.getpid(), (Builder(), Runner()))


def check_workers(builder: Builder | None, runner: Runner | None) -> None:
    for given, kind in ((builder, Builder), (runner, Runner)):
        if given is not None and not isinstance(given, kind):
            raise Error(f"{given!r} is not a {kind.__name__.lower()}; give an rlsched.{kind.__name__}(...)")


@contextlib.contextmanager
def working_on(
    address: str | None,
    builder: Builder | None = None,
    runner: Runner | None = None,
    passes: Sequence[tuple[int, Pass]] = (),
) -> Iterator[tuple[Callable[[str | Target], Target], Cores]]:
    """Make the Ray cluster at `address`, if any, the default meanwhile.

    Gives the function that resolves targets, and the cores for training, which build with `passes`.
    """
    check_workers(builder, runner)
    if address is None:
        builder, runner = builder or shared_workers()[0], runner or shared_workers()[1]
        with contextlib.closing(Cores(Setup.of(builder, runner, passes), builder.workers)) as cores:
            yield targets.resolve, cores
        return
    if not isinstance(address, str) or not address.strip():
        raise Error(f'ray={address!r} is not an address; give "HOST:PORT", or "auto" on a node of the cluster')
    from rlsched.measure.cluster import connected  # Ray is an extra.

    with connected(address.strip(), builder, runner, passes) as cluster:
        token = _REMOTE.set((cluster.builder, cluster.runner))
        try:
            yield cluster.resolve, cluster.cores
        finally:
            _REMOTE.reset(token)
