PYTHON ?= python3
JOBS ?= 2
# Where to get torch, if not from pip's usual index: https://download.pytorch.org/whl/cpu has builds with no CUDA.
TORCH_INDEX ?=
FROM_TORCH_INDEX := $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
BIN := .venv/bin

OLDEST := .venv/oldest
NEWEST := .venv/newest
PYTEST := -m pytest -q -n $(JOBS) --dist loadfile

.PHONY: demo test test-slow test-oldest test-newest lint bench gpu

demo: .venv/.runtime
	$(BIN)/sapwood demo

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not slow"

# The hub's models, the browser, inductor, the examples, the simulated device, and the files that start many processes,
# run a trainer or fill memory.
test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) -m slow

# The guard's, the watch's and the checks' tests on the oldest torch and transformers that are supported, less those
# that need a download, a C++ compiler or a browser. It needs micromamba.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python $(PYTEST) -k "not (pretrained or inductor)" --ignore tests/guard/test_page.py \
		tests/test_torch.py tests/test_random.py tests/finite tests/guard tests/checks tests/integrations tests/watching \
		tests/loop tests/diff

# The watch's tests, and what Sapwood assumes of torch, on the release that `pip install torch` gives.
test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/python $(PYTEST) tests/test_torch.py tests/watching tests/loop

# It installs and downloads nothing, so it runs in the environment that has your torch: make gpu PYTHON=...
gpu:
	@PYTHONPATH=$(abspath src) $(PYTHON) -m benchmarks.gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ONLY)

.venv/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt $(FROM_TORCH_INDEX) torch
	$(BIN)/pip install -q -c constraints.txt -e ".[draw]"
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

$(OLDEST)/.ready: pyproject.toml
	rm -rf $(OLDEST)
	micromamba create -q -y -p $(abspath $(OLDEST)) -c conda-forge python=3.11 pip 'pytorch=2.6=cpu_generic*'
	$(OLDEST)/bin/python -m pip install -q -e ".[draw]" 'torch==2.6.*' 'transformers==4.46.*' 'accelerate==1.1.*' \
		hypothesis lightning pytest pytest-timeout pytest-xdist
	touch $@

$(NEWEST)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install -q $(FROM_TORCH_INDEX) torch==2.14.1
	$(NEWEST)/bin/python -m pip install -q -e ".[draw]" $(shell grep -E '^(transformers|lightning)==' constraints.txt) \
		accelerate hypothesis pytest pytest-timeout pytest-xdist
	touch $@
