# Each target does its own set-up, in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

# With no GPU to use, the version that Tilewright is developed on is installed; with one, any CUDA build will do.
TORCH ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),torch,torch==2.13.0)

# Where PYTHON already has a recent CUDA build, the environment borrows it instead of fetching gigabytes again.
HOME_OF_TORCH = $(shell $(PYTHON) -c "import torch; assert torch.version.cuda and torch.__version__ >= '2.11'; print(torch.__path__[0] + '/..')" 2>/dev/null)
SITE_PACKAGES = "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"

PYTEST := -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal
NEWEST := .venv-newest

.PHONY: demo test test-newest lint

demo: .venv/.installed
	$(BIN)/python -m tilewright demo

test: .venv/.installed-dev
	$(BIN)/python $(PYTEST) $(ARGS)

# Each run upgrades everything, to what a fresh install would get today.
test-newest: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(NEWEST)
	$(BIN)/uv pip install --python $(NEWEST) --upgrade --editable ".[dev]"
	$(NEWEST)/bin/python $(PYTEST) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv
	echo "$(HOME_OF_TORCH)" > $(SITE_PACKAGES)/borrowed-torch.pth

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
