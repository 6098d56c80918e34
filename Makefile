PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= results/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-unoptimized test-optimized lint docs notebooks benchmark

demo: $(VENV)/.library
	$(BIN)/nljax study --out $(OUT)

# Side by side, so that no core waits for the last tests of either.
test: $(VENV)/.dev
	$(MAKE) -j 2 test-unoptimized test-optimized

test-unoptimized: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not optimized"

test-optimized: $(VENV)/.dev
	XLA_FLAGS= NLJAX_OPTIMIZE=1 $(BIN)/pytest -p no:cacheprovider -m optimized

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python nljax

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

notebooks: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter-nbconvert --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.device
	$(BIN)/python -m benchmarks.first_calls
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.study
	$(BIN)/python -m benchmarks.grids
	$(BIN)/python -m benchmarks.estimators
	$(BIN)/python -m benchmarks.simulate
	$(BIN)/python -m benchmarks.mle
	$(BIN)/python -m benchmarks.gls
	$(BIN)/python -m benchmarks.intervals
	$(BIN)/python -m benchmarks.transformations
	$(BIN)/python -m benchmarks.one_path
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.pooled
	$(BIN)/python -m benchmarks.advice
	$(BIN)/python -m benchmarks.adaptive
	$(BIN)/python -m benchmarks.defend
	$(BIN)/python -m benchmarks.dynamic
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.paths
	$(BIN)/python -m benchmarks.optimizations

# Named for the version, so that an environment of another Python is not taken for this one.
INTERPRETER := $(BIN)/python$(PYTHON_VERSION)

$(INTERPRETER):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || \
		{ echo "nljax needs Python $(PYTHON_VERSION): install it so that $(PYTHON) runs it, or pass its path as PYTHON=." >&2; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(VENV)/.library: pyproject.toml $(INTERPRETER)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(INTERPRETER)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.library
