PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test lint test-gpu test-slow

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	PATH="$(abspath $(BIN)):$$PATH" recipes/newari/run.sh --demo true

test: lint
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With CI set, missing reference data is a failure, as a missing GPU always is.
test-gpu: install
	CI=true $(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/beam_search.py --device cuda $(if $(PEERS),--peers $(PEERS))

test-slow: install
	$(BIN)/pytest -m slow
