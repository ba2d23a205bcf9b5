PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo setup test lint

demo: setup
	$(BIN)/hvdlaunch train --device cpu --ranks 2

setup: .venv/installed
	$(BIN)/hvdlaunch setup

# The system's packages come first, so that Horovod is built with MPI.
test: .venv/installed-dev
	tests/prepare.sh system
	$(MAKE) setup lint
	tests/prepare.sh environments
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: setup.cfg
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("hvdlaunch needs Python 3.10 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
