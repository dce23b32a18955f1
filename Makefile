PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE = $(shell git ls-files '*.h' '*.c' '*.cc' '*.cu' '*.hip')

.PHONY: demo test lint format setup

# PyTorch's CUDA build brings no nvcc, and without one a GPU would get no tuned kernel.
demo: setup
	@if nvidia-smi -L >/dev/null 2>&1; then VENV=$(VENV) .ci/install/nvcc.sh; fi
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .
	@$(BIN)/clang-format -i $(NATIVE)

setup: $(VENV)/.opforge

$(VENV)/.requirements: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

# An editable install compiles the caller in place, so it is redone when the caller's sources change.
$(VENV)/.opforge: $(VENV)/.requirements pyproject.toml hatch_build.py \
		$(wildcard src/opforge/runtime/core/* src/opforge/*/native/* src/opforge/*/*/native/*) \
		src/opforge/include/opforge/abi.h
	$(BIN)/pip install -q --no-build-isolation -e .
	touch $@
