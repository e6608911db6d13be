# Each target does its own set-up. Narrow a test run with PYTEST_ARGS="tests/torch_side/test_cuda.py -x".
PYTHON ?= python3
VENV ?= .venv
BUILD_DIR ?= build
# The extras that the other rows of the matrix get. Tests skip what they cannot import.
EXTRAS ?= test,clients

BIN := $(abspath $(VENV))/bin
SCRATCH := $(abspath $(BUILD_DIR))
NATIVE := pyproject.toml $(wildcard cpp/*)
SOURCES := $(wildcard torch2jax/*.py* torch2jax/*/*.py torch2jax/*/*/*.py)
# Without -P, the checkout's torch2jax/ would shadow the installed one, which holds `_native`.
PYTEST = -P -m pytest $(PYTEST_ARGS)
# One process for each core. OpenMP's idle threads must then sleep: spinning, they would take the
# cores from the other processes.
JOBS ?= auto
SPREAD = OMP_WAIT_POLICY=passive $(1) -P -m pytest -n $(JOBS) --maxprocesses 4
QUICK = $(SPREAD) --dist worksteal -m "not slow" $(PYTEST_ARGS)

.PHONY: test test-slow test-unoptimized conformance zoo demo lint docs bench wheel sanitize matrix matrix-torch2.10 matrix-torch2.16
.PHONY: gpu-rehearsal gpu-compile gpu-check
.NOTPARALLEL:

test: $(VENV)/.with-dev
	$(call QUICK,$(BIN)/python)

test-slow: $(VENV)/.with-dev $(VENV)/.with-zoo
	$(call SPREAD,$(BIN)/python) --dist loadgroup -m slow $(PYTEST_ARGS)

test-unoptimized: $(VENV)/.with-dev
	TORCH2JAX_DISABLE=all $(call QUICK,$(BIN)/python)

# A run goes on where the last one stopped. Delete $(BUILD_DIR)/conformance to start afresh.
conformance: $(VENV)/.with-dev
	cd tests && $(BIN)/python -m conformance --results $(SCRATCH)/conformance $(ARGS)

# Like `conformance`, it resumes. Delete $(BUILD_DIR)/zoo to start afresh.
zoo: $(VENV)/.with-zoo
	cd tests && $(BIN)/python -m zoo --results $(SCRATCH)/zoo $(ARGS)

