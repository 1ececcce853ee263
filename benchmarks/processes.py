"""Runs one contender of a benchmark in a subprocess."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessResult:
    """A process's stdout, wall-clock time from start to exit, and peak resident memory."""

    output: str
    seconds: float
    peak_megabytes: float

    @property
    def metrics(self) -> dict[str, float]:
        """The JSON object on the last line of `output`."""
        return dict(json.loads(self.output.splitlines()[-1]))


def run_module(module: str, *argv: object, environment: Mapping[str, str] | None = None) -> ProcessResult:
    """Runs `python -m module` with an empty feature cache. Exits with its stderr if it fails."""
    command = [sys.executable, "-m", module, *map(str, argv)]
    with tempfile.TemporaryDirectory() as cache_directory, tempfile.TemporaryFile("w+") as stderr_file:
        child_environment = {**os.environ, "TERCET_CACHE": cache_directory, **(environment or {})}
        start = time.perf_counter()
        with subprocess.Popen(
            command, env=child_environment, stdout=subprocess.PIPE, stderr=stderr_file, text=True
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr_file.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{stderr_file.read()}")
        return ProcessResult(output, time.perf_counter() - start, usage.ru_maxrss / 1024)


def format_median_and_range(values: Sequence[float], unit: str = "") -> str:
    """Formats the median and, for several values, ± half their range as a percentage of the median."""
    median = statistics.median(values)
    text = f"{median:,.{max(0, 3 - len(str(int(median))))}f}{unit}"
    return text if len(values) == 1 else f"{text} ±{(max(values) - min(values)) / 2 / median:.0%}"
