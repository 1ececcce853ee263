"""The training loop: steps, logging, validation, weight averaging and checkpoints."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, SupportsFloat

import numpy as np

from common.graph.weights import initialize_weights
from common.metrics.classification import Metrics, compute_mean_accuracy
from common.metrics.tables import format_percent
from common.model.model import Model
from common.runtime.distributed import DistributedContext, DistributedLearner
from common.runtime.protocol import Learner, Predictor, TrainState, TrainStepSpec, create_initial_state
from common.training.lora import find_adapted_layers, merge_lora_weights
from common.training.phase import TrainingPhase
from common.training.run_directory import RunDirectory
from common.training.signals import InterruptedRunError, defer_signals
from common.utils.arrays import Array, Arrays, add_prefix, strip_prefix
from common.utils.console import create_progress_bar, log
from common.utils.errors import TercetError

_MAX_REPORTS = 20
_LOSS_READ_INTERVAL = 10
_EMA_INTERVAL = 8


class TrainingLoop:
    """Runs one phase, resuming from its checkpoint if there is one."""

    def __init__(
        self, model: Model, phase: TrainingPhase, run_directory: RunDirectory, context: DistributedContext
    ) -> None:
        self._phase, self._run_directory, self._context = phase, run_directory, context
        self.step, self.model, self._checkpoint = run_directory.load_checkpoint(phase.name) or (0, model, {})
        context.check_equal_across_ranks(self.step, "their checkpoints differ. All need access to the run directory.")
        self._initial_weights, self._saved_step = model.weights, self.step
        self._ema_weights = strip_prefix("average", self._checkpoint)
        self._best_weights = strip_prefix("best", self._checkpoint)
        self._best_score = float(self._checkpoint.get("best_score", -math.inf))
        self._losses: dict[str, list[float]] = {}
        self._pending_losses: list[Mapping[str, SupportsFloat]] = []

    def restore_state(self, spec: TrainStepSpec, seed: int) -> TrainState:
        """Returns the learner's initial state, with the checkpoint's values where it has them. Call it only once."""
        checkpoint, self._checkpoint = self._checkpoint, {}  # the learner keeps its own copy
        stored_weights = {**self.model.weights, **strip_prefix("weights", checkpoint)}
        for layer in find_adapted_layers(stored_weights):  # the checkpoint's model has the adapters merged
            stored_weights[f"{layer}.weight"] = self._initial_weights[f"{layer}.weight"]
        weights: dict[str, Array] = {}
        for graph in spec.graphs.values():
            weights |= initialize_weights(graph, seed, stored_weights)
        initial = create_initial_state(spec, weights)
        slots = {**initial.slots, **strip_prefix("slots", checkpoint)}
        buffers = {**initial.buffers, **strip_prefix("carried", checkpoint)}
        return TrainState(int(checkpoint.get("updates", 0)), weights, slots, buffers)

    def run(
        self,
        replicas: DistributedLearner,
        batches: Generator[list[dict[str, Array]], None, None],
        validate: Callable[[Predictor], Metrics] | None,
        checkpoint_seconds: float,
    ) -> None:
        """Trains on all `batches`, and leaves the result in `self.model`.

        Raises:
            InterruptedRunError: SIGINT or SIGTERM arrived. A checkpoint was saved.
            TercetError: A loss or a weight is not finite.
        """
        phase, context, learner = self._phase, self._context, replicas.local_learner
        report_interval = phase.steps_per_epoch * math.ceil(phase.steps / phase.steps_per_epoch / _MAX_REPORTS)
        self._run_directory.truncate_history(phase.name, self.step)
        save_time = time.monotonic() + checkpoint_seconds
        bar = create_progress_bar(phase.name, phase.steps, "step", self.step)
        with bar, defer_signals() as signals, closing(batches):
            for local_batches in batches:
                self._pending_losses += replicas.step(local_batches, phase.get_learning_rate(self.step))
                previous_step, self.step = self.step, min(self.step + context.replica_count, phase.end_step)
                bar.update(self.step - previous_step)
                is_last = self.step == phase.steps
                should_report, should_average, should_read = (
                    is_last or self.step // interval > previous_step // interval
                    for interval in (report_interval, _EMA_INTERVAL, _LOSS_READ_INTERVAL * context.replica_count)
                )
                should_save = self.step == phase.end_step or (context.is_main_process and time.monotonic() >= save_time)
                if should_read or should_report or should_save:
                    self._read_losses()
                if phase.ema_decay and should_average:
                    self._update_ema(merge_lora_weights(learner.get_state().weights), phase.ema_decay)
                if should_report:
                    # The run's final metrics already evaluate the last step.
                    self._report_progress(learner, validate if phase.keep_best or not is_last else None)
                if should_save:
                    self._save_checkpoint(learner.get_state(), finished=is_last)
                    save_time = time.monotonic() + checkpoint_seconds
                # All workers must stop at the same step, and each check costs them an all-gather.
                if context.world_size == 1 or should_read:
                    self._stop_if_signalled(learner, signals)

    def _stop_if_signalled(self, learner: Learner, signals: list[int]) -> None:
        """Saves a checkpoint and raises InterruptedRunError if any worker has received a signal."""
        context, local_signal = self._context, np.array(signals[:1] or [0], np.float32)
        if signal_number := int(context.all_gather(local_signal, context.world_size).max()):
            self._read_losses()
            if self._saved_step != self.step:
                self._save_checkpoint(learner.get_state(), finished=False)
            context.barrier()
            message = f"Stopped and saved at step {self.step} of {self._phase.steps}."
            resume_hint = f"Continue with: --resume --out {self._run_directory.path}"
            hint = resume_hint if context.is_main_process else "Rank 0 saved the checkpoint."
            raise InterruptedRunError(f"{message} {hint}", signal_number)

    def _read_losses(self) -> None:
        """Copies the pending losses to the host, which synchronises with the device."""
        for losses in self._pending_losses:
            for name, value in losses.items():
                self._losses.setdefault(name, []).append(loss := float(value))
                if not math.isfinite(loss):
                    raise self._create_divergence_error(f"the loss {name} is {loss}")
        self._pending_losses.clear()

    def _create_divergence_error(self, reason: str) -> TercetError:
        note = f"The checkpoint of step {self._saved_step} is kept. " if self._saved_step else ""
        return TercetError(f"Training diverged by step {self.step}: {reason}. {note}Start again with a lower --lr.")

    def _update_ema(self, weights: Arrays, decay: float) -> None:
        # Updating on the host every few steps needs no backend code. The decay is lower in the first steps.
        factor = np.float32(min(decay, self.step / (self.step + 9)) ** _EMA_INTERVAL)
        ema = self._ema_weights
        self._ema_weights = {name: array + (ema.get(name, array) - array) * factor for name, array in weights.items()}

    def _report_progress(self, learner: Learner, validate: Callable[[Predictor], Metrics] | None) -> None:
        """Logs the mean losses since the last report and, with `validate`, the validation accuracy."""
        phase = self._phase
        losses = {name: float(np.mean(values)) for name, values in self._losses.items()}
        self._losses = {}
        record: dict[str, Any] = {"stage": phase.name, "step": self.step, "epoch": self.step / phase.steps_per_epoch}
        record |= {"rate": phase.get_learning_rate(self.step - 1), "loss": sum(losses.values()), "losses": losses}
        line = f"{phase.name}: epoch {math.ceil(record['epoch'])}/{math.ceil(phase.steps / phase.steps_per_epoch)}"
        line += f", loss {record['loss']:.4f}"
        if validate:
            metrics = validate(learner.predict)
            record["val_accuracy"] = {head: head_metrics["accuracy"] for head, head_metrics in metrics.items()}
            score = compute_mean_accuracy(metrics)
            line += f", validation accuracy {format_percent(score)}"
            if phase.keep_best and score is not None and score >= self._best_score:
                self._best_weights, self._best_score = merge_lora_weights(learner.get_state().weights), score
        self._run_directory.append_history(record)
        log.info(line)

    def _save_checkpoint(self, state: TrainState, *, finished: bool) -> None:
        """Saves a checkpoint. That of a `finished` phase has the final weights and no training state."""
        weights = merge_lora_weights(state.weights)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._create_divergence_error("some weights are not finite")
        arrays: dict[str, Array] = {}
        if finished:
            self.model = self.model.replace_weights(self._ema_weights or self._best_weights or weights)
        else:
            self.model = self.model.replace_weights(weights)
            auxiliary = {name: array for name, array in state.weights.items() if name not in self.model.weights}
            groups = {"weights": auxiliary, "slots": state.slots, "carried": state.buffers}
            for prefix, group in (groups | {"average": self._ema_weights, "best": self._best_weights}).items():
                arrays |= add_prefix(prefix, group)
            arrays |= {"best_score": np.array(self._best_score), "updates": np.array(state.step)}
        self._run_directory.save_checkpoint(self._phase.name, self.step, self.model, arrays)
        self._saved_step = self.step
