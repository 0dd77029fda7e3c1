"""A Ray cluster on loopback, in a process of its own. Each of its two nodes has room for one replica."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

ABSENT_GPUS = ("90", "91")  # They are shared out like real ones, and an engine that is given one runs on the CPU.
# Every process of the cluster needs these, and so does a server that joins it.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too. Ray otherwise finds its address by a route to 8.8.8.8.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",  # Or Ray leaves a token in the home folder.
}


class LoopbackRay:
    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def replace_second_node(self):
        print(file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "lost\n"


@contextmanager
def loopback_ray():
    # Not under pytest's folder, which is too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | ENVIRONMENT | {"RAY_TMPDIR": folder, "PYTHONPATH": paths}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-P", __file__], env=environment, text=True, **pipes) as process:
            yield LoopbackRay(process)


def _run_until_input_ends():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # With its dashboard and reports both off, Ray still starts this process, which asks the metadata addresses of three
    # clouds where it is. The only other such question is asked on a node with TPUs.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *args, **options: None
    # Ray gives up on a silent node after a second or so, where it would take half a minute.
    patience = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 3}
    cluster = Cluster(enable_token_auth=False)

    def add_node(gpu, **options):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        resources = {"num_cpus": 1, "num_gpus": 1, "resources": {"TPU": 0}}
        return cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **resources, **options)

    add_node(ABSENT_GPUS[0], no_monitor=True, _system_config=patience)
    second = add_node(ABSENT_GPUS[1])
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
        print("lost", flush=True)
        second = add_node(ABSENT_GPUS[1], wait=False)
    for each in cluster.list_all_nodes():
        each.kill_all_processes(check_alive=False)


if __name__ == "__main__":
    _run_until_input_ends()
