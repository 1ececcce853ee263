"""Training the student on the teachers' merged probabilities."""

from dataclasses import replace

import numpy as np

from common.data.splits import Split
from common.methods.merging.artifacts import write_loss_log, write_targets
from common.methods.merging.combine import MIN_PROBABILITY, average_by_trust, equalize_temperatures, unify_probabilities
from common.methods.merging.comparison import compare_teachers
from common.methods.merging.job import MergeJob
from common.methods.merging.propagation import INPUT_WEIGHT, propagate_labels
from common.methods.merging.similarity_features import compute_similarity_features
from common.methods.merging.trust import fit_trust
from common.model.model import Model
from common.model.run_files import TEACHERS_FILE
from common.objectives.distill import DistillationLoss
from common.objectives.term import SOURCE
from common.preparation.defaults.series import needs_gradient_steps, starts_in_closed_form
from common.runtime.inference import has_random_conv
from common.training.closed_form import CLOSED_FORM, fit_closed_form
from common.training.phase import TrainingPhase
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.files import format_json
from common.utils.outputs import write_output_text

STUDENT = "student"

# Most directions of random features are unrelated to the classes, so the teachers' logits get more weight.
_ROCKET_INPUT_WEIGHT = 0.7


def train_student(merge: MergeJob, trainer: Trainer) -> Model:
    """Returns the trained student, and writes its targets, its loss log and the teachers' scores to the run."""
    targets = compute_student_targets(merge, trainer)
    config, student = merge.job.config, merge.job.model
    labels = targets.argmax(axis=1).astype(np.int32) if config.merge.targets == "hard" else targets.astype(np.float32)
    split = Split(merge.train_table, {merge.head.name: labels})
    if starts_in_closed_form(config):
        student = fit_closed_form(
            trainer, student, split, name=CLOSED_FORM if needs_gradient_steps(config) else STUDENT
        )
    if needs_gradient_steps(config):
        student = trainer.fit(student, _create_student_phase(merge, split))
    write_output_text(
        trainer.run_directory.path / TEACHERS_FILE, format_json(compare_teachers(merge, trainer, targets))
    )
    if trainer.context.is_main_process:
        write_targets(trainer.run_directory.path, merge, targets)
        write_loss_log(trainer.run_directory)
    return student


def compute_student_targets(merge: MergeJob, trainer: Trainer) -> Array:
    """Returns training rows × student classes: the teachers' probabilities, combined by `config.merge.method`."""
    config, probabilities = merge.job.config, merge.compute_teacher_probabilities(merge.train_table, trainer)
    if config.merge.method == "tc":
        merged = average_by_trust(probabilities, fit_trust(merge, trainer))
    elif config.merge.method == "uhc":
        merged = unify_probabilities(probabilities, merge.teacher_class_mask)
    else:
        sources = [teacher.source for teacher in merge.teachers]
        if all(isinstance(source, Model) and has_random_conv(source.graph) for source in sources):
            probabilities = equalize_temperatures(probabilities, merge.teacher_class_mask)
        features = compute_similarity_features(merge, trainer)
        weight = _ROCKET_INPUT_WEIGHT if has_random_conv(merge.job.model.graph) else INPUT_WEIGHT
        merged = propagate_labels(probabilities, merge.teacher_class_mask, merge.labels, features, config.seed, weight)
    targets = np.maximum(merged[:, : len(merge.head.classes)], MIN_PROBABILITY**2)
    return targets / targets.sum(axis=1, keepdims=True)


def _create_student_phase(merge: MergeJob, split: Split) -> TrainingPhase:
    phase, is_hard = merge.job.create_supervised_phase(STUDENT), merge.job.config.merge.targets == "hard"
    stream = replace(phase.streams[SOURCE], split=split)
    return replace(phase, terms=phase.terms if is_hard else (DistillationLoss(merge.head),), streams={SOURCE: stream})
