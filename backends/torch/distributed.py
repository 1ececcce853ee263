"""Data-parallel training on DistributedDataParallel: under `torchrun`, or with workers that rank 0 starts."""

import os
import socket
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Literal

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel as DDP

from backends.torch.engine import Learner, get_device
from common.runtime.distributed import DistributedContext, DistributedOptions, create_worker_lost_error
from common.runtime.protocol import TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.hardware import get_cpu_count

# Set for the workers that rank 0 starts. A file-based rendezvous opens no port to other machines.
_RENDEZVOUS_FILE = "TERCET_RENDEZVOUS_FILE"


def init_context(options: DistributedOptions) -> DistributedContext:
    """Joins the process group that `WORLD_SIZE` describes, or starts `options.replicas - 1` worker processes."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and options.replica_count == 1:
        return DistributedContext(options.backend, [options.get_runtime(0)])
    return _DdpContext(options)


class _DdpLearner:
    def __init__(self, learner: Learner) -> None:
        self.local_learner = learner
        # DDP wraps the whole objective, so that it sees all forward passes of a step as one call.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # older releases lack the successor of `broadcast_buffers`
            learner.objective = DDP(learner.objective, broadcast_buffers=False, find_unused_parameters=True)

    def step(self, batches: Sequence[Arrays], learning_rate: float) -> Sequence[Mapping[str, Tensor]]:
        with _translate_worker_errors():
            losses = self.local_learner.step(batches[0], learning_rate)
            if statistics := self.local_learner.statistics:
                mean = torch.cat(statistics) / distributed.get_world_size()
                distributed.all_reduce(mean)
                for tensor, part in zip(statistics, mean.split([len(t) for t in statistics]), strict=True):
                    tensor.copy_(part)
        return [losses]


class _DdpContext(DistributedContext):
    def __init__(self, options: DistributedOptions) -> None:
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        world_size = int(os.environ["WORLD_SIZE"]) if is_launched else options.replica_count
        rank, local_rank = (int(os.environ.get(name, 0)) if is_launched else 0 for name in ("RANK", "LOCAL_RANK"))
        super().__init__(options.backend, [options.get_runtime(local_rank)], rank, world_size)
        self._device = get_device(self.runtimes[0])
        with ExitStack() as self._cleanup, _translate_worker_errors():
            store = None
            if not is_launched:
                store = self._start_workers(options)
            elif _RENDEZVOUS_FILE in os.environ:
                store = FileStore(os.environ[_RENDEZVOUS_FILE], world_size)
                store.set(f"ready {rank}", "")
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            backend, timeout = "nccl" if self._device.type == "cuda" else "gloo", timedelta(seconds=options.timeout)
            distributed.init_process_group(backend, timeout=timeout, world_size=world_size, rank=rank, store=store)
            self._cleanup.callback(distributed.destroy_process_group)
            self._cleanup = self._cleanup.pop_all()

    def _start_workers(self, options: DistributedOptions) -> FileStore:
        store_path = f"{self._cleanup.enter_context(tempfile.TemporaryDirectory())}/rendezvous"
        store, thread_count = FileStore(store_path, self.world_size), max(get_cpu_count() // self.world_size, 1)
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count)
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            os.environ[name] = socket.if_indextoname(1)  # loopback
            self._cleanup.callback(os.environ.pop, name)
        environment = {**os.environ, _RENDEZVOUS_FILE: store_path, "WORLD_SIZE": str(self.world_size)}
        environment["OMP_NUM_THREADS"] = str(thread_count)
        processes = {}
        for rank in range(1, self.world_size):
            stderr_file = self._cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
            environment["RANK"] = environment["LOCAL_RANK"] = str(rank)
            # With `auto`, a worker could choose another kind of device than rank 0 did.
            command = [*options.get_worker_command(), "--device", "gpu" if self._device.type == "cuda" else "cpu"]
            # A new session does not receive the terminal's Ctrl-C, so rank 0 can stop all ranks at the same step.
            process = subprocess.Popen(command, env=environment, stderr=stderr_file, start_new_session=True)
            self._cleanup.callback(process.wait)
            self._cleanup.callback(process.kill)
            processes[rank] = process, stderr_file
        for rank, (process, stderr_file) in processes.items():
            while not store.check([f"ready {rank}"]):
                if process.poll() is not None:
                    stderr_file.seek(0)
                    last_line = stderr_file.read().strip().rpartition("\n")[2]
                    raise create_worker_lost_error(last_line or f"exit code {process.returncode}")
                time.sleep(0.05)
        return store

    def create_learner(self, spec: TrainStepSpec, state: TrainState, precision: Literal["fp32", "bf16"]) -> _DdpLearner:
        with _translate_worker_errors():
            return _DdpLearner(Learner(spec, state, replace(self.runtimes[0], precision=precision)))

    def all_reduce_sum(self, values: Array) -> Array:
        tensor = torch.tensor(values, dtype=torch.float32, device=self._device)
        with _translate_worker_errors():
            distributed.all_reduce(tensor)
            return tensor.cpu().numpy()

    def shutdown(self, *, failed: bool) -> None:
        self._cleanup.close()


@contextmanager
def _translate_worker_errors() -> Iterator[None]:
    """Re-raises a communication error as the TercetError for a lost worker."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error).lower():
            raise create_worker_lost_error(error) from error
        raise
