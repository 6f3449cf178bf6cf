PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install lock docs demo test test-cluster test-lowest lint gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Pin the newest releases that pyproject.toml allows, resolved in a new environment on Linux x86-64.
# `make lock FROM=.venv` pins what an existing environment has.
lock:
	@test "$$(uname -sm)" = "Linux x86_64" || { echo "make lock needs Linux x86-64" >&2; exit 1; }
	$(if $(FROM),,$(PYTHON) -m venv --clear build/lock && build/lock/bin/pip install --quiet --editable '.[dev]')
	$(or $(FROM),build/lock)/bin/pip list --format freeze --exclude memcap --exclude pip --exclude setuptools >constraints.new
	sed -i -e '1i # Written by `make lock`. The pins hold where they were tested; elsewhere pyproject.toml decides.' \
		-e 's/$$/; sys_platform == "linux" and platform_machine == "x86_64"/' constraints.new
	mv constraints.new constraints.txt
	rm -rf build/lock

docs: install
	$(BIN)/python -m docs.generate

demo: install
	$(BIN)/memcap demo

test: install
	$(BIN)/pytest -m "not cluster and not slow" $(IN_PARALLEL)

# The slow tests, and then those that start Ray. Each cluster takes all the cores, so those run one at a time.
test-cluster: install
	$(BIN)/pytest -m "slow and not cluster" $(IN_PARALLEL)
	$(BIN)/pytest -m cluster

# Test the lowest releases that pyproject.toml allows, in an environment of their own. TESTS may name some of the tests.
LOWEST ?= build/lowest
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --extra dicom --no-annotate \
		pyproject.toml >$(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/lowest.txt --editable '.[dev]'
	$(LOWEST)/bin/pytest -m "not cluster" $(TESTS)

# PYTHON_FOR_GPU may be any Python that has torch: a check whose library it lacks is skipped.
gpu-check: $(if $(PYTHON_FOR_GPU),,install)
	$(or $(PYTHON_FOR_GPU),$(BIN)/python) -m benchmarks.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
