"""Fixtures for every test. A backend that is named but cannot load fails the run; it is never skipped."""

import contextlib
import io
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

import backends
from backends._loading import get_unsupported_reason
from tests.browser import find_browser
from tests.speedups import apply_speedups, set_chart_rendering

# These start first, so that no xdist worker is left with a slow file after the others have finished.
SLOWEST_FILES = (
    "test_distributed.py",
    "test_run_directory.py",
    "test_export.py",
    "test_pretrained.py",
    "test_runs.py",
    "test_multitask.py",
    "test_adaptation.py",
    "test_ska.py",
    "test_guides.py",
    "test_gamblers.py",
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    supported_names = ",".join(name for name in backends.NAMES if not get_unsupported_reason(name))
    parser.addoption("--backends", default=supported_names, help="default: all that this platform can load")
    parser.addoption("--distributed-repeats", type=int, default=1, help="how often to start each two-replica job")


def get_selected_backends(config):
    return config.getoption("--backends").split(",")


def pytest_configure(config):
    # The test workloads are tiny, so OpenMP and TensorFlow threads only contend with the other xdist workers.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    os.environ["HF_HUB_OFFLINE"] = "1"
    config.addinivalue_line("markers", "needs(*backends): the test uses these backends by name")
    config.addinivalue_line("markers", "browser: the test drives Chromium")
    config.addinivalue_line("markers", "charts: reports get their matplotlib charts instead of empty SVG elements")
    config.option.loadscopereorder = False  # xdist would sort the files by test count, overriding SLOWEST_FILES
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    apply_speedups(patch)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # A hook rather than a fixture, so that the marker also applies to module-scoped fixtures.
    set_chart_rendering(item.get_closest_marker("charts") is not None)


def pytest_generate_tests(metafunc):
    names = get_selected_backends(metafunc.config)
    if "backend_name" in metafunc.fixturenames:
        metafunc.parametrize("backend_name", names, scope="session")
    if "repeat" in metafunc.fixturenames:
        metafunc.parametrize("repeat", range(metafunc.config.getoption("--distributed-repeats")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    names = set(get_selected_backends(config))
    deselected = [item for item in items if any(set(mark.args) - names for mark in item.iter_markers("needs"))]
    deselected += [item for item in items if item.get_closest_marker("browser") and not find_browser()]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_terminal_summary(terminalreporter, config):
    for name in backends.NAMES:
        if name not in get_selected_backends(config):
            reason = get_unsupported_reason(name) or "--backends leaves it out"
            terminalreporter.write_line(f"The {name} backend was NOT TESTED: {reason}.", yellow=True, bold=True)
    if not find_browser():
        terminalreporter.write_line("The report was NOT TESTED in a browser: Chromium is not installed.", yellow=True)


@pytest.fixture(scope="session")
def backend_names(request):
    return get_selected_backends(request.config)


@pytest.fixture(scope="session")
def backend(backend_name):
    return backends.load(backend_name)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["TERCET_CACHE"] = str(directory := tmp_path_factory.mktemp("cache"))
    return directory


@pytest.fixture(scope="session")
def digits(cache):
    """The directory of the built-in sample."""
    from common.data.digits_sample import get_digits_sample

    return get_digits_sample(cache / "samples")


@dataclass
class Result:
    """A command's exit code, standard output and standard error."""

    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def tercet():
    """Runs a command in this process, and asserts that it exits with `code` (default: 0)."""
    from recipes.__main__ import dispatch
    from recipes._cli.process import execute_command

    def run(*arguments, code=0):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            result = Result(execute_command(dispatch, list(map(str, arguments))), out.getvalue(), err.getvalue())
        assert result.code == code, result.err
        # A report that fails to render only logs a warning. The test for that injects a ZeroDivisionError.
        assert "nothing else is affected" not in result.err or "ZeroDivisionError" in result.err, result.err
        return result

    return run
