"""Runs the code examples of docs/python.md verbatim."""

import re
from pathlib import Path

import numpy as np
import pytest

import backends
from tests.support import assert_close, import_torchvision, write_images

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
# The code under each heading that has some.
EXAMPLES = {
    section.partition("\n")[0]: "\n".join(blocks)
    for section in re.split(r"^##+ ", PAGE, flags=re.MULTILINE)
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
API = ("Train", "Predict, evaluate and certify")
MODULE, DATA, RESULTS = "A model as a native module", "The losses in your own loop", "Reading the answers"
LOOPS = {"torch": "PyTorch", "tf": "Keras", "mxnet": "Gluon"}


def run_examples(*headings):
    namespace = {}
    for heading in headings:
        exec(compile(EXAMPLES[heading], f"docs/python.md, {heading}", "exec"), namespace)
    return namespace


def test_examples_all_headings_are_covered():
    assert set(EXAMPLES) == {*API, MODULE, DATA, RESULTS, *LOOPS.values()}


@pytest.fixture(scope="module")
def api_run(tmp_path_factory):
    """The directory in which the API examples ran, and their variables."""
    directory = tmp_path_factory.mktemp("shop")
    rows = [
        f"photos/{name},{['blue', 'green', 'red'][n % 3]}"
        for n, name in enumerate(write_images(directory / "photos", 330))
    ]
    for name, part in {"train": rows[:150], "test": rows[150:180], "calibration": rows[180:]}.items():
        (directory / f"{name}.csv").write_text("\n".join(["path,colour", *part]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, run_examples(*API)


def test_api_examples_train_predict_and_certify(api_run):
    directory, namespace = api_run
    assert namespace["accuracy"] == namespace["metrics"]["colour"]["accuracy"] == 1
    assert namespace["colour"].labels == ["blue", "green"]
    assert (
        namespace["certificate"].certified and len(namespace["accepted"]) == 330 and namespace["accepted"].mean() > 0.9
    )
    assert (directory / "evaluation" / "report.html").is_file()


@pytest.mark.needs("torch")
def test_module_example_matches_model_logits(api_run, monkeypatch):
    directory, namespace = api_run
    monkeypatch.chdir(directory)
    expected = namespace["model"].predict(np.zeros((4, 16, 16, 3), np.uint8))["colour"].logits
    assert_close(run_examples(MODULE)["logits"].detach().numpy(), expected, 1e-4)


def test_loss_examples_custom_loop_trains_network(backend_name, monkeypatch):
    backends.load(backend_name)
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    if backend_name == "torch":
        import_torchvision()  # torch.optim would load Triton
    namespace = run_examples(DATA, LOOPS[backend_name], RESULTS)
    assert namespace["logits"].shape == (512, 6)
    assert namespace["curve"].error_at(1) < 0.1
