PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

export DAGSTER_DISABLE_TELEMETRY := 1

.PHONY: demo ui test test-servers test-published lint install

demo: $(INSTALLED)
	$(BIN)/latent-assets demo

ui: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" dagster dev

test: $(INSTALLED)
	$(BIN)/pytest

test-servers: $(INSTALLED)
	$(BIN)/pytest -m servers

test-published: $(INSTALLED)
	$(BIN)/pytest -m published_weights -rs

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,heif,mp4]'
	touch $@
