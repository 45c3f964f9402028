# SPDX-License-Identifier: Apache-2.0
# Whatever runs guests (demo, test, test-long, bench) needs root.

PYTHON ?= /usr/bin/python3
BIN := .venv/bin
SCRIPTS := .ci/run tools/install-packages etc/libvirt/hooks/qemu.d/memlego \
	$(addprefix memlego_plugin/sandbox/,emulated-host-init swap-host-start) \
	$(addprefix agent/install/,bootstrap install memlego-generator memlego-guest module) \
	$(addprefix tests/openstack/,cloud/devstack cloud/bin/container cloud/bin/mount cloud/bin/sudo guest.sh)

# The test cloud has an environment for each release of nova. The newest has all other services too.
NEWEST_NOVA := 34.0.0
OLDEST_NOVA := 29.4.0
NOVA ?= $(NEWEST_NOVA)
# For any but the newest: a version that uv can find or fetch, or a path.
OLD_PYTHON ?= 3.10
CLOUD := tests/openstack/cloud
CLOUD_VENV := $(CURDIR)/build/openstack-$(NOVA)

# The tests' QEMU and libvirt: those of Debian's backports, from a private root, or the system's.
STACK ?= backports
ON_STACK := MEMLEGO_STACK=$(STACK) $(BIN)/python -m tests.stack

.PHONY: help setup demo dist check lint images test test-unit test-guests test-openstack test-long \
	test-tempest cloud bench bench-page sample-config clean

help:
	@echo 'make setup          install the system packages, then $(BIN)/memlego'
	@echo 'make demo           three real guests, with and without MemLego'
	@echo 'make dist           the wheel and the sdist, in build/dist'
	@echo 'make check          lint, types, import layers and unit tests'
	@echo 'make test           that, test-guests and test-openstack, on QEMU 10 and libvirt 11;'
	@echo '                    with STACK=system, on the installed ones'
	@echo 'make test-guests    the tests on real guests'
	@echo 'make test-openstack the tests on a real OpenStack: its own, or that of OS_CLOUD'
	@echo 'make cloud          that OpenStack with MemLego on it, and a shell to try it in'
	@echo 'make test-tempest   tempest on it, with the stock driver and with ours'
	@echo 'make test-long      the slow tests, then the others on STACK=system and on the oldest nova'
	@echo 'make bench B=NAME   a benchmark: burst, cache, cluster, demand, density, dirty, filter, fleet,'
	@echo '                    guard, hostfs, pipe, scale, shift, swap, vault, wireguard'
	@echo 'make bench-page     the headline benchmarks on this machine, as a page to share'
	@echo 'make sample-config  write etc/memlego.conf.sample again'

setup: .venv/installed

.venv/installed: bindep.txt setup.cfg setup.py pyproject.toml
	tools/install-packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# $(call cloud_venv,RELEASE,PYTHON,MORE PACKAGES)
define cloud_venv
$(BIN)/uv venv --quiet --clear --python $(2) '$(CURDIR)/$(@D)'
$(BIN)/uv pip install --quiet --python '$(CURDIR)/$(@D)' --compile-bytecode nova==$(1) $(3) \
	--requirement $(CLOUD)/requirements.txt --constraint $(CLOUD)/constraints-$(1).txt
ENABLED_SERVICES=n-cpu UV_CONSTRAINT=$(CLOUD)/constraints-$(1).txt VENV='$(CURDIR)/$(@D)' \
	$(CLOUD)/devstack phase stack install
touch $@
endef

build/openstack-$(NEWEST_NOVA)/installed: .venv/installed $(wildcard $(CLOUD)/*.txt)
	tools/install-packages openstack
	$(call cloud_venv,$(NEWEST_NOVA),$(PYTHON),--requirement $(CLOUD)/services.txt --editable tempest-plugin)

build/openstack-%/installed: $(CLOUD)/constraints-%.txt build/openstack-$(NEWEST_NOVA)/installed
	$(call cloud_venv,$*,$(OLD_PYTHON))

demo: setup
	mkdir -p build
	$(BIN)/memlego demo --plot build/demo.png

dist: setup
	$(BIN)/python -m build --outdir build/dist

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck --external-sources --check-sourced $(SCRIPTS)

test-unit: setup
	$(BIN)/pytest tests/unit

check: lint test-unit

images: build/openstack-$(NOVA)/installed
	$(BIN)/python -m tests.prebuild

test: build/openstack-$(NOVA)/installed
	$(MAKE) --jobs=2 test-unit images lint
	$(MAKE) test-guests
	OS_CLOUD= $(MAKE) test-openstack

# The soak needs RabbitMQ, which comes with the cloud.
test-guests: build/openstack-$(NOVA)/installed
	$(ON_STACK) $(BIN)/pytest --durations=10 tests/guest tests/guards tests/soak $(ARGS)

test-openstack: build/openstack-$(NOVA)/installed
	$(ON_STACK) '$(CLOUD_VENV)/bin/pytest' --durations=10 tests/openstack $(ARGS)

test-long: build/openstack-$(NOVA)/installed
	$(ON_STACK) $(BIN)/pytest -m long
	OS_CLOUD= $(MAKE) test-openstack ARGS='-m "long and not full and not cells"'
	OS_CLOUD= $(MAKE) test-openstack ARGS='-m full'
	OS_CLOUD= $(MAKE) test-openstack ARGS='-m cells'
	$(MAKE) test-guests STACK=system
	OS_CLOUD= $(MAKE) test-openstack STACK=system NOVA=$(OLDEST_NOVA)

test-tempest: build/openstack-$(NOVA)/installed
	$(ON_STACK) '$(CLOUD_VENV)/bin/python' -m tests.openstack.compare_drivers $(ARGS)

cloud: build/openstack-$(NOVA)/installed
	$(ON_STACK) '$(CLOUD_VENV)/bin/python' -m tests.openstack.cloud $(ARGS)

# The filter's needs nova.
BENCH_VENV := $(if $(filter filter,$(B)),build/openstack-$(NOVA),.venv)

bench: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python -W ignore -m tests.bench $(B) $(ARGS)

bench-page: setup
	$(BIN)/python -m tests.bench.page $(ARGS)

sample-config: setup
	$(BIN)/oslo-config-generator --config-file etc/config-generator.conf

clean:
	rm -rf .venv .tox build *.egg-info
