PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test test-published lint docs benchmark

demo: .venv/installed
	$(BIN)/hooked-tabular self-repair --out out/demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-published: .venv/installed-dev
	$(BIN)/pytest -m published -rs

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/sweep_memory.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/precision.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/sae.py

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed tests/references.txt tests/references-apart.txt
	$(INSTALL) --editable ".[dev]"
	rm -rf .venv/references
	$(INSTALL) --no-deps --target .venv/references --requirement tests/references.txt
	for pin in $$(grep -v '^#' tests/references-apart.txt); do \
		$(BIN)/pip install --quiet --no-compile --no-deps --target .venv/references/$$pin $$pin || exit; \
	done
	touch $@
