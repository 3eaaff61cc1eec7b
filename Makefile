PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each end-to-end test runs a Ray cluster of its own, and spends much of its time waiting.
JOBS ?= 2

.PHONY: install demo test test-slow lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/slime-run demo

test: install
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m 'not slow'

test-slow: install
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m 'slow and not alone'
	$(BIN)/pytest -m alone

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
