"""The log and the loss plots that the original tool writes, and the student's targets."""

from pathlib import Path

from common.methods.merging.job import MergeJob
from common.model.run_files import LOSS_LOG_FILE, PLOT_DIRECTORY, TARGETS_FILE
from common.training.run_directory import RunDirectory
from common.utils.arrays import Array
from common.utils.outputs import write_output
from common.utils.spreadsheet import write_csv


def write_loss_log(run_directory: RunDirectory) -> None:
    """Writes `log.csv`, and one loss plot per training phase."""
    from matplotlib.figure import Figure  # imported lazily: it takes about 0.5 s

    history = run_directory.read_history()
    rows = ([record["stage"], f"{record['epoch']:g}", record["step"], f"{record['loss']:.6f}"] for record in history)
    write_csv(run_directory.path / LOSS_LOG_FILE, ["network", "epoch", "step", "loss"], rows)
    for phase in dict.fromkeys(record["stage"] for record in history):
        points = [(record["epoch"], record["loss"]) for record in history if record["stage"] == phase]
        figure = Figure(figsize=(6, 4))
        axes = figure.add_subplot(title=f"Training loss of the {phase} network", xlabel="epoch", ylabel="loss")
        axes.plot(*zip(*points, strict=True), marker=".")
        with write_output(run_directory.path / PLOT_DIRECTORY / f"{phase}_loss.png") as temporary_path:
            figure.savefig(temporary_path, format="png")


def write_targets(directory: Path, merge: MergeJob, targets: Array) -> None:
    """Writes `targets.csv`: each row's top class in `targets` (N×C), its probability, and the visible label, if any."""
    classes, name = (*merge.head.classes, ""), merge.head.name
    cells = zip(merge.train_table.items, targets.argmax(axis=1), targets.max(axis=1), merge.labels, strict=True)
    rows = (
        [item, classes[top_class], f"{confidence:.6f}", classes[label]] for item, top_class, confidence, label in cells
    )
    write_csv(directory / TARGETS_FILE, ["item", name, f"{name}_confidence", f"{name}_given"], rows)
