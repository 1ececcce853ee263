"""Reward sweeps: run directories, the shared warm-up checkpoint, and result tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.certification.coverage_metrics import ABSTENTION
from common.certification.tables import format_run_summary
from common.data.splits import TEST, VAL
from common.metrics.classification import Metrics
from common.metrics.tables import format_percent
from common.model.run_files import ORIGINAL_COVERAGE_FILE
from common.objectives.supervised import SupervisedLoss
from common.preparation.job import Job
from common.training.trainer import Trainer
from common.utils.console import format_table
from common.utils.spreadsheet import write_csv


def format_rewards_label(rewards: Sequence[float]) -> str:
    """Returns the original tool's directory suffix, such as `o=2.20+6.30`."""
    return "o=" + "+".join(f"{reward:.2f}" for reward in rewards)


def get_reward_directory(root: Path, rewards: Sequence[float], reward: float) -> Path:
    """Returns a sibling of `root` if its name ends in the rewards label, as with `--save`; else a subdirectory."""
    label, stem = format_rewards_label([reward]), root.name.removesuffix(f"_{format_rewards_label(rewards)}")
    return root / label if stem == root.name else root.with_name(f"{stem}_{label}")


def format_rewards_summary(results: Mapping[float, Mapping[str, Metrics]]) -> str:
    """Formats each reward's metric tables, then one table that compares their errors."""
    parts = [f"Reward {reward:g}\n\n{format_run_summary(metrics)}" for reward, metrics in results.items()]
    header, rows = tabulate_reward_errors(results)
    if len(results) > 1 and rows:
        cells = [[*map(str, row[:4]), *(format_percent(float(error)) for error in row[4:])] for row in rows]
        parts.append(format_table(header, cells))
    return "\n\n".join(parts)


def get_warmup_steps(job: Job) -> int:
    """Returns the number of cross-entropy steps that precede the gambler's loss."""
    phase = job.create_supervised_phase()
    return min(next(term.warmup_steps for term in phase.terms if isinstance(term, SupervisedLoss)), phase.steps)


def copy_warmup_checkpoint(job: Job, trainer: Trainer, warmup_trainer: Trainer) -> None:
    """Runs or resumes the warm-up in `warmup_trainer`, and copies its checkpoint and history to `trainer`.

    The optimizer state and the step are included, so the result equals that of a standalone run.
    """
    phase, steps = job.create_supervised_phase(), get_warmup_steps(job)
    if trainer.run_directory.load_checkpoint(phase.name):
        return
    warmup_phase = replace(phase, name=f"warmup-{steps}", pause_step=steps)
    warmup_trainer.fit(job.model, warmup_phase)
    checkpoint = warmup_trainer.run_directory.load_checkpoint(warmup_phase.name)
    assert checkpoint
    _, model, state = checkpoint
    trainer.run_directory.truncate_history(phase.name, 0)
    for record in warmup_trainer.run_directory.read_history():
        if record["stage"] == warmup_phase.name:
            trainer.run_directory.append_history(record | {"stage": phase.name})
    trainer.run_directory.save_checkpoint(phase.name, steps, replace(model, heads=job.model.heads), state)


def get_validation_augrc(metrics: Mapping[str, Metrics]) -> float:
    """Returns the mean AUGRC of the heads' selected scores, or 0 without validation rows (all rewards then tie)."""
    entries = [head_metrics[ABSTENTION] for head_metrics in metrics.get(VAL, {}).values() if ABSTENTION in head_metrics]
    return float(np.mean([entry["scores"][entry["score"]]["augrc"] for entry in entries] or [0]))


def tabulate_reward_errors(results: Mapping[float, Mapping[str, Metrics]]) -> tuple[list[str], list[list[str | float]]]:
    """Returns a header, and a row of errors by coverage per reward and head. Uses the test split if it exists."""
    header = ["reward", "split", "head", "score"]
    rows: list[list[str | float]] = []
    for reward, metrics in results.items():
        split = TEST if TEST in metrics else next(iter(metrics))
        for head, head_metrics in metrics[split].items():
            if entry := head_metrics.get(ABSTENTION):
                points = entry["scores"][entry["score"]]["at"]
                header[4:] = [f"{key} %" for key in points]
                rows.append([f"{reward:g}", split, head, entry["score"], *(p["error"] for p in points.values())])
    return header, rows


def write_original_coverage_csv(run_directory: Path, metrics: Mapping[str, Metrics]) -> None:
    """Writes the original tool's CSV: the first head's coverage and error in percent, by reservation score."""
    rows = []
    for split, prefix in ((VAL, "valid"), (TEST, "test")):
        first_head_metrics = next(iter(metrics.get(split, {}).values()), {})
        points = first_head_metrics.get(ABSTENTION, {}).get("scores", {}).get("reservation", {}).get("at", {})
        rows += [[prefix + key, *(round(100 * value, 3) for value in point.values())] for key, point in points.items()]
    write_csv(run_directory / ORIGINAL_COVERAGE_FILE, ["split", "coverage", "error"], rows)
