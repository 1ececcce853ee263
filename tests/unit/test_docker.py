"""Checks of the Docker images and the Compose file that need no Docker engine."""

import re
import shlex
from configparser import ConfigParser
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import backends

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
parametrize_images = pytest.mark.parametrize("image", backends.NAMES)


def read_dockerfile(image):
    return (ROOT / f"docker/{image}.Dockerfile").read_text()


def find_instructions(image, keyword):
    return re.findall(rf"^{keyword} (.*)", read_dockerfile(image), re.MULTILINE)


def read_pins(image):
    lines = (ROOT / f"docker/{image}-constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@parametrize_images
def test_constraints_pinned_versions_satisfy_requirements(image):
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lines = (setup["options"]["install_requires"] + extras[image] + extras["onnx"]).strip().splitlines()
    python_version = re.search(r"python:?(3\.\d+)", read_dockerfile(image))[1]
    pinned = {name.removesuffix("-cu117"): version for name, version in read_pins(image).items()}
    environment = {"python_version": python_version, "platform_machine": "x86_64"}
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate(environment):
            version = pinned.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, (
                f"{requirement} is pinned to {version}. Run docker/pin.sh."
            )


@pytest.mark.parametrize(("image", "framework"), [("torch", "torch"), ("tf", "tensorflow"), ("mxnet", "mxnet-cu117")])
def test_constraints_each_image_pins_one_framework(image, framework):
    assert read_pins(image).keys() & {"torch", "tensorflow", "mxnet", "mxnet-cu117"} == {framework}
    assert f"docker/{image}-constraints.txt constraints.txt" in find_instructions(image, "COPY")


@parametrize_images
def test_dockerfile_each_image_pins_base_and_runs_as_non_root(image):
    (base,) = find_instructions(image, "FROM")
    assert re.search(r":\d+\.\d+\.\d+-", base)
    assert int(find_instructions(image, "USER")[-1]) > 0
    assert find_instructions(image, "ENTRYPOINT") == ['["tercet"]']


@parametrize_images
def test_dockerfile_caches_and_compose_mounts_are_volumes(image):
    volumes = yaml.safe_load(*find_instructions(image, "VOLUME"))
    assert [mount.removesuffix(":ro").rpartition(":")[2] for mount in COMPOSE["x-step"]["volumes"]] == volumes
    for variable in ("HF_HOME", "TERCET_CACHE"):
        assert Path(re.search(rf"{variable}=(\S+)", read_dockerfile(image))[1]).parent.as_posix() in volumes


def generate_compose_commands(variables):
    """Yields each service's backend and command, in an order that Compose may run them in."""
    services = COMPOSE["services"]
    order = TopologicalSorter({name: service.get("depends_on", ()) for name, service in services.items()})
    for service in map(services.get, order.static_order()):
        command = re.sub(r"\$\{(\w+):-(.*?)}", lambda match: variables.get(match[1], match[2]), service["command"])
        yield service["image"].removeprefix("tercet:"), shlex.split(command)


@pytest.mark.needs(*backends.NAMES)
def test_compose_each_backend_trains_and_verifies_on_another(tercet, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verified_pairs = set()
    for image, arguments in generate_compose_commands({"TERCET_TRAIN": "--steps 2"}):
        image_cache = re.search(r"TERCET_CACHE=(\S+)", read_dockerfile(image))[1]
        arguments = ["cpu" if value == "gpu" else value.replace(image_cache, str(cache)) for value in arguments]
        output = tercet(*arguments, "--backend", image).out
        if "Match:" in output:
            verified_pairs.add((re.search(r"the recording of (\w+)", output)[1], image))
    assert verified_pairs == {("PyTorch", "tf"), ("TensorFlow", "mxnet"), ("MXNet", "torch")}
