PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The tools that these targets start must find this environment's kernel first.
export PATH := $(BIN):$(PATH)

.PHONY: demo lab test test-versions lint pictures bench

demo: $(VENV)/.has-demo
	$(BIN)/python scripts/demo.py

lab: $(VENV)/.has-lab
	$(BIN)/jupyter lab notebooks/tour.ipynb

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2

# The oldest and newest Python at hand, or another pair: make test-versions ARGS="3.12 8"
test-versions:
	$(PYTHON) scripts/versions.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-dev
	$(BIN)/python benchmarks/speed.py

pictures: $(VENV)/.has-dev
	$(BIN)/python scripts/pictures.py

# torch goes first, by exact version, so that no other package picks a release for it.
$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml $(VENV)/.has-torch
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
