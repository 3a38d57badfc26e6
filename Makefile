PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The scenarios start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-pytest8 bench bench-tolerances bench-kills
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/pytest tests/examples --widths 1,8 -v

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pytest 8 goes in a folder ahead of the environment, which saves installing torch twice.
test-pytest8: $(VENV)/.has-test
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/pytest8 "pytest>=8,<9"
	PYTHONPATH=$(abspath $(VENV))/pytest8 $(BIN)/python -m pytest -n 2 --dist worksteal tests/scenarios

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py

bench-tolerances: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python benchmarks/tolerances.py

bench-kills: $(VENV)/.has-project
	$(BIN)/python benchmarks/kills.py

$(VENV)/.has-project: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-project
	$(BIN)/pip install -q --group $*
	touch $@
