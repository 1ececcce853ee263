"""Data-parallel training on MirroredStrategy or, where `TF_CONFIG` is set, on MultiWorkerMirroredStrategy."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal

import tensorflow as tf

from backends.tf.devices import EXACT_FLOAT32, initialize_cpu
from backends.tf.engine import Learner
from backends.tf.network import Tensors
from common.runtime.distributed import DistributedContext, DistributedOptions, create_worker_lost_error
from common.runtime.protocol import TrainState, TrainStepSpec
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError


def init_context(options: DistributedOptions) -> DistributedContext:
    """Joins the cluster that `TF_CONFIG` describes, or mirrors `options.replicas` replicas in this process."""
    if "TF_CONFIG" in os.environ:
        return _StrategyContext(options, _create_cluster_strategy(options))
    if options.replica_count == 1:
        return DistributedContext(options.backend, [options.get_runtime(0)])
    gpus = [options.get_runtime(index).gpu for index in range(options.replica_count)]
    devices = _create_logical_cpus(options.replica_count) if None in gpus else [f"/GPU:{gpu}" for gpu in gpus]
    return _StrategyContext(options, tf.distribute.MirroredStrategy(devices))


def _create_logical_cpus(count: int) -> list[str]:
    with suppress(RuntimeError):  # TensorFlow is already initialized, but may have enough devices
        configs = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], configs)
    initialize_cpu()
    if len(devices := tf.config.list_logical_devices("CPU")) < count:
        raise TercetError("TensorFlow can split the CPU into replicas only before its first use in a process.")
    return [device.name for device in devices[:count]]


def _create_cluster_strategy(options: DistributedOptions) -> tf.distribute.Strategy:
    """Each worker uses all its visible GPUs, or else its CPU."""
    try:
        if options.get_runtime(0).gpu is None:
            tf.config.set_visible_devices([], "GPU")
        communication = tf.distribute.experimental.CommunicationOptions(timeout_seconds=options.timeout)
        with _translate_worker_errors():
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=communication)
    except (ValueError, KeyError, RuntimeError) as error:
        raise TercetError(f"TF_CONFIG: TensorFlow cannot start this cluster: {error}") from error


class _TfLearner:
    """Replicas have plain variables: XLA cannot update mirrored ones, and reading those needs every worker."""

    def __init__(self, strategy: tf.distribute.Strategy, learners: Sequence[Learner]) -> None:
        self.local_learner, self._learners, self._strategy = learners[0], learners, strategy
        self._traced = tf.function(self._run_step, autograph=False)

    def step(self, batches: Sequence[Arrays], learning_rate: float) -> Sequence[Tensors]:
        with _translate_worker_errors(), EXACT_FLOAT32:
            pairs = zip(self._learners, batches, strict=True)
            return self._traced([learner.prepare_step(batch, learning_rate) for learner, batch in pairs])

    def _run_step(self, inputs: Sequence[Tensors]) -> Sequence[Tensors]:
        def run_replica(index: int) -> Tensors:
            return self._learners[index].run_step(inputs[index], _all_reduce_mean)

        losses = self._strategy.run(run_replica, (_distribute_values(self._strategy, range(len(inputs))),))
        return self._strategy.experimental_local_results(losses)


class _StrategyContext(DistributedContext):
    def __init__(self, options: DistributedOptions, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._devices = strategy, strategy.extended.worker_devices
        contexts: list[tf.distribute.experimental.ValueContext] = []
        strategy.experimental_distribute_values_from_function(lambda context: contexts.append(context) or 0)  # type: ignore[func-returns-value]
        local_count = len(self._devices)
        runtimes = [options.get_runtime(index) for index in range(local_count)]
        rank = contexts[0].replica_id_in_sync_group // local_count
        super().__init__(options.backend, runtimes, rank, strategy.num_replicas_in_sync // local_count)

    def create_learner(self, spec: TrainStepSpec, state: TrainState, precision: Literal["fp32", "bf16"]) -> _TfLearner:
        runtime = replace(self.runtimes[0], precision=precision)
        return _TfLearner(self._strategy, [Learner(spec, state, runtime, device) for device in self._devices])

    def all_reduce_sum(self, values: Array) -> Array:
        if self.world_size == 1:
            return values
        summands = [tf.constant(values, tf.float32), *[tf.zeros(values.shape)] * (len(self._devices) - 1)]
        with _translate_worker_errors():
            return self._strategy.reduce("SUM", _distribute_values(self._strategy, summands), axis=None).numpy()


def _all_reduce_mean(tensors: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce("MEAN", tensors)


def _distribute_values(strategy: tf.distribute.Strategy, values: Sequence[Any]) -> Any:
    distribute = strategy.experimental_distribute_values_from_function
    return distribute(lambda context: values[context.replica_id_in_sync_group % len(values)])


@contextmanager
def _translate_worker_errors() -> Iterator[None]:
    """In a cluster, re-raises an operation error other than out-of-memory as the TercetError for a lost worker."""
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise
    except tf.errors.OpError as error:
        if "TF_CONFIG" not in os.environ:
            raise
        raise create_worker_lost_error(error.message) from error
