PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/installed
	$(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 train_imagenet.py --dali --test

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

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
