PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each end-to-end test runs a Ray cluster of its own, and spends much of its time waiting.
JOBS ?= 2
# Each run starts a dozen interpreters, which must not all compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow engines test-engines test-extended lint benchmark

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/slime-run demo

test: install
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m 'not slow and not extended' tests/unit tests/e2e

# These wait even more.
test-slow: install .engines/prometheus
	$(BIN)/pytest -n $$(($(JOBS) + 1)) --dist worksteal -m 'slow and not alone and not extended' tests/unit tests/e2e
	$(BIN)/pytest -m alone tests/unit tests/e2e

# Debian's build, unpacked and not installed.
.engines/prometheus:
	mkdir -p $@.part
	cd $@.part && { apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; }
	dpkg --extract $@.part/prometheus_*.deb $@.part && mv $@.part $@

# Each engine's own wheel, without its CUDA packages, and with stand-ins for the kernels that it lacks on a CPU.
engines: $(foreach engine,sglang sglang-0.5 vllm,.engines/$(engine)/.installed)

.engines/%/.installed: tests/engines/cpu/%.txt $(wildcard tests/engines/cpu/*.py) constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --no-deps $$(grep ^torch= constraints.txt) --requirement $<
	shim=$(firstword $(subst -, ,$*))_cpu; site=$$(echo $(@D)/lib/python*/site-packages); \
		cp tests/engines/cpu/$$shim.py $$site && echo "import $$shim" > $$site/$$shim.pth
	touch $@

test-engines: install engines
	$(BIN)/pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder -m 'not extended' tests/engines/test_runs.py tests/engines/test_contract.py

test-extended: install engines
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m extended

.engines/peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable . --requirement $<
	touch $@

benchmark: install .engines/peers/.installed
	$(BIN)/python -m benchmarks runs/benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
