"""Starts the processes of a two-worker job on this machine, and terminates them all.

Some engines listen on every interface, so each job runs in a network namespace with loopback alone where the system
allows it. Run as a script, this file is the launcher inside that namespace.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENGINES = {
    "torchrun": "torch",
    "torch replicas": "torch",
    "tf mirrored": "tf",
    "tf workers": "tf",
    "mxnet devices": "mxnet",
    "mxnet dist_sync": "mxnet",
}
_TIMEOUT_SECONDS = 180
# SIOCSIFFLAGS with IFF_UP: a new namespace's loopback is down.
_LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 1))"


@cache
def _get_namespace_prefix():
    prefix = ["unshare", "--map-root-user", "--net"]
    is_supported = (
        shutil.which("unshare") and not subprocess.run([*prefix, sys.executable, "-c", _LOOPBACK_UP]).returncode
    )
    return prefix if is_supported else []


def run_job(engine, arguments, kill_pattern=None):
    """Runs a recipe on two replicas, and returns the workers' exit codes, stdout and stderr.

    With `kill_pattern`, a worker other than rank 0 is killed once a path matches that glob.
    """
    job = json.dumps(
        [
            engine,
            [str(argument) for argument in arguments],
            kill_pattern and str(kill_pattern),
            bool(_get_namespace_prefix()),
        ]
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*_get_namespace_prefix(), sys.executable, __file__, job], cwd=ROOT, start_new_session=True, **pipes
    ) as launcher:
        try:
            out, err = launcher.communicate(timeout=_TIMEOUT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    assert not launcher.returncode, err
    out, _, exit_codes = out.rstrip().rpartition("\n")
    return json.loads(exit_codes), out, err


def _find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def _build_commands(engine, arguments):
    """Returns the workers, then the scheduler and server processes, each as (arguments, environment variables)."""
    recipe = ["-m", f"recipes.{arguments[0]}", *arguments[1:], "--backend", ENGINES[engine], "--device", "cpu"]
    if engine == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", str(_find_free_port())]
        return [
            (["-m", "torch.distributed.run", "--nproc-per-node", "2", *address, *recipe], {"GLOO_SOCKET_IFNAME": "lo"})
        ], []
    if engine == "tf workers":
        cluster = {"worker": [f"127.0.0.1:{_find_free_port()}" for _ in range(2)]}
        tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
        return [(recipe, {"TF_CONFIG": json.dumps(task)}) for task in tasks], []
    if engine == "mxnet dist_sync":
        cluster = {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_NODE_HOST": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(_find_free_port()),
        }
        cluster |= {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "1"}
        services = [
            (["-c", "import backends.mxnet, mxnet"], cluster | {"DMLC_ROLE": role}) for role in ("scheduler", "server")
        ]
        return [([*recipe, "--kv-store", "dist_sync"], cluster | {"DMLC_ROLE": "worker"})] * 2, services
    return [([*recipe, "--replicas", "2"], {})], []


def _launch(engine, arguments, kill_pattern, is_isolated):
    if is_isolated:
        subprocess.run([sys.executable, "-c", _LOOPBACK_UP], check=True)
    workers, services = (
        [subprocess.Popen([sys.executable, *command], env=os.environ | variables) for command, variables in group]
        for group in _build_commands(engine, arguments)
    )
    if kill_pattern:
        while not list(Path("/").glob(kill_pattern.lstrip("/"))):
            assert workers[0].poll() is None
            time.sleep(0.02)
        children = [
            child
            for task in Path(f"/proc/{workers[-1].pid}/task").iterdir()
            for child in (task / "children").read_text().split()
        ]
        os.kill(max(map(int, children)) if len(workers) == 1 else workers[-1].pid, signal.SIGKILL)
    exit_codes = [worker.wait() for worker in workers]
    for service in services:
        service.kill()
    print(f"\n{json.dumps(exit_codes)}")


if __name__ == "__main__":
    _launch(*json.loads(sys.argv[1]))
