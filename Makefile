# Aim and CompressAI need Python 3.10 to 3.12. Name another one with `make demo PYTHON=...`.
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin

.PHONY: demo test quick lint reference gpu

demo: .venv/.installed
	$(BIN)/python -m compressai_runner.train --config conf/demo.yaml

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

quick: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow'

# After a change to a public name or docstring.
reference: .venv/.installed-dev
	$(BIN)/python tools/reference.py
	PYTHONPATH=tools $(BIN)/python tests/test_public.py

# On a machine with a GPU: make gpu [PHOTOS=folder KODAK=folder] [PARTS="doctor tests"]
gpu: .venv/.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'pytest>=8'
	$(BIN)/python tools/gpu.py $(PARTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "No Python 3.10 to 3.12 found; run make PYTHON=/path/to/one"; exit 2; }
	$(PYTHON) -m venv .venv

# pip 24.1 and later refuse Catalyst's wheel for a typo in its metadata. An older uv takes it, but
# ignores pip.conf, where a cluster names its mirror. So .venv gets the last pip that works.
define install
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'pip<24.1'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable $(1)
	@touch $@ .venv/.installed
endef

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(call install,.)

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(call install,'.[dev]')
