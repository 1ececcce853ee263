"""Multi-label, single task: any number of yes-or-no tags per row."""

from functools import partial

from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.multitask import FLAGS, PAPER_PRESET
from recipes._recipe import Recipe, get_digits_config

RECIPE = Recipe(
    name="mlst",
    summary=__doc__,
    example="--data-train train.lst --data-val val.lst",
    get_sample_config=lambda: get_digits_config("tags"),
    defaults={"labels": "multi-hot"},
    paper_preset=PAPER_PRESET,
    flags=FLAGS,
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
