"""A real Ray cluster of several nodes on loopback. Run as a script, this is the process that manages one."""

import ctypes
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

_NEW_NETWORK, _NEW_MOUNTS, _ADOPT_ORPHANS = 0x40000000, 0x20000, 36
_SET_FLAGS, _UP = 0x8914, 0x1


class RayCluster:
    """`address` is Ray's own, `url` the dashboard's, and `nodes` the living ones' ids, head first."""

    def __init__(self, manager, environment):
        self._manager, self.environment = manager, environment
        """All that a process needs to use the cluster."""
        self.nodes, self.address, self.url = [], None, None

    def add_node(self, cpus=2, gpus=0, resources=None, own_disk=None, **options):
        """Returns its id. It finds the folder `own_disk` empty, if `can_mount()`. `options` are Ray's."""
        options |= {"num_cpus": cpus, "num_gpus": gpus, "resources": resources or {}}
        found = self._request(add=options, own_disk=own_disk and str(own_disk))
        if not self.nodes:
            self.address, self.url = found["address"], found["url"] and f"http://{found['url']}"
            self.environment["RAY_ADDRESS"] = self.address
            self.environment |= {"RAY_API_SERVER_ADDRESS": self.url} if self.url else {}
        self.nodes.append(found["id"])
        return found["id"]

    def kill_node(self, node):
        """As if its power failed: the node's processes and all that they started die at once."""
        self._request(kill=node)
        self.nodes.remove(node)

    def command_lines(self, *nodes):
        """Those of the nodes' processes, Ray's own among them, but for any that end meanwhile."""
        lines = []
        for pid in (pid for node in nodes for pid in self._request(processes=node)):
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(psutil.Process(pid).cmdline()))
        return lines

    def start(self, *arguments, env=None, **options):
        """A `sapwood` command, with its output piped."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "sapwood", *map(str, arguments)]
        return subprocess.Popen(command, env={**self.environment, **(env or {})}, **{**pipes, **options})

    def sapwood(self, *arguments, input="", timeout=240, **options):
        with self.start(*arguments, stdin=subprocess.PIPE, **options) as process:
            try:
                out, err = process.communicate(input, timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def _request(self, **request):
        print(json.dumps(request), file=self._manager.stdin, flush=True)
        return json.loads(self._manager.stdout.readline() or pytest.fail("The cluster's manager has died."))


@contextmanager
def ray_cluster(*nodes, dashboard=False, env=None):
    """Each of `nodes` has the arguments of `add_node`. Jobs need the `dashboard`; `env` is every node's."""
    # Sockets lie in RAY_TMPDIR, and their paths are limited to about a hundred bytes.
    with only_loopback(), tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        # Without this file the dashboard asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
        environment = {
            "HF_HOME": str(cache / "huggingface"),
            **{key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "XDG_"))},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-P", __file__]
        with subprocess.Popen(command, env=environment, cwd=home, start_new_session=True, **pipes) as manager:
            cluster = RayCluster(manager, dict(environment))
            head, *others = nodes or ({}, {})
            cluster.add_node(**head, **_head_options(dashboard))
            for node in others:
                cluster.add_node(**node)
            yield cluster


def _head_options(dashboard):
    # By default a lost node is missed only after a minute.
    health = {"initial_delay_ms": 0, "period_ms": 500, "timeout_ms": 10_000, "failure_threshold": 4}
    return {
        "include_dashboard": dashboard,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": free_port(),
        "dashboard_agent_listen_port": free_port(),
        "_system_config": {f"health_check_{key}": value for key, value in health.items()},
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def only_loopback():
    """Where it may, puts this thread and all that it starts in a network that has nothing but loopback.

    So a server that a cluster is to reach must be started after the cluster.
    """
    if sys.platform != "linux" or [name for _, name in socket.if_nameindex()] == ["lo"]:
        yield
        return
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(_NEW_NETWORK):
            yield
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
            yield
        finally:
            libc.setns(before.fileno(), _NEW_NETWORK)


def can_mount():
    command = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True).returncode


def _start_node(cluster, options, own_disk):
    """In a thread of its own, as that is what has mounts, and what the node's processes take them from."""
    if own_disk and can_mount():
        assert not ctypes.CDLL(None).unshare(_NEW_MOUNTS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "none", own_disk], check=True)
    return cluster.add_node(node_ip_address="127.0.0.1", **options)


def _kill(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


def _processes(node):
    found = []
    for started in node.all_processes.values():
        for child in started:
            with suppress(psutil.Error):
                found += [process := psutil.Process(child.process.pid), *process.children(recursive=True)]
    return found


def _manage():
    """Serve the requests on stdin. When that closes, however the tests ended, so does the cluster."""
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    from ray import cluster_utils

    cluster, nodes, threads = cluster_utils.Cluster(shutdown_at_exit=False), {}, []
    try:
        for request in map(json.loads, requests):
            if "add" in request:
                threads.append(ThreadPoolExecutor(1))  # kept, since a node dies with the thread that made it
                node = threads[-1].submit(_start_node, cluster, request["add"], request["own_disk"]).result()
                nodes[node.node_id] = node
                response = {"id": node.node_id, "address": cluster.address, "url": cluster.webui_url}
            elif "kill" in request:
                response = _kill(_processes(nodes.pop(request["kill"])))
            else:
                response = [process.pid for process in _processes(nodes[request["processes"]])]
            print(json.dumps(response), file=responses, flush=True)
    finally:
        while left := psutil.Process().children(recursive=True):
            _kill(left)
            psutil.wait_procs(left, timeout=1)


if __name__ == "__main__":
    _manage()
