# PYTHON makes the virtual environment. Only that environment pins torch.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo test test-all test-with lint bench

$(VENV)/.ready: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[test,lint,bench]'
	touch $@

demo: $(VENV)/.ready
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.ready
	$(BIN)/python $(PYTEST) $(ARGS)

# All of torch's operator, module and optimizer data, where `test` takes a slice.
test-all: $(VENV)/.ready
	$(BIN)/python $(PYTEST) --full tests/test_torch_data.py $(ARGS)

# Against the torch of another interpreter, which is left as it is: make test-with PYTHON=path
test-with:
	$(PYTHON) -m venv --clear --system-site-packages build/other
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		> "$$(build/other/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	build/other/bin/python -c 'import torch; print("torch", torch.__version__)'
	build/other/bin/python -m pip install --quiet --editable '.[test]'
	build/other/bin/python $(PYTEST) $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.ready
	$(BIN)/python -m benchmarks $(if $(DEVICE),--device '$(DEVICE)') $(ARGS)
