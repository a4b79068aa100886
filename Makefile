PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

DEVICE ?= cuda
# What the light dependencies touch: files, frames, labels, figures, pages, downloads and kernels.
ON_OLDEST := $(addprefix tests/, \
	data/test_chosen_task.py data/test_columns.py data/test_files.py data/test_openml.py \
	data/test_published_forms.py data/test_round_trips.py families/test_members.py \
	components/test_avx512.py model/test_hub.py plots sweeps/test_many_tables.py system/test_labels.py \
	system/test_stored_files.py)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-oldest test-gpu test-published lint docs benchmark

demo: .venv/installed
	$(BIN)/hooked-tabular self-repair --out out/demo

test: .venv/installed-dev
	$(PYTEST)
	$(PYTEST) -m device tests/devices

# Newer packages' plugins would be looked for in the older ones.
test-oldest: .venv/installed-oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist $(ON_OLDEST)

test-gpu: .venv/installed-dev
	TEST_DEVICE=$(DEVICE) $(BIN)/pytest -m device tests/devices
	$(BIN)/python benchmarks/device.py --device $(DEVICE)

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
	$(BIN)/python benchmarks/steady_memory.py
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

.venv/installed-oldest: .venv/installed-dev tests/oldest.py
	rm -rf .venv/oldest
	$(BIN)/python tests/oldest.py > .venv/oldest.txt
	$(INSTALL) --no-deps --target .venv/oldest --requirement .venv/oldest.txt
	touch $@
