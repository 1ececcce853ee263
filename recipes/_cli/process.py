"""Process set-up for the commands: logging, signals, exit codes and allocator options."""

import ctypes
import gc
import logging
import os
import platform
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cv2
from threadpoolctl import threadpool_limits

from common.utils.console import ConsoleHandler, log
from common.utils.errors import TercetError, translate_memory_errors
from common.utils.hardware import TF32_VARIABLE, get_cpu_quota


def execute_command(main: Callable[[Sequence[str]], int], argv: Sequence[str]) -> int:
    """Runs a command with logging to standard error, and returns its exit code."""
    handler, level, propagate = ConsoleHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with translate_memory_errors():
            return main(argv)
    except TercetError as error:
        print(f"error: {error}" if error.exit_code == 2 else error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def run_command(main: Callable[[Sequence[str]], int]) -> NoReturn:
    """Runs a command on `sys.argv` as the process's entry point, and exits."""
    configure_process()
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that temporary files are removed
    streams: tuple[Any, ...] = (sys.stdout, sys.stderr)
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    try:
        exit_code = execute_command(main, sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 141
    gc.freeze()  # spares the interpreter's final collections a scan of every framework object
    sys.exit(exit_code)


def configure_process() -> None:
    """Sets process-wide options. Only commands call this; importing the library changes none."""
    cv2.setNumThreads(0)  # images are already decoded on several threads
    os.environ[TF32_VARIABLE] = "0"  # spares MXNet a synchronization after each step
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # TensorFlow would reserve all GPU memory
    if (quota := get_cpu_quota()) and not {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"} & os.environ.keys():
        threadpool_limits(quota, "blas")  # NumPy's BLAS is already loaded
        os.environ["OPENBLAS_NUM_THREADS"] = str(quota)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise glibc returns every large tensor to the kernel, and each step pays for the page faults again.
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
