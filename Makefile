# Each target installs what it needs, and needs no network once that is done.
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.DELETE_ON_ERROR:
.PHONY: install install-dev install-services demo test test-services lint bench chaos simulate

install: $(VENV)/.installed-test

install-dev: install $(VENV)/.installed-dev

install-services: .services/bin/kube-apiserver .services/.installed-wheels
	@$(call install-debian,postgresql chromium iproute2)

demo: install
	"$(BIN)/anabranch" demo

test: install
	"$(BIN)/pytest" $(ARGS)

test-services: install-dev install-services
	"$(BIN)/pytest" tests/services $(ARGS)

lint: install-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: install-dev $(VENV)/.installed-bench
	@$(call install-debian,postgresql redis-server)
	"$(BIN)/python" -m tests.benchmarks $(ARGS)

chaos: install
	"$(BIN)/python" -m tests.chaos --kills 100 $(ARGS)

simulate: install
	"$(BIN)/python" -m tests.simulation --seeds 50000 $(ARGS)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Anabranch needs Python 3.11 or later: name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra. Without bytecode, Ray takes twice as long to start.
$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install --quiet --compile --editable '.[$*]'
	"$(BIN)/python" -m compileall -q runtime actors
	touch $@

.services/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.services" --channel conda-forge \
		jaeger-all-in-one kubernetes-server kubernetes-client etcd

# For tests with no index in reach: wheels of all that it takes to build and run Anabranch,
# and a Ray that has never seen it.
.services/.installed-wheels: pyproject.toml | .services/bin/kube-apiserver $(VENV)/bin/pip
	rm -rf .services/wheels
	"$(BIN)/python" -m venv --clear .services/bare-ray
	.services/bare-ray/bin/pip download --quiet --dest .services/wheels '.[jobs]' hatchling
	.services/bare-ray/bin/pip install --quiet --no-index --find-links .services/wheels 'ray[default]'
	touch $@

install-debian = dpkg -s $(1) >/dev/null 2>&1 || { \
	sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	$$sudo apt-get update -qq && \
	$$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); }

# An environment keeps the interpreter that made it, so another PYTHON= would be ignored in silence.
ifeq ($(origin PYTHON),command line)
ifneq ($(wildcard $(VENV)/bin/python),)
ifneq ($(shell $(PYTHON) --version),$(shell "$(BIN)/python" --version))
$(error $(VENV) was made by another Python than $(PYTHON): remove it, or name a new VENV=)
endif
endif
endif
