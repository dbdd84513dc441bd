PYTHON ?= python3
VENV ?= .venv
DATASETS ?= ../shared/datasets
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=worksteal
MODEL_TESTS := $(wildcard tests/models/test_local*.py)
CORE_TESTS := $(addprefix tests/,config core loop runner session tools project/test_examples.py)

.PHONY: demo test test-all test-full test-long test-core test-wheel test-git-url lint format docs bench evals evals-tool-search evals-whatif crash cluster soak simulate fuzz mutants surface pins

demo: $(VENV)/.installed
	@$(BIN)/python examples/demo.py

# Hundreds of processes import the source, so it is compiled even if PYTHONDONTWRITEBYTECODE is set.
test: $(VENV)/.installed-test
	$(BIN)/python -m compileall -q src crash simulation
	$(BIN)/python -m pytest --quick $(PARALLEL)

test-all: test test-full test-long

# llama.cpp's threads wait for each other, so its tests get every core to themselves.
test-full: $(VENV)/.installed
	$(BIN)/python -m compileall -q src crash simulation
	$(BIN)/python -m pytest -m 'full and not long' $(PARALLEL) $(addprefix --ignore=,$(MODEL_TESTS))
	$(BIN)/python -m pytest -m 'not long' $(MODEL_TESTS)

# The slowest tests, which CI leaves out. Most repeat one that it runs, over another protocol.
test-long: $(VENV)/.installed
	$(BIN)/python -m pytest -m long $(PARALLEL) $(addprefix --ignore=,$(MODEL_TESTS))
	$(BIN)/python -m pytest -m long $(MODEL_TESTS)

# The quick tests that depend most on Python's asyncio and typing, or on the packages of `dev`.
test-core: $(VENV)/.installed
	$(BIN)/python -m pytest --quick $(PARALLEL) $(CORE_TESTS)

# Builds the wheel, and runs a session and the service from it in an empty environment.
test-wheel:
	$(PYTHON) tests/wheel_check.py

# Does the same with the last commit, which pip installs from a git URL.
test-git-url:
	$(PYTHON) tests/wheel_check.py --git

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Builds the manual as a searchable site in build/site, and fails on a broken link.
docs: $(VENV)/.installed
	$(BIN)/python -m website

bench: $(VENV)/.installed
	$(BIN)/python bench/run.py

# Scores a model on tasks with five tools. For another one: make evals MODEL=local:smollm2
evals: $(VENV)/.installed
	$(BIN)/python -m evals $(MODEL)

# Measures how well tool search ranks. With MODEL=local, measures a model that uses it instead.
evals-tool-search: $(VENV)/.installed
	$(BIN)/python -m evals.tool_search $(DATASETS) $(MODEL)

# Scores the predictions of `whatif` against reruns of real conversations.
evals-whatif: $(VENV)/.installed
	$(BIN)/python -m evals.whatif $(DATASETS)/airline-trajectories.jsonl.gz

crash: $(VENV)/.installed
	$(BIN)/python -m crash
	$(BIN)/python -m crash.served

cluster: $(VENV)/.installed
	$(BIN)/python -m crash.cluster

soak: $(VENV)/.installed
	$(BIN)/python -m soak

# Runs until 100,000 crashes. To choose the run: make simulate SEED=7 CASES=100
simulate: $(VENV)/.installed-test
	$(BIN)/python -m simulation $(if $(SEED),--seed=$(SEED)) $(if $(CASES),--cases=$(CASES))

fuzz: $(VENV)/.installed
	$(BIN)/python -m pytest tests/loop/test_agent_model.py tests/models/test_fuzz.py tests/models/test_event_stream.py --hypothesis-profile=long --timeout=0

# Breaks the source on purpose, one way at a time, and expects a named test to fail.
mutants: $(VENV)/.installed
	$(BIN)/python tests/mutants.py

# Records new public names, flags and routes, and rewrites the API reference.
surface: $(VENV)/.installed
	$(BIN)/python tests/surface.py
	$(BIN)/python tests/api_reference.py

# Records the versions now in .venv.
pins: $(VENV)/.installed
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tallyloop needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.installed-test: pyproject.toml constraints.txt | $(VENV)/.created
	$(PIP_INSTALL) --editable '.[test]'
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/.created
	$(PIP_INSTALL) --editable '.[local,dev]'
	@touch $@ $@-test
