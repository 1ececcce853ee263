"""Multi-label, multi-task: one head for each label column."""

from functools import partial

from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.multitask import FLAGS, PAPER_PRESET, create_class_count_flag
from recipes._recipe import Recipe, get_digits_config

RECIPE = Recipe(
    name="mlmt",
    summary=__doc__,
    example="--data-train train.csv --data-val val.csv --out runs/products",
    get_sample_config=lambda: get_digits_config("tasks"),
    defaults={"labels": "classes"},
    paper_preset=PAPER_PRESET,
    flags=(*FLAGS, *(create_class_count_flag(f"--num-classes-mt{task}", task) for task in range(1, 6))),
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
