PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-published lint benchmark

demo: .venv/installed
	$(BIN)/hooked-tabular self-repair --out out/demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2

test-published: .venv/installed-dev
	$(BIN)/pytest -m published -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/speed.py

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed tests/references.txt
	$(INSTALL) --editable ".[dev]"
	rm -rf .venv/references
	$(INSTALL) --no-deps --no-compile --target .venv/references --requirement tests/references.txt
	touch $@
