PYTHON ?= python3
VENV ?= .venv
MARKS ?= not slow and not thorough
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 2 --maxschedchunk 1 -m '$(MARKS)'
LASAGNE = $(abspath $(VENV))/Lasagne-0.1

.PHONY: demo test test-all lint

demo: $(VENV)/.base
	$(BIN)/symfx train pi_mnist --epochs 10 --out symfx-results/demo

test: $(VENV)/.test
	$(PYTEST)

# Tests that need Chromium or mpiexec skip without them.
test-all: MARKS =
test-all: $(VENV)/.oracles
	PYTHONPATH=$(LASAGNE) $(PYTEST)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/.base: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	$(BIN)/python -m pip install --quiet --editable '.[cuda]' nvidia-cuda-nvdisasm \
		|| echo "numba-cuda cannot be installed here, so the CUDA tests will be skipped."
	touch $@

# Only Lasagne's source package has its tests. Lasagne and Keras are run on symfx.compat.
$(VENV)/.oracles: $(VENV)/.test
	$(BIN)/python -m pip install --quiet 'torch==2.13.0' --editable '.[oracles]'
	$(BIN)/python -m pip install --quiet --upgrade setuptools mock h5py pyyaml six
	$(BIN)/python -m pip install --quiet --no-deps Keras==2.3.1 Keras-Applications Keras-Preprocessing
	$(BIN)/python -m pip download --quiet --no-deps --no-binary Lasagne --dest $(VENV) Lasagne==0.1
	tar -xf $(LASAGNE).tar.gz -C $(VENV)
	touch $@

$(VENV)/.lint: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@
