"""Data-parallel training through MXNet's kvstore: over a list of devices, and with `dist_sync` over machines.

The store only sums. Updating on its servers, the default of `gluon.Trainer`, would ignore learning rate changes.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, SupportsFloat

import mxnet as mx
from mxnet import nd

from backends.mxnet.engine import Learner
from common.runtime.distributed import DistributedContext, DistributedOptions, create_worker_lost_error
from common.runtime.protocol import TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

_CLUSTER_VARIABLES = ("DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER")
_SHUTDOWN_TIMEOUT_SECONDS = 10


def init_context(options: DistributedOptions) -> DistributedContext:
    """Creates the kvstore, if one is needed. Raises TercetError for `dist_sync` without the DMLC_* variables."""
    if options.kv_store != "dist_sync" and options.replica_count == 1:
        return DistributedContext(options.backend, [options.get_runtime(0)])
    if options.kv_store == "dist_sync" and (missing := [name for name in _CLUSTER_VARIABLES if name not in os.environ]):
        raise TercetError(f"--kv-store dist_sync needs a cluster, and {', '.join(missing)} is not set.")
    return _KvStoreContext(options)


class _KvLearner:
    def __init__(self, context: "_KvStoreContext", learners: Sequence[Learner]) -> None:
        self.local_learner, self._learners, self._context = learners[0], learners, context

    def step(self, batches: Sequence[Arrays], learning_rate: float) -> Sequence[Mapping[str, SupportsFloat]]:
        with self._context.enforce_timeout():
            losses = [learner.backward(batch) for learner, batch in zip(self._learners, batches, strict=True)]
            replicas = [learner.get_synchronized_arrays() for learner in self._learners]
            self._context.all_reduce_in_place({name: [arrays[name] for arrays in replicas] for name in replicas[0]})
            for learner, arrays in zip(self._learners, replicas, strict=True):
                for array in arrays.values():
                    array /= self._context.replica_count
                learner.update(learning_rate)
        return losses


class _KvStoreContext(DistributedContext):
    def __init__(self, options: DistributedOptions) -> None:
        runtimes = [options.get_runtime(index) for index in range(options.replica_count)]
        self._timeout = options.timeout if options.kv_store == "dist_sync" else None
        self._keys: dict[tuple[str, tuple[int, ...]], int] = {}
        with self.enforce_timeout():
            self._store = mx.kv.create(options.kv_store)
        super().__init__(options.backend, runtimes, self._store.rank, self._store.num_workers)

    def create_learner(self, spec: TrainStepSpec, state: TrainState, precision: Literal["fp32", "bf16"]) -> _KvLearner:
        # Every replica builds the same weights itself, so no broadcast can race the first step.
        runtimes = enumerate(replace(runtime, precision=precision) for runtime in self.runtimes)
        return _KvLearner(self, [Learner(spec, state, runtime, index) for index, runtime in runtimes])

    def all_reduce_sum(self, values: Array) -> Array:
        if self.world_size == 1:
            return values
        with self.enforce_timeout():
            self.all_reduce_in_place({"total": [array := nd.array(values)]})
            return array.asnumpy()

    def all_reduce_in_place(self, copies: Mapping[str, list[nd.NDArray]]) -> None:
        """Overwrites each local copy of each array with the sum over all replicas of all workers."""
        for name, arrays in copies.items():
            if (array_id := (name, arrays[0].shape)) not in self._keys:
                self._keys[array_id] = len(self._keys)
                self._store.init(self._keys[array_id], arrays[0].zeros_like())
            self._store.pushpull(self._keys[array_id], arrays, out=arrays)

    @contextmanager
    def enforce_timeout(self) -> Iterator[None]:
        """Exits the process on timeout: the kvstore waits for a dead worker forever, in an uninterruptible call."""
        if self._timeout is None:
            yield
            return
        timer = threading.Timer(self._timeout, _exit_on_timeout, [self._timeout])
        timer.start()
        try:
            yield
            nd.waitall()
        finally:
            timer.cancel()

    def shutdown(self, *, failed: bool) -> None:
        if failed and self._timeout:
            signal.alarm(_SHUTDOWN_TIMEOUT_SECONDS)  # at exit the kvstore blocks until all workers exit


def _exit_on_timeout(timeout: float) -> None:
    print(f"error: {create_worker_lost_error(f'waited {timeout:g} s')}", file=sys.stderr, flush=True)
    os._exit(TercetError.exit_code)
