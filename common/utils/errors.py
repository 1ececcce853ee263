"""User-facing errors. A message gives the location, the expected and received values, and the remedy."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_MAX_PROBLEMS_SHOWN = 20
_MAX_CHOICES_SHOWN = 12
_MAX_SUMMARY_LENGTH = 300

# Native libraries report a failed allocation through their general error types, so only the message identifies it.
_NATIVE_LIBRARIES = ("torch", "tensorflow", "mxnet", "cv2", "onnxruntime")
_ALLOCATION_FAILURE = re.compile(
    r"out of memory|OOM when|bad_alloc|_ALLOC(ATION)?_FAILED|(can't|cannot|could not|unable to) allocate"
    r"|failed to allocate|(not enough|insufficient) memory|Dst tensor is not initialized|can't start new thread",
    re.IGNORECASE,
)
_GPU_MARKER = re.compile(r"CUDA|CUBLAS|CUDNN|GPU[:_ ]|cudaMalloc")


class TercetError(Exception):
    """An error that the user can fix. Commands print it without a traceback and exit with `exit_code`."""

    exit_code = 2


@dataclass(frozen=True)
class Problem:
    """One error in a data file."""

    location: str
    message: str

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


class DataError(TercetError):
    """All errors found in a user's data."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(problems)
        lines = [str(problem) for problem in problems[:_MAX_PROBLEMS_SHOWN]]
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            lines.append(f"... and {len(problems) - _MAX_PROBLEMS_SHOWN} more. `tercet check` lists them all.")
        super().__init__("\n".join(lines))


class OutOfMemoryError(TercetError, MemoryError):
    """An allocation failed, on the host or on a GPU."""


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Re-raises a failed allocation of Python or of a library as OutOfMemoryError. Also works as a decorator."""
    try:
        yield
    except TercetError:
        raise
    except Exception as error:
        if not _is_allocation_failure(error):
            raise
        summary = summarize_error(error)
        memory, alternative = "memory", "use fewer rows or shorter series"
        if _GPU_MARKER.search(summary):
            memory, alternative = "GPU memory", "stop other programs on the GPU, or use --device cpu"
        raise OutOfMemoryError(
            f"Out of {memory} ({summary}). Lower --batch-size or --image-size, choose a smaller --model, "
            f"or {alternative}."
        ) from error


def _is_allocation_failure(error: Exception) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    is_native = isinstance(error, RuntimeError) or type(error).__module__.partition(".")[0] in _NATIVE_LIBRARIES
    return is_native and bool(_ALLOCATION_FAILURE.search(str(error)))


def summarize_error(error: Exception) -> str:
    """Returns the line of a library's message that states the cause, without native stack frames."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    causes = (line for line in lines if _ALLOCATION_FAILURE.search(line))
    summary = next(causes, lines[-1] if lines[0].startswith("Traceback") else lines[0])
    summary = re.sub(r"^(\{\{.*?\}\} *)+", "", summary)  # TensorFlow's node names
    return summary[:_MAX_SUMMARY_LENGTH].rstrip(". ")


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns a sentence with the candidate closest to `name` or, if none is close, a list of candidates."""
    choices = list(candidates)
    if matches := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    suffix = ", ..." if len(choices) > _MAX_CHOICES_SHOWN else "."
    return f"The choices are: {', '.join(choices[:_MAX_CHOICES_SHOWN])}{suffix}"
