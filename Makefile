# Each target sets up what it needs in .venv. It takes Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo hunt-vllm corpus gpu-check test lint setup

demo: $(VENV)/.runs
	$(BIN)/kvrig run demo

# It stops with status 1, at the first request that gets wrong KV.
hunt-vllm: $(VENV)-vllm/.runs
	$(VENV)-vllm/bin/kvrig hunt vllm-defaults --severity wrong-kv

# Rebuilds configs/corpus, prints the tables of docs/gate.md, and saves each scenario that fails.
SCENARIOS ?= 700
FAILURES ?= runs/corpus-failures
corpus:
	for engine in vllm sglang; do \
		.ci/loopback-only $(VENV)-$$engine/bin/python -m cluster.search.rebuild_corpus $$engine $(SCENARIOS) \
			--seed $$(date +%Y%m%d) --failures $(FAILURES) || exit; \
	done

# The stand-ins stay in place for the rest of a process, so their tests get one of their own.
test: setup
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --ignore tests/standins
	$(BIN)/pytest tests/standins

gpu-check: setup
	$(BIN)/python -m tests.gpu.check

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.develops

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvrig needs Python 3.11 or later: add PYTHON=python3.12 or the like")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.runs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)-vllm/.runs: pyproject.toml .ci/vllm-env
	PYTHON=$(PYTHON) .ci/vllm-env $(VENV)-vllm
	touch $@

$(VENV)/.develops: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.runs
