"""A run executes code of `common.methods` only if its config asks for a method."""

import sys
import threading
from pathlib import Path

import pytest

import common.methods
import recipes.mlmt  # noqa: F401 (imported here, so that module-level code is not profiled)
from tests.support import write_images, write_lst

METHODS_DIRECTORY = Path(common.methods.__file__).parent


@pytest.fixture
def list_method_calls(tercet, backend_names, tmp_path):
    """Returns a function that runs `mlmt` with extra flags and lists the functions of `common.methods` it called."""
    labels = [[index % 3, index % 2] for index in range(24)]
    list_path = write_lst(tmp_path / "train.lst", labels, write_images(tmp_path, 24))
    flags = ["--data-train", list_path, "--model", "convnet", "--steps", 2, "--backend", backend_names[0]]

    def run_profiled(*extra_flags):
        code_objects = set()

        def record_call(frame, event, argument):
            code_objects.add(frame.f_code)

        previous_profilers = sys.getprofile(), threading.getprofile()
        sys.setprofile(record_call)
        threading.setprofile(record_call)
        try:
            tercet("mlmt", *flags, *extra_flags, "--out", tmp_path / "run")
        finally:
            sys.setprofile(previous_profilers[0])
            threading.setprofile(previous_profilers[1])
        return sorted(code.co_name for code in code_objects if METHODS_DIRECTORY in Path(code.co_filename).parents)

    return run_profiled


def test_mlmt_without_methods_calls_no_method_code(list_method_calls):
    assert list_method_calls() == []


def test_mlmt_with_reward_calls_abstention_code(list_method_calls):
    assert "select_abstention_scores" in list_method_calls("--reward", 1.5)
