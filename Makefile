PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SERVERS_INSTALLED := $(VENV)/.servers-installed
EXTRAS := dev,heif,jxl,mp4,opencv,text,video,xarray
SERVER_EXTRAS := ray,s3,servers
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# The two test processes' idle threads must not spin on each other's cores.
TWO_PYTESTS := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2
PIP_LOG := $(VENV)/pip.log

# pip prints hundreds of lines, so they go to a log. If pip fails, the end of the log says why.
pip_install = $(BIN)/pip install --constraint constraints.txt $(1) >$(PIP_LOG) 2>&1 || \
	{ tail -n 25 $(PIP_LOG); echo "pip failed. Its whole output is in $(PIP_LOG)."; exit 1; } >&2
apt_install = { $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install --yes $(1); }

export DAGSTER_DISABLE_TELEMETRY := 1
# The tests start hundreds of interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-slow test-servers test-published gpu-check lint install ffmpeg constraints

demo: $(INSTALLED)
	$(BIN)/latent-assets demo

ui: $(INSTALLED)
	$(BIN)/latent-assets ui

test: $(INSTALLED) ffmpeg
	$(TWO_PYTESTS) --dist loadfile

test-slow: $(INSTALLED) ffmpeg
	$(TWO_PYTESTS) --dist worksteal -m slow

# These tests run in a network of their own, where no server can reach anything but loopback.
test-servers: $(SERVERS_INSTALLED)
	unshare --map-root-user --net $(BIN)/pytest -m servers

test-published: $(INSTALLED)
	$(BIN)/pytest -m published_weights -rs

# This target installs nothing, since a GPU machine may be offline and have a torch of its own.
gpu-check:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) benchmarks/speed/gpu_check.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# The tests make their videos with this program, and compare our frames with its own.
ffmpeg:
	@command -v ffmpeg >/dev/null || $(call apt_install,--no-install-recommends ffmpeg)

# This target does not install the project, because the old pins may no longer fit pyproject.toml.
constraints:
	@$(PYTHON) -m venv $(VENV)
	@$(call pip_install,uv)
	$(BIN)/python scripts/renew_constraints.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	@echo "pip is setting up $(VENV), which takes a few minutes. Its output goes to $(PIP_LOG)."
	@$(PYTHON) -m venv $(VENV)
	@$(call pip_install,--editable '.[$(EXTRAS)]')
	@touch $@

$(SERVERS_INSTALLED): $(INSTALLED)
	@echo "pip is adding the test servers to $(VENV). Its output goes to $(PIP_LOG)."
	@$(call pip_install,--editable '.[$(SERVER_EXTRAS)]')
	command -v chromium || command -v chromium-browser || $(call apt_install,chromium)
	touch $@
