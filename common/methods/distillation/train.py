"""Training the student on the teacher's soft targets, and on the labels where there are any."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from common.data.splits import TRAIN, Split
from common.methods.distillation.job import DistillationJob
from common.methods.distillation.teacher import compute_teacher_outputs
from common.model.model import Model
from common.objectives.distill import DistillationLoss, compute_soft_targets
from common.objectives.supervised import SupervisedLoss
from common.objectives.term import SOURCE, LossTerm
from common.preparation.defaults.series import needs_gradient_steps, starts_in_closed_form
from common.training.closed_form import CLOSED_FORM, fit_closed_form
from common.training.phase import TrainingPhase
from common.training.trainer import Trainer
from common.utils.arrays import Arrays

_PHASE = "student"


def train_student(distillation: DistillationJob, trainer: Trainer) -> Model:
    """Returns the trained student. It inherits the teacher's seen rows, so they cannot certify it."""
    job, teacher = distillation.job, distillation.teacher
    outputs = compute_teacher_outputs(teacher, trainer, job.splits[TRAIN].table, is_training=True)
    student = replace(job.model, seen=job.model.seen.merge(teacher.seen))
    if starts_in_closed_form(job.config):
        split = _create_closed_form_split(distillation, outputs)
        student = fit_closed_form(trainer, student, split, job.frozen_node, f"{_PHASE}-{CLOSED_FORM}")
    if not needs_gradient_steps(job.config):
        return student
    logits = {head.name: head.get_logits(outputs) for head in teacher.heads}
    return trainer.fit(student, _create_student_phase(distillation, logits))


def _create_closed_form_split(distillation: DistillationJob, teacher_outputs: Arrays) -> Split:
    """Returns class probabilities as targets, mixed with the labels. Without a temperature they stay calibrated."""
    split, teacher_weight = distillation.job.splits[TRAIN], distillation.job.config.teacher_weight
    targets = {}
    for head in distillation.teacher.heads:
        probabilities = softmax(head.get_softmax_logits(teacher_outputs), axis=1)
        labels = split.labels[head.name][:, None]
        mixed = teacher_weight * probabilities + (1 - teacher_weight) * (labels == np.arange(len(head.classes)))
        targets[head.name] = np.where(labels >= 0, mixed, probabilities).astype(np.float32)
    return Split(split.table, targets)


def _create_student_phase(distillation: DistillationJob, teacher_logits: Arrays) -> TrainingPhase:
    """Returns the phase for `teacher_logits`: training rows × logits, by head name."""
    job, config = distillation.job, distillation.job.config
    phase, split, temperature = job.create_supervised_phase(_PHASE), job.splits[TRAIN], config.teacher_temperature
    terms: list[LossTerm] = []
    labels = dict(split.labels)
    for node in dict.fromkeys(head.node for head in job.model.heads):
        heads, key = [head for head in job.model.heads if head.node == node], f"teacher/{node}"
        logits = np.concatenate([teacher_logits[head.name] for head in heads], axis=1)
        labels[key] = compute_soft_targets(heads[0], logits, temperature)
        weights = tuple(head.weight * config.teacher_weight for head in heads)
        terms.append(DistillationLoss(heads[0], SOURCE, key, temperature, weights))
    # SupervisedLoss averages over the labelled rows. Their fraction keeps a label's weight equal to a soft target's.
    factors = {name: (1 - config.teacher_weight) * float(np.mean(values >= 0)) for name, values in split.labels.items()}
    if any(factors.values()):
        scaled_heads = tuple(replace(head, weight=head.weight * factors[head.name]) for head in job.model.heads)
        terms += [replace(term, heads=scaled_heads) for term in phase.terms if isinstance(term, SupervisedLoss)]
    stream = replace(phase.streams[SOURCE], split=Split(split.table, labels))
    return replace(phase, terms=tuple(terms), streams={SOURCE: stream})
