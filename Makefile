PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

OLDEST := .venv/oldest
SLOWEST := pretrained or inductor or ranks or test_groups or test_clients or test_frameworks or test_lightning \
	or test_page or test_properties or test_rollback or test_models or test_command.py or public_reports

.PHONY: demo test test-oldest lint bench gpu

demo: .venv/.runtime
	$(BIN)/sapwood demo

test: .venv/.dev
	$(BIN)/pytest -q -n $(JOBS)

# The guard's, the watch's and the checks' tests on the oldest torch and transformers that are supported, less the
# slowest of them. It needs micromamba.
test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -q -n $(JOBS) -k "not ($(SLOWEST))" \
		tests/test_torch.py tests/test_random.py tests/finite tests/guard tests/checks tests/integrations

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
	$(BIN)/pip install -q -c constraints.txt torch -e ".[draw]"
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
