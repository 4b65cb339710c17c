PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-deepinv lint docs benchmark

run: .venv/installed
	$(BIN)/unrolled-vamp train

# Otherwise glibc hands every large tensor back to the system, and the tests wait for page faults.
test: export MALLOC_MMAP_THRESHOLD_ = 1000000000
test: export MALLOC_TRIM_THRESHOLD_ = 1000000000
test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-deepinv: .venv-deepinv/installed
	.venv-deepinv/bin/python -m pytest tests/test_deepinv.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs . build/site

benchmark: .venv/installed
	$(BIN)/python benchmarks/speed.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# deepinv needs torchvision, which picks its own build of torch: so no constraints here.
.venv-deepinv/installed: pyproject.toml
	$(PYTHON) -m venv .venv-deepinv
	.venv-deepinv/bin/python -m pip install --quiet --editable ".[deepinv]" pytest hypothesis ptwt threadpoolctl
	touch $@
