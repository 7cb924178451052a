PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := pipeline store stages trainer scripts

.PHONY: demo test lint types

demo: $(VENV)/.installed
	$(BIN)/headrace train

test: $(VENV)/.developing
	$(BIN)/pytest -n 2

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy needs the namespace package's name on disk.
types: $(VENV)/.developing
	mkdir -p build/typed/headrace
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/typed/headrace/$$folder; done
	MYPYPATH=build/typed $(BIN)/mypy -p headrace

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[all,test,lint]'
	touch $@
