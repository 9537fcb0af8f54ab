# Aim and CompressAI need Python 3.10 to 3.12. Name another one with `make demo PYTHON=...`.
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin

.PHONY: demo test lint gpu

demo: .venv/.installed
	$(BIN)/python -m compressai_runner.train --config conf/quickstart.yaml

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# On a machine with a GPU: make gpu PHOTOS=folder KODAK=folder
gpu: .venv/.installed-dev
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(BIN)/pytest -m gpu
	$(BIN)/python tools/benchmark.py --device cuda --photos "$(PHOTOS)" --kodak "$(KODAK)"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "No Python 3.10 to 3.12 found; run make PYTHON=/path/to/one"; exit 2; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
