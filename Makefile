PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SERVERS_INSTALLED := $(VENV)/.servers-installed
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# Their idle threads must not spin on each other's cores.
TWO_PYTESTS := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2

export DAGSTER_DISABLE_TELEMETRY := 1
# The tests start hundreds of interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-slow test-servers test-published gpu-check lint install

demo: $(INSTALLED)
	$(BIN)/latent-assets demo

ui: $(INSTALLED)
	$(BIN)/latent-assets ui

test: $(INSTALLED)
	$(TWO_PYTESTS) --dist loadfile

test-slow: $(INSTALLED)
	$(TWO_PYTESTS) --dist worksteal -m slow

# In a network of their own, where no server can reach anything but loopback.
test-servers: $(SERVERS_INSTALLED)
	unshare --map-root-user --net $(BIN)/pytest -m servers

test-published: $(INSTALLED)
	$(BIN)/pytest -m published_weights -rs

gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/speed/gpu_check.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,heif,mp4,text]'
	touch $@

$(SERVERS_INSTALLED): $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[ray,s3,servers]'
	command -v chromium || command -v chromium-browser || \
		{ $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install --yes chromium; }
	touch $@
