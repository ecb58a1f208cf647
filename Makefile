PYTHON ?= python3
VENV ?= .venv
MARKS ?= not slow and not thorough
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/symfx train pi_mnist --epochs 10

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --maxschedchunk 1 -m '$(MARKS)'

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

$(VENV)/.lint: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@
