PYTHON ?= python3
BIN := .venv/bin
# What the site is built from: the pages, and whatever they may link to.
SITE_FILES := README.md CHANGELOG.md docs examples benchmarks scripts

.PHONY: demo test test-quick test-cpu test-cuda lint format bench docs

demo: .venv/.core
	$(BIN)/stretto demo

test: test-cpu test-cuda

# The first few quick tests of every file. tests/quick.py has the rule.
test-quick: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/python -m pytest -p tests.quick -n auto --maxprocesses 4 -q -m "not cuda and not slow"

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
# With worksteal each worker runs neighbouring tests, which share imports and fixtures, and none is left with a queue.
test-cpu: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -q -m "not cuda"

# On a real GPU if there is one, and on tests/simulator if not.
test-cuda: .venv/.dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q -m cuda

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

# Zensical formats the signatures with ruff, which it looks for on the PATH.
docs: .venv/.docs
	rm -rf build/pages build/site
	mkdir -p build/pages
	cp -R $(SITE_FILES) build/pages
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/zensical build --clean --strict
	$(BIN)/python scripts/check_site.py build/site
	@echo "To read and search it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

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

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[docs]"
	touch $@ .venv/.core
