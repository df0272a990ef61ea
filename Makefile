PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

# Everything goes under kqn-runs/, and the model is registered as kqn-demo.
demo: setup
	$(BIN)/kqn-dist tune --set rnn=gru,lstm --promote
	$(BIN)/kqn-dist simulate --students 500 --first-student 100001 --out kqn-runs/demo/class.csv --overwrite
	$(BIN)/kqn-dist score kqn-runs/demo/class.csv --model models:/kqn-demo@champion --recommend 3 --out kqn-runs/demo/scores --overwrite

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
