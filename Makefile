PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install install-dev demo test lint gpu-kit test-gpu test-slow

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable .
	touch $@

# Apart, because kenlm needs a C++ compiler and the demo should not.
# Of Resemblyzer only the weights are read. With them installed, the tests download nothing.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps resemblyzer==0.1.4
	touch $@

demo: install
	PATH="$(abspath $(BIN)):$$PATH" recipes/newari/run.sh --demo true

# A file of tests for each core: their models are too small to share out among threads.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a GPU machine with no network. INSTALLED is a file that lists its packages.
gpu-kit: install-dev
	$(BIN)/python benchmarks/gpu_pack.py --installed $(INSTALLED) $(if $(GPU_PYTHON),--python $(GPU_PYTHON))

# With a kit, the machine's own Python is used and nothing is installed.
test-gpu: $(if $(wildcard gpu-kit),,install-dev)
	$(if $(wildcard gpu-kit),$(PYTHON),$(BIN)/python) benchmarks/gpu_run.py $(if $(PEERS),--peers $(PEERS))

test-slow: install-dev
	$(BIN)/pytest -m 'slow and not gpu'
