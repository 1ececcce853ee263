"""Single label, single task: one class per row."""

from functools import partial

from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.multitask import FLAGS, PAPER_PRESET, create_class_count_flag
from recipes._recipe import Recipe, get_digits_config

RECIPE = Recipe(
    name="slst",
    summary=__doc__,
    example="--data-train photos/ --out runs/first",
    get_sample_config=lambda: get_digits_config("digit"),
    defaults={"labels": "single"},
    paper_preset=PAPER_PRESET,
    flags=(*FLAGS, create_class_count_flag("--num-classes", 1)),
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
