PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each other platform is built once, under this folder.
PLATFORMS ?= build/platforms
UPGRADES = 2024 mkl arm
# The scenarios start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# One more worker than two cores, since the scenarios often wait for their processes.
WORKERS ?= -n 3 --dist worksteal

.PHONY: demo test test-quick test-thorough lint test-pytest8 test-builds
.PHONY: bench bench-tolerances bench-upgrades bench-edits bench-review bench-kills
.PHONY: bench-accuracy bench-mutants
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/pytest tests/examples --widths 1,8 -v
	tests/examples/branch/review $(abspath $(BIN))/python

test: $(VENV)/.has-test
	$(BIN)/pytest $(WORKERS) -m "not thorough"

test-thorough: $(VENV)/.has-test
	$(BIN)/pytest $(WORKERS) -m thorough

test-quick: $(VENV)/.has-test
	$(BIN)/pytest $(WORKERS) -m "not slow"

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pytest 8 goes in a folder ahead of the environment, which saves installing torch twice.
test-pytest8: TESTS ?= tests/scenarios
test-pytest8: $(VENV)/.has-test
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/pytest8 "pytest>=8,<9"
	PYTHONPATH=$(abspath $(VENV))/pytest8 $(BIN)/python -m pytest $(WORKERS) $(TESTS)

test-builds: $(VENV)/.has-test $(VENV)/.has-builds
	NUMGOLD_ALL_BUILDS=1 $(BIN)/pytest -n 2 tests/scenarios/rerun/test_compiled.py

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/text.py

bench-tolerances: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python benchmarks/tolerances.py
	$(BIN)/python benchmarks/chaos.py

bench-upgrades: $(VENV)/.has-test $(VENV)/.has-bench $(UPGRADES:%=$(PLATFORMS)/%/.built)
	$(BIN)/python benchmarks/upgrades.py $(UPGRADES:%=$(abspath $(PLATFORMS))/%/bin/python)
	$(BIN)/python benchmarks/libraries.py $(PLATFORMS)/2024/bin/python

bench-accuracy: $(VENV)/.has-test
	$(BIN)/python benchmarks/accuracy.py

bench-edits: $(VENV)/.has-test
	$(BIN)/python benchmarks/edits.py

bench-review: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/pip download -q --no-deps --no-binary pvlib,tensorly -d build/suites \
		pvlib==0.15.0 tensorly==0.9.0
	$(BIN)/python benchmarks/review.py build/suites

bench-mutants: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python benchmarks/mutants.py

bench-kills: $(VENV)/.has-project
	$(BIN)/python benchmarks/kills.py

$(VENV)/.has-project: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	touch $@

# Compiling every module of torch, JAX and transformers would take longer than installing them.
$(VENV)/.has-%: $(VENV)/.has-project
	$(BIN)/pip install -q --no-compile --group $*
	touch $@

# Other versions and platforms: see docs/development/platforms.md.
.PHONY: test-newest test-oldest test-pytest90 test-arm test-windows test-gpu gpu-wheels
.PRECIOUS: $(PLATFORMS)/%/.built

CORE_TESTS = tests/check tests/record tests/runtime tests/environment $(patsubst %,tests/scenarios/%.py, \
	check/test_assert_golden check/test_environments check/test_formats cli/test_command \
	record/test_recording rerun/test_calibration)
test-oldest: TESTS ?= $(CORE_TESTS) tests/compare tests/divergence tests/store tests/test_live.py
test-arm test-windows: TESTS ?= $(CORE_TESTS)
test-newest: TESTS ?= $(WORKERS)
test-pytest90: TESTS ?= $(WORKERS) tests/scenarios

test-oldest test-arm test-windows: test-%: $(PLATFORMS)/%/.built
	platforms/run-tests $(abspath $(PLATFORMS))/$*/bin/python $(TESTS)

BARE_TESTS = tests/edits/test_search.py $(patsubst %,tests/scenarios/%.py, check/test_across \
	check/test_gaps cli/test_command record/test_recording reports/test_red_runs \
	rerun/test_against rerun/test_subprocesses rerun/test_other_python rerun/test_review)
test-newest: $(PLATFORMS)/newest/.built
	platforms/run-tests $(abspath $(PLATFORMS))/newest/bin/python $(TESTS)
	PYTHONPATH=$(CURDIR) $(PLATFORMS)/newest/bare/bin/python -m pytest -n 2 $(BARE_TESTS)

test-pytest90: $(VENV)/.has-test
	$(BIN)/pip install -q --upgrade --no-deps --target $(PLATFORMS)/pytest90 "pytest==9.0.*"
	PYTHONPATH=$(abspath $(PLATFORMS))/pytest90:$(CURDIR) $(BIN)/python -m pytest $(TESTS)

$(PLATFORMS)/%/.built: pyproject.toml platforms/build-% platforms/install-wheels \
		platforms/requirements.py | $(VENV)/.has-project
	platforms/build-$* $(PLATFORMS)/$* $(BIN)/python
	touch $@

# With the GPU machine's own Python, since its torch is the one that has CUDA.
test-gpu:
	platforms/run-gpu $(PYTHON) build/gpu-wheels

GPU_PYTHON ?= 3.12
gpu-wheels: $(VENV)/.has-project
	rm -rf build/gpu-wheels
	$(BIN)/pip wheel -q --no-deps -w build/gpu-wheels .
	$(BIN)/python platforms/requirements.py --small | $(BIN)/pip download -q -r /dev/stdin --no-deps \
		--only-binary :all: --python-version $(GPU_PYTHON) -d build/gpu-wheels
