PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-cpu test-cuda lint format bench

demo: .venv/.core
	$(BIN)/stretto demo

test: test-cpu test-cuda

# The first few quick tests of every file. tests/quick.py has the rule.
test-quick: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -p tests.quick -n auto --maxprocesses 4 -q -m "not cuda and not slow"

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
test-cpu: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n auto --maxprocesses 8 -q -m "not cuda"

# On a real GPU if there is one, and on tests/simulator if not.
test-cuda: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n auto --maxprocesses 4 -q -m cuda

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/.bench
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/scaling.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ .venv/.core

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[bench]"
	touch $@ .venv/.core
