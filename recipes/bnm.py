"""Adapt to unlabelled data, with Batch Nuclear-norm Maximization and its relatives."""

from functools import partial

from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._compat.bnm import FLAGS, PAPER_PRESET
from recipes._recipe import Recipe, get_digits_config

RECIPE = Recipe(
    name="bnm",
    summary=__doc__,
    example="--data-train catalogue.lst --data-target new-camera/",
    defaults={"batch_size": 32},
    get_sample_config=lambda: get_digits_config("digit", ["train"], data_target="camera.lst"),
    paper_preset=PAPER_PRESET,
    flags=FLAGS,
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
