"""A real Ray cluster on this machine, with one core for each node.

Left alone, Ray looks up its own address, reports usage and asks cloud metadata services. So this runs only in a
network namespace that has nothing but loopback, and a process namespace that ends with its first process.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile

_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A lost node is noticed in about a second, and not in the default half a minute.
_HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 3}


def can_isolate():
    tools = shutil.which("unshare") and shutil.which("ip")
    return tools and not subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode


def run_isolated(module, **options):
    command = [*_ISOLATED, "sh", "-c", 'ip link set lo up && "$@"', "-", sys.executable, "-m", module]
    with tempfile.TemporaryDirectory() as own:  # Ray keeps a token in the home folder.
        return subprocess.run(command, env=os.environ | _SETTINGS | {"HOME": own, "RAY_TMPDIR": own}, **options)


@contextlib.contextmanager
def cluster_of(count):
    from ray.cluster_utils import Cluster

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start it through run_isolated"
    cores, nodes, cluster = sorted(os.sched_getaffinity(0)), [], Cluster()
    for n in range(count):
        os.sched_setaffinity(0, [cores[n % len(cores)]])
        head = {} if n else {"include_dashboard": False, "_system_config": _HEALTH}
        nodes.append(cluster.add_node(num_cpus=1, object_store_memory=80 << 20, node_ip_address="127.0.0.1", **head))
    os.sched_setaffinity(0, cores)
    try:
        yield cluster, nodes
    finally:
        cluster.shutdown()
