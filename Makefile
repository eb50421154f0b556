PYTHON ?= python3
VENV ?= .venv
# A pip constraints file, to test against older releases.
CONSTRAINTS ?=

# The newest CUDA that both the driver and the GPUs support picks the extra. CUDA 13 has dropped Volta.
# Without a driver, NVRTC alone checks the kernels.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
VOLTA := $(filter 7.0 7.2,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null))
CUDA_EXTRA ?= $(if $(DRIVER_CUDA),$(if $(filter 12,$(DRIVER_CUDA))$(VOLTA),cuda12,cuda13))
# Test processes. One on a GPU, where some tests measure the whole device's memory.
JOBS ?= $(if $(DRIVER_CUDA),0,2)
comma := ,
EXTRAS_demo = demo$(if $(CUDA_EXTRA),$(comma)$(CUDA_EXTRA))
EXTRAS_test = test,$(or $(CUDA_EXTRA),nvrtc)
EXTRAS_lint = lint
EXTRAS_docs = docs
EXTRAS_packaging = packaging
EXTRAS_benchmark = benchmark,$(or $(CUDA_EXTRA),$(error The benchmark needs an NVIDIA GPU))
MARKS_test = not slow
MARKS_test-slow = slow

.PHONY: demo test test-slow test-fast lint docs dist test-dist benchmark

demo: $(VENV)/installed-demo
	$(VENV)/bin/gpuboost demo

# The tests start hundreds of processes, each of which would compile the modules again if it may not cache them.
test test-slow: $(VENV)/installed-test
	$(VENV)/bin/python -m compileall -q gpuboost scheduler_plugins tests
	PATH="$(abspath $(VENV))/bin:$$PATH" python -m pytest --numprocesses $(JOBS) --dist loadfile -m "$(MARKS_$@)"

# A cross-section of the tests that starts no cluster.
test-fast: $(VENV)/installed-test
	PATH="$(abspath $(VENV))/bin:$$PATH" python -m pytest --quiet --numprocesses $(JOBS) --dist loadfile @tests/fast.txt

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The manual, as a site in site/.
docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build --strict

# The sdist, and the wheel built from it.
dist: $(VENV)/installed-packaging
	rm -rf dist
	$(VENV)/bin/uv build --quiet --python $(VENV)/bin/python

test-dist: dist
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/installation/run.sh

# In an environment of its own: XGBoost's GPU build and the tests' CPU build overwrite each other.
benchmark:
	$(MAKE) VENV=$(VENV)-benchmark $(VENV)-benchmark/installed-benchmark
	$(VENV)-benchmark/bin/python -m benchmarks.speed

$(VENV)/installed-%: pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/pip
	@echo "Installing gpuboost[$(EXTRAS_$*)] into $(VENV)"
	@$(VENV)/bin/python -m pip install --quiet $(addprefix --constraint=,$(CONSTRAINTS)) --editable ".[$(EXTRAS_$*)]"
	@touch $@

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
