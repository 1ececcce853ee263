"""Reading the `config.yaml` of a run that this or an earlier release stored."""

from pathlib import Path
from typing import Any

from common.config.loading import merge_configs, read_yaml

# What format 1 did, for each key that it did not store.
_FORMAT_1_VALUES = {"format": 1, "resize": {"decoder": "opencv"}}


def read_stored_config(path: Path) -> dict[str, Any]:
    """Returns config values under which the run computes what it computed when it was stored."""
    values = read_yaml(path)
    return values if "format" in values else merge_configs(_FORMAT_1_VALUES, values)
