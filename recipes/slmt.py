"""Single label, two tasks: the class, and whether it is above --threshold."""

from functools import partial

from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.multitask import FLAGS, PAPER_PRESET, create_class_count_flag
from recipes._recipe import Recipe, get_digits_config

RECIPE = Recipe(
    name="slmt",
    summary=__doc__,
    example="--data-train train.lst --data-val val.lst --threshold 5",
    get_sample_config=lambda: get_digits_config("digit") | {"threshold": 5},
    defaults={"labels": "single", "threshold": 10},
    paper_preset=PAPER_PRESET,
    flags=(*FLAGS, create_class_count_flag("--num-classes-mt1", 1), create_class_count_flag("--num-classes-mt2", 2)),
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
