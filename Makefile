# PYTHON makes the virtual environments. Only they pin torch.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
NEWEST_VENV ?= .venv-newest
TORCH_VENV ?= .venv-torch
PROGRAMS_VENV ?= .venv-programs
MAMBA ?= micromamba
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist worksteal
SAMPLES := tests/ops/test_torch_data.py
CORE_TESTS := tests/native/test_core.py tests/tensors tests/kernels tests/recovery/test_errors.py \
	tests/ops/test_programs.py tests/session/test_interruptions.py tests/patches/test_saving.py \
	tests/runtime/test_random.py tests/test_saved.py
CPP := $(wildcard remotedev/native/csrc/* tests/cuda/null/*.h tests/cuda/null/*.cpp)

.PHONY: demo test test-slow test-samples test-as-cuda test-fallback test-cuda test-newest test-gpu test-all \
	test-torch test-programs test-mac test-with test-mixed lint bench bench-null

$(VENV)/.ready: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[test,lint,bench]'
	$(BIN)/python -m compileall -q remotedev  # For the many processes that tests start.
	touch $@

$(CUDA_VENV)/.ready: setup.cfg
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet torch==2.14.1 --editable '.[test,test-cuda]'
	touch $@

# It leaves remotedev out, so that it can download while tests run in this folder.
$(NEWEST_VENV)/.ready:
	$(PYTHON) -m venv $(NEWEST_VENV)
	PIP_CONSTRAINT=/dev/null $(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade torch \
		hypothesis numpy psutil pytest pytest-timeout pytest-xdist safetensors
	touch $@

# The oldest torch that we support is the closest to the tests that conda-forge has.
$(TORCH_VENV)/.ready: setup.cfg
	$(MAMBA) create -qy -p $(abspath $(TORCH_VENV)) -c conda-forge python=3.11 pip \
		'pytorch=2.10.0=cpu_mkl_py311*_102'
	$(TORCH_VENV)/bin/python -m pip install --quiet --editable '.[test-torch]'
	touch $@

# PyPI has no torchvision for a CPU build of torch on Linux.
$(PROGRAMS_VENV)/.ready: setup.cfg tests/programs/requirements.txt tests/programs/constraints.txt
	$(MAMBA) create -qy -p $(abspath $(PROGRAMS_VENV)) -c conda-forge python=3.11 pip \
		'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
	$(PROGRAMS_VENV)/bin/python -m pip install --quiet --editable . -r tests/programs/requirements.txt
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.ready
	$(BIN)/python $(PYTEST) -m 'not slow' --ignore $(SAMPLES) $(ARGS)

# The tests that start processes of their own, or move gigabytes. Many of them mostly wait.
test-slow: $(VENV)/.ready
	$(BIN)/python $(PYTEST) -n 3 -m slow --ignore $(SAMPLES) $(ARGS)

# Torch's own samples: at least one of every operator.
test-samples: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(SAMPLES) $(ARGS)

# The tests that use a device, again in CUDA mode.
test-as-cuda: $(VENV)/.ready $(CUDA_VENV)/.ready
	$(BIN)/python $(PYTEST) --as-cuda -m 'not slow' $(ARGS)
	$(CUDA_VENV)/bin/python $(PYTEST) --as-cuda tests/cuda tests/libraries $(ARGS)

# The core tests as on a machine with no compiler.
test-fallback: $(VENV)/.ready
	REMOTEDEV_NATIVE=0 $(BIN)/python $(PYTEST) -m 'not slow' $(CORE_TESTS) $(ARGS)

# A CUDA build of torch on GPUs that compute nothing, and other libraries. It needs Linux and g++, and no GPU.
test-cuda: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python $(PYTEST) tests/cuda tests/libraries $(ARGS)
	$(CUDA_VENV)/bin/python -m pytest --no-triton tests/cuda/test_triton.py $(ARGS)

# The torch that a new user gets.
test-newest: $(NEWEST_VENV)/.ready
	PIP_CONSTRAINT=/dev/null $(NEWEST_VENV)/bin/python -m pip install --quiet --editable .
	$(NEWEST_VENV)/bin/remotedev doctor > $(NEWEST_VENV)/doctor.txt
	cat $(NEWEST_VENV)/doctor.txt && grep -q 'core  *compiled' $(NEWEST_VENV)/doctor.txt
	$(NEWEST_VENV)/bin/python $(PYTEST) -m 'not slow' tests/native/test_core.py tests/tensors \
		tests/ops/test_programs.py tests/patches $(ARGS)

# Torch's own tests, unchanged, in CUDA mode.
test-torch: $(TORCH_VENV)/.ready
	$(TORCH_VENV)/bin/python -m tests.upstream $(ARGS)

# Other people's libraries, from a CPU build of torch.
test-programs: $(PROGRAMS_VENV)/.ready
	$(PROGRAMS_VENV)/bin/python -m tests.programs $(ARGS)

# Compiles and links the core for an Apple silicon Mac. It runs no Mac code.
test-mac: $(VENV)/.ready
	$(BIN)/python -m tests.mac $(ARGS)

# For a machine with a real GPU. It uses PYTHON as it is, and no network.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

# Everything, with every sample, seed and moment where `test` takes a slice.
test-all: $(VENV)/.ready
	$(BIN)/python $(PYTEST) --full $(ARGS)

# Against the torch of another interpreter, which is left as it is: make test-with PYTHON=path
test-with:
	$(PYTHON) -m venv --clear --system-site-packages build/other
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$(build/other/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	build/other/bin/python -c 'import torch; print("torch", torch.__version__)'
	build/other/bin/python -m pip install --quiet --editable '.[test]'
	build/other/bin/python $(PYTEST) -m 'not slow' --ignore $(SAMPLES) $(ARGS)

# The operator samples with another torch at each end: make test-mixed WORKER=path [CLIENT=path]
CLIENT ?= $(BIN)/python
test-mixed: $(VENV)/.ready
	'$(CLIENT)' $(PYTEST) $(SAMPLES) --worker-python '$(WORKER)' --full \
		--samples 3 -k 'float32-plain or strided or channels' $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python -c 'import subprocess, sys; from remotedev.protocol import toolchain; sys.exit( \
		subprocess.call([*sys.argv[1:], "--", *toolchain.compile_flags()]))' \
		$(BIN)/clang-tidy --quiet remotedev/native/csrc/*.cpp

bench: $(VENV)/.ready
	$(if $(DEVICE),,$(BIN)/python -m pip install --quiet ray)
	$(BIN)/python -m benchmarks $(if $(DEVICE),--device '$(DEVICE)') $(ARGS)

bench-null: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m benchmarks --section null-gpu $(ARGS)
