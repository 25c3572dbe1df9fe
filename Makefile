PYTHON ?= python3
FLOOR_PYTHON ?= python3.10
BIN := .venv/bin

.PHONY: demo test pytest test-floor lint gpu-check

demo: .venv/installed
	$(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 train_imagenet.py --dali --test

# Many tests wait for a timeout or for a rank, so a third worker and the linters fill two cores.
test: .venv/installed-dev
	$(MAKE) -j 2 lint pytest

# The tests fork thousands of ranks, which is faster if malloc keeps its memory, and on huge pages.
pytest: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
pytest: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

test-floor: .venv-floor/installed
	.venv-floor/bin/pytest -q -n 2 --dist worksteal -m smoke

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing, so that it works on a node without network.
gpu-check:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed pyproject.toml
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# The lowest versions that requirements.txt allows.
.venv-floor/installed: requirements.txt
	$(FLOOR_PYTHON) -m venv .venv-floor
	sed 's/>=/==/' requirements.txt > .venv-floor/requirements.txt
	.venv-floor/bin/pip install -r .venv-floor/requirements.txt hypothesis "pytest>=9" pytest-xdist safetensors soundfile
	touch $@
