PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: setup demo test test-quick lint pin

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

# Tests that start Ray need both cores of a small machine. The others run two at a time.
PYTEST := $(BIN)/python -m pytest
IN_PAIRS := OMP_WAIT_POLICY=PASSIVE $(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: setup
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(IN_PAIRS) -m "not ray"
	$(PYTEST) -m ray
endif

test-quick: setup
	$(IN_PAIRS) -m "not ray and not services and not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After upgrading packages in .venv: pin what is installed, and give the manifests Ray's version.
pin:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
	sed -i "s/rayVersion: \"[^\"]*\"/rayVersion: \"$$(sed -n 's/^ray==//p' constraints.txt)\"/" k8s/base/raycluster.yaml
