"""Data-parallel training. A worker is a process with a rank; it runs one or more replicas of the model."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, SupportsFloat, TypeAlias

import numpy as np

from common.runtime.protocol import Backend, Learner, Runtime, TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError
from common.utils.hardware import ComputePrecision


class DistributedLearner(Protocol):
    """This worker's replicas. After each step, all replicas on all workers have equal weights and statistics."""

    @property
    def local_learner(self) -> Learner: ...

    def step(self, batches: Sequence[Arrays], learning_rate: float) -> Sequence[Mapping[str, SupportsFloat]]:
        """Takes one batch per local replica, applies the mean gradient of all replicas and returns local losses."""


@dataclass(frozen=True)
class DistributedOptions:
    """The arguments of a backend's `ContextInitializer`.

    Attributes:
        replica_count: The number of replicas on this machine.
        get_runtime: Returns the device and precision of a replica, given its index on this machine.
        timeout: The maximum number of seconds to wait for another worker.
        get_worker_command: Returns a command that runs the same job, for backends with one process per replica.
    """

    backend: Backend
    replica_count: int
    get_runtime: Callable[[int], Runtime]
    kv_store: Literal["local", "device", "dist_sync"]
    timeout: float
    get_worker_command: Callable[[], list[str]]


@dataclass(frozen=True)
class _SingleLearner:
    local_learner: Learner

    def step(self, batches: Sequence[Arrays], learning_rate: float) -> Sequence[Mapping[str, SupportsFloat]]:
        return [self.local_learner.step(batches[0], learning_rate)]


class DistributedContext:
    """One replica in one process. Each backend's `distributed` module subclasses it for several replicas."""

    def __init__(self, backend: Backend, runtimes: Sequence[Runtime], rank: int = 0, world_size: int = 1) -> None:
        self.backend, self.runtimes, self.rank, self.world_size = backend, runtimes, rank, world_size

    @property
    def replica_count(self) -> int:
        return self.world_size * len(self.runtimes)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def create_learner(self, spec: TrainStepSpec, state: TrainState, precision: ComputePrecision) -> DistributedLearner:
        return _SingleLearner(self.backend.create_learner(spec, state, replace(self.runtimes[0], precision=precision)))

    def all_reduce_sum(self, values: Array) -> Array:
        """Sums a float32 array over all workers. Blocks until every worker has called it."""
        return values

    def shutdown(self, *, failed: bool) -> None:
        """Leaves the process group and stops any workers that this one started."""

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1, np.float32))

    def shard_indices(self, indices: Array) -> Array:
        """Returns this worker's shard of `indices`. Each index belongs to exactly one worker."""
        return indices[self.rank :: self.world_size]

    def all_gather(self, shard: Array, row_count: int) -> Array:
        """Returns `row_count` rows, interleaved from each worker's `shard` in the order of `shard_indices`."""
        if self.world_size == 1:
            return shard
        values = np.zeros((row_count, *shard.shape[1:]), np.float32)
        values[self.rank :: self.world_size] = shard
        return self.all_reduce_sum(values)

    def check_equal_across_ranks(self, value: object, message: str) -> None:
        """Raises TercetError on every worker unless `repr(value)` is equal on all of them."""
        digest = np.frombuffer(zlib.crc32(repr(value).encode()).to_bytes(4, "big"), np.uint8)
        digests = self.all_gather(digest[None], self.world_size)
        if (digests != digests[0]).any():
            raise TercetError(f"The workers disagree: {message}")


ContextInitializer: TypeAlias = Callable[[DistributedOptions], DistributedContext]


def create_worker_lost_error(cause: object) -> TercetError:
    reason = str(cause).strip().partition("\n")[0][:200]
    return TercetError(f"Another worker stopped or timed out ({reason}). Add --resume to continue from the checkpoint.")
