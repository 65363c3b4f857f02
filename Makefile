PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Three processes keep two cores busy, since many tests wait for servers and leases. Sorted by their numbers of tests, the
# files with few and long ones would come last.
PARALLEL := -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-ray test-lowest lint bench install feast

demo: $(INSTALLED)
	$(BIN)/fulmen demo

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) -m 'not ray and not slow'

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) -m 'slow and not ray'

# One at a time, since each Ray keeps two cores busy.
test-ray: $(INSTALLED)
	$(BIN)/python -m pytest -m ray

# The tests that need no Ray, on the lowest versions that pyproject.toml allows. The second install adds only the tools.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --compile --resolution lowest-direct \
		--requirements pyproject.toml $(addprefix --extra ,delta demo iceberg kafka onnx postgres redis s3 sql)
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --compile -e '.[dev]'
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-lowest/kernels .venv-lowest/bin/python -m pytest $(PARALLEL) -m 'not ray'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

install: $(INSTALLED)

# pip compiles bytecode as it installs, without which Ray takes twice as long to start.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Fulmen needs Python 3.11 or newer, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)" >&2; \
		echo "Name another one, as in: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12" >&2; \
		exit 1; }
	@echo "Installing Fulmen and its dependencies into .venv. This takes a few minutes, once."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q fulmen
	touch $@

# Feast pins an older pandas, so the benchmarks run it from an environment of its own.
feast:
	$(PYTHON) -m venv .venv-feast
	.venv-feast/bin/python -m pip install --quiet --disable-pip-version-check 'feast[redis]==0.69.*'
