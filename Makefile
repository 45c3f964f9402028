# SPDX-License-Identifier: Apache-2.0
# Whatever runs guests (demo, test, test-long, bench) needs root.

PYTHON ?= /usr/bin/python3
BIN := .venv/bin
SCRIPTS := .ci/run tools/install-packages etc/libvirt/hooks/qemu.d/memlego

.PHONY: help setup demo check lint test test-long bench sample-config clean

help:
	@echo 'make setup          install the system packages, then $(BIN)/memlego'
	@echo 'make demo           three real guests, with and without MemLego'
	@echo 'make check          lint, types, import layers and unit tests'
	@echo 'make test           that, and the tests on real guests'
	@echo 'make test-long      the slow tests'
	@echo 'make bench B=NAME   a benchmark: swap or shift'
	@echo 'make sample-config  write etc/memlego.conf.sample again'

setup: .venv/installed

.venv/installed: bindep.txt setup.cfg pyproject.toml
	tools/install-packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	mkdir -p build
	$(BIN)/memlego demo --plot build/demo.png

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck $(SCRIPTS)

check: lint
	$(BIN)/pytest tests/unit

test: lint
	$(BIN)/pytest --durations=10

test-long: setup
	$(BIN)/pytest -m long

bench: setup
	$(BIN)/python -m tests.bench $(B) $(ARGS)

sample-config: setup
	$(BIN)/oslo-config-generator --config-file etc/config-generator.conf

clean:
	rm -rf .venv .tox build *.egg-info
