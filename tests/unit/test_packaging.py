"""The tests run in a checkout with every extra, which would hide what an installed wheel lacks."""

import ast
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = ("common", "backends", "recipes")
FILES = [path for name in PACKAGES for path in (ROOT / name).rglob("[!.]*.*") if path.suffix != ".pyc"]
MODULES = [path for path in FILES if path.suffix == ".py"]
DEVELOPMENT_EXTRAS = ("dev", "bench")
SETUP = ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def parse_requirement_names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements.splitlines() if line}


def find_imported_libraries():
    modules = set()
    for path in MODULES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {name.partition(".")[0] for name in modules} - {*PACKAGES, *sys.stdlib_module_names}


def test_setup_cfg_dependencies_match_imports():
    required = parse_requirement_names(SETUP["options"]["install_requires"])
    extras = [lines for extra, lines in SETUP["options.extras_require"].items() if extra not in DEVELOPMENT_EXTRAS]
    optional = parse_requirement_names("".join(extras))
    providers = packages_distributions()
    modules = find_imported_libraries()
    imported = {module: set(map(canonicalize_name, providers.get(module, [module]))) for module in modules}
    assert [module for module, names in imported.items() if names.isdisjoint(required | optional)] == []
    assert required - set().union(*imported.values()) == set()


def test_setup_cfg_package_data_covers_every_file():
    packages = {path.parent for path in MODULES}
    assert [directory for directory in packages if not (directory / "__init__.py").exists()] == []
    data_files = {
        path
        for package, patterns in SETUP["options.package_data"].items()
        for directory in (packages if package == "*" else [ROOT / package.replace(".", "/")])
        for pattern in patterns.split(",")
        for path in directory.glob(pattern.strip())
    }
    assert set(FILES) - set(MODULES) - data_files == set()