demo: $(VENV)/.with-demo
	$(BIN)/python examples/point_clouds.py $(ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy torch2jax
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.with-dev
	$(BIN)/mkdocs build --strict

# wrap-torch2jax compiles at first use, with the ninja on PATH.
bench: $(VENV)/.with-bench
	PATH="$(BIN):$$PATH" $(BIN)/python benchmarks/run.py $(ARGS)

# The wheel is built from the sdist, which checks both. `repair` gives it its manylinux tag.
wheel: $(VENV)/.with-dev
	rm -rf $(SCRATCH)/wheel
	$(BIN)/python -m build --outdir $(SCRATCH)/wheel
	$(BIN)/auditwheel show $(SCRATCH)/wheel/*.whl
	PATH="$(BIN):$$PATH" $(BIN)/auditwheel repair --wheel-dir dist $(SCRATCH)/wheel/*.whl
	cp $(SCRATCH)/wheel/*.tar.gz dist

$(VENV)/.with-%: $(NATIVE) constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

# A second environment borrows the first one's packages, but not its editable handler.
# ASan must find libstdc++ at start-up to intercept exceptions. Python itself leaks at exit, and
# the default quarantine of freed memory would look like growth to the tests that measure it.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
sanitize: $(VENV)/.with-dev
	$(BIN)/python -m venv --clear --without-pip $(SCRATCH)/sanitize
	$(BIN)/python -m pip --python $(SCRATCH)/sanitize install --no-deps . \
	  -C cmake.define.TORCH2JAX_SANITIZE=ON -C cmake.build-type=RelWithDebInfo -C install.strip=false
	$(BIN)/python $(SITE) > "$$($(SCRATCH)/sanitize/bin/python $(SITE))/borrowed.pth"
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:allocator_may_return_null=1 \
	  UBSAN_OPTIONS=print_stacktrace=1 $(SCRATCH)/sanitize/bin/python $(PYTEST) --capture=sys

# The first row is `test`, with the versions in constraints.txt. The others need micromamba.
matrix: test matrix-torch2.10 matrix-torch2.16
	@$(BIN)/python -V | grep -q " 3.11" || echo "Note: the first row ran on $$($(BIN)/python -V), not 3.11."

# conda-forge's CPU build saves a download of CUDA. It has none of torch 2.16.
$(SCRATCH)/torch2.10/bin/python: CONDA := python=3.12 pytorch-cpu=2.10
$(SCRATCH)/torch2.16/bin/python: CONDA := python=3.13
matrix-torch2.10: PINS := "torch==2.10.*" jax==0.12.1 jaxlib==0.12.1
matrix-torch2.16: PINS := "torch==2.16.*" jax==0.12.2 jaxlib==0.12.2
# Flax 0.12.12 does not import beside jax 0.12.2, nor do MONAI and PyPose without TorchScript.
matrix-torch2.16: UNUSABLE := flax monai pypose

matrix-torch2.10: $(SCRATCH)/torch2.10/.wheel
matrix-torch2.16: $(SCRATCH)/torch2.16/.wheel
matrix-torch2.10 matrix-torch2.16: matrix-%: $(SCRATCH)/%/bin/python
	$< -m pip install $(PINS) "$$(ls $(SCRATCH)/$*/wheel/*.whl)[$(EXTRAS)]"
	$< -m pip install --force-reinstall --no-deps $(SCRATCH)/$*/wheel/*.whl
	$(if $(UNUSABLE),$< -m pip uninstall --yes $(UNUSABLE))
	$(call QUICK,$<)

$(SCRATCH)/%/bin/python:
	micromamba create -y -q -p $(SCRATCH)/$* --override-channels -c conda-forge pip $(CONDA)

$(SCRATCH)/%/.wheel: $(NATIVE) $(SOURCES) | $(SCRATCH)/%/bin/python
	rm -rf $(@D)/wheel
	$| -m pip wheel --no-deps --wheel-dir $(@D)/wheel .
	touch $@

# The CUDA path on simulated GPUs: first its own tests, which must reach every line and branch of
# it, then the suites. This is no GPU run.
REHEARSED := $(addprefix tests/,jax_side/test_transformations.py jax_side/test_sharding.py \
  api/test_modules.py api/test_module_features.py runtime/test_safety.py programs/test_tape.py \
  programs/test_vmap.py programs/test_captured_state.py torch_side/test_random.py \
  torch_side/test_row_draws.py)
gpu-rehearsal: export JAX_PLATFORMS := cpu
gpu-rehearsal: export COVERAGE_FILE := $(SCRATCH)/coverage
gpu-rehearsal: $(VENV)/.with-dev
	$(BIN)/python -P -m coverage run -m pytest --rehearse tests/rehearsal
	$(BIN)/python -m coverage report
	$(call QUICK,$(BIN)/python) --rehearse $(REHEARSED)

# XLA's own GPU compiler, for H100s that are not there. This is no GPU run either. The versions of
# jax are the oldest, one whose compiler repeats a call next to a slice, and the newest.
GPU_COMPILERS ?= 0.10.2 0.11.2 0.12.1
gpu-compile: $(addprefix gpu-compile-,$(GPU_COMPILERS))

gpu-compile-%: $(SCRATCH)/jax-%/.installed $(SCRATCH)/torch2.10/.wheel
	$(<D)/bin/python -m pip install --quiet --force-reinstall --no-deps $(SCRATCH)/torch2.10/wheel/*.whl
	JAX_PLATFORMS=cpu $(<D)/bin/python $(PYTEST) tests/gpu_compile/programs.py

# Each borrows the matrix's CPU torch. The plugin needs `ptxas` and libdevice, but no CUDA library.
.PRECIOUS: $(SCRATCH)/jax-%/.installed
$(SCRATCH)/jax-%/.installed: | $(SCRATCH)/torch2.10/bin/python
	$| -m venv --clear --system-site-packages --without-pip $(@D)
	$(@D)/bin/python -m pip install --no-compile $(addsuffix ==$*,jax jaxlib jax-cuda13-plugin) \
	  "nvidia-cuda-nvcc==13.0.*" "nvidia-nvvm==13.0.*" pytest pytest-timeout optax flax equinox
	touch $@

# On a GPU, the most telling first. Each part ends within ten minutes, and logs as it goes. None
# needs a network: they use the packages that $(PYTHON) has.
GPU_PARTS := gpu-order gpu-suites gpu-bench gpu-zoo gpu-slow
RESULTS ?= $(SCRATCH)/gpu-results
# Interrupted, pytest still prints the failures so far.
LOGGED = mkdir -p $(RESULTS) && timeout -s INT -k 20 480 $(PYTHON) $(1) 2>&1 | tee $(RESULTS)/$@.log
# A test that hangs or crashes costs one process, which pytest-xdist replaces.
ON_GPU = $(call LOGGED,-P -m pytest -v --timeout 200 --max-worker-restart 99 $(1) $(PYTEST_ARGS))
.PHONY: gpu-seen $(GPU_PARTS)

gpu-check:
	$(MAKE) --keep-going $(GPU_PARTS)

$(GPU_PARTS): gpu-seen $(SCRATCH)/gpu/.built
$(GPU_PARTS): SHELL := bash
$(GPU_PARTS): .SHELLFLAGS := -o pipefail -c
$(GPU_PARTS): export PYTHONPATH := $(SCRATCH)/gpu$(if $(PYTHONPATH),:$(PYTHONPATH))
$(GPU_PARTS): export PYTHONUNBUFFERED := 1
$(GPU_PARTS): export XLA_PYTHON_CLIENT_PREALLOCATE := false
$(GPU_PARTS): export HF_HUB_OFFLINE := 1
gpu-suites gpu-zoo gpu-slow: export OMP_NUM_THREADS := 2

gpu-order:
	$(call ON_GPU,-n 1 tests/torch_side/test_cuda.py)

gpu-suites:
	$(call ON_GPU,-n $(JOBS) --maxprocesses 12 --dist worksteal -m "not slow and not cuda")

gpu-bench:
	$(call LOGGED,benchmarks/run.py --quick --only "step$$" $(ARGS))

gpu-zoo:
	$(call ON_GPU,-n $(JOBS) --maxprocesses 8 --dist loadgroup tests/zoo/test_slice.py)

gpu-slow:
	$(call ON_GPU,-n $(JOBS) --maxprocesses 8 --dist loadgroup -m "slow and not cuda" --ignore tests/zoo)

gpu-seen:
	$(PYTHON) -c "import jax, sys, torch; \
	  seen = {'JAX': jax.default_backend() == 'gpu', 'torch': torch.cuda.is_available()}; \
	  sys.exit('; '.join(f'{name} sees no GPU' for name in seen if not seen[name]) or 0)"

$(SCRATCH)/gpu/.built: $(NATIVE) $(SOURCES)
	rm -rf $(@D)
	$(PYTHON) -m pip install --no-index --no-deps --no-build-isolation --target $(@D) .
	touch $@
