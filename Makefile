PYTHON ?= python3
BIN := .venv/bin

FLOORS_PYTHON ?= python3.10
FLOORS_VENV ?= .venv-floors
FLOORS_TESTS ?= tests/contract tests/parity tests/unit tests/recipes/test_multitask.py tests/recipes/test_export.py \
	tests/pretrained tests/recipes/test_series.py tests/compatibility/test_format_1.py

.PHONY: demo test test-floors lint bench

demo: .venv/ready
	$(BIN)/python -m recipes.mlmt

test: .venv/ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

# The oldest Python and the oldest release of each library that setup.cfg allows, in an environment of their own.
test-floors: $(FLOORS_VENV)/ready
	$(FLOORS_VENV)/bin/python -m pytest -q $(FLOORS_TESTS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On generated files, or with DATA=folder on real ones: the folder holds train.lst, val.lst and test.lst.
bench: .venv/ready
	$(BIN)/python -m pip install --quiet --editable ".[all,bench]"
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--labelled $(DATA) --photos $(DATA)) $(FLAGS)
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.reading

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[all,onnx,dev]"
	touch $@

$(FLOORS_VENV)/ready: setup.cfg .ci/floors.py
	$(FLOORS_PYTHON) -m venv --clear $(FLOORS_VENV)
	$(FLOORS_VENV)/bin/python -m pip install --quiet uv
	$(FLOORS_VENV)/bin/python .ci/floors.py > $(FLOORS_VENV)/floors.txt
	$(FLOORS_VENV)/bin/uv pip install --quiet --python $(FLOORS_VENV)/bin/python --only-binary :all: \
		--no-binary tercet --resolution lowest-direct --requirement $(FLOORS_VENV)/floors.txt --editable .
	touch $@
