PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of Python processes, which must not each compile their imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick coverage lint bench constraints

demo: .venv/product
	$(BIN)/stateward demo

PYTEST := pytest -n 3 --dist worksteal

# Everything. It starts its own database servers, and skips the tests whose programs are not installed.
test: .venv/development
	$(BIN)/$(PYTEST) $(ARGS)

# A sample of every package that needs no download, database server or browser: see tests/support/tiers.py.
test-quick: .venv/development
	$(BIN)/$(PYTEST) -m quick $(ARGS)

# The lines that `make test` does not run. For the quick tier: make coverage ARGS="-m quick"
coverage: .venv/development
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One benchmark: make bench NAME=grading, or NAME=stores.sqlite_capture. The names are the modules of tests/benchmarks.
bench: .venv/development
	$(BIN)/python -m tests.benchmarks.$(or $(NAME),relay) $(ARGS)

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o constraints.txt

INSTALL := $(BIN)/uv pip install --quiet --python .venv --compile-bytecode -c constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Stateward needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/product: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	@touch $@

.venv/development: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[all]' --group dev
	@touch $@ .venv/product
