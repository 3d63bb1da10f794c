PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The tests start hundreds of workers, and without bytecode each compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint pytest conformance fuzz endurance policy bench bench-avx2 bench-models bench-paper bench-targets
.PHONY: bench-gpu-prior gpu-deps gpu-check gpu-ready gpu-tests gpu-sanitize gpu-models gpu-race gpu-train

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(MAKE) --jobs 2 lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not alone and not slow"
	$(BIN)/pytest -q -m alone $$(grep -rl --include='*.py' mark.alone tests)

test-slow: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# It resumes from runs/conformance, and writes docs/operators.md.
conformance: install
	$(BIN)/python -m tests.frontend.conformance

fuzz: install
	$(BIN)/python -m tests.backends.cpu.fuzz --count 22000
	$(BIN)/python -m tests.backends.cuda.fuzz --count 2000
	$(BIN)/python -m tests.backends.cuda.fuzz --count 2000 --tensor-cores
	$(BIN)/python -m tests.graph.fuzz --count 300

endurance: $(VENV)/bench-installed
	$(BIN)/python tests/measure/kills.py --count 100
	$(BIN)/python benchmarks/endurance.py

# Learns the package's CPU policy from the records in agents/weights. It resumes.
policy: install
	$(BIN)/python policy/reproduce.py --ship

$(VENV)/bench-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

# Nothing else should run beside a benchmark. Each race resumes; RACE_OPTIONS=--quick takes a subset.
bench: $(VENV)/bench-installed
	$(BIN)/python benchmarks/race.py $(RACE_OPTIONS)

bench-models: $(VENV)/bench-installed
	$(BIN)/python benchmarks/models.py $(MODEL_OPTIONS)

bench-paper: $(VENV)/bench-installed
	$(BIN)/python benchmarks/race.py --paper --trials 32 --rounds 5 --out runs/race-paper $(RACE_OPTIONS)

bench-avx2: $(VENV)/bench-installed
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
		$(BIN)/python benchmarks/race.py --target cpu:avx2 --peers eager --out runs/race-avx2 $(RACE_OPTIONS)

bench-targets: install
	$(BIN)/python benchmarks/call_cost.py
	$(BIN)/python benchmarks/small.py
	$(BIN)/python benchmarks/peak.py
	$(BIN)/python benchmarks/measure_rate.py
	$(BIN)/python benchmarks/collecting.py
	$(BIN)/python benchmarks/env_steps.py
	$(BIN)/python benchmarks/stock_agent.py
	$(BIN)/python benchmarks/time_to_tune.py
	$(BIN)/python benchmarks/coordinator.py

# TIMINGS is a folder with the public timings that docs/gpu.md names.
bench-gpu-prior: install
	$(BIN)/python benchmarks/gpu_prior.py "$(or $(TIMINGS),$(error give TIMINGS=folder))"

# For a GPU machine with no network that has PyTorch, CuPy and pytest but lacks these. Run it elsewhere, and copy the
# folder along with the checkout.
GPU_DEPS := build/gpu-deps
GPU_PYTHON ?= 3.12
gpu-deps:
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --no-compile --target $(GPU_DEPS) \
		--python-version $(GPU_PYTHON) --only-binary :all: \
		gymnasium farama-notifications lazy-loader ml-dtypes platformdirs threadpoolctl

# These install nothing and need no network. Each stage can be run alone, is stopped short of eight minutes, and leaves
# its figures in $(RESULTS). One that fails does not stop the others.
GPU_TESTS := tests/backends/cuda/test_device.py tests/runtime/test_device_weights.py
RESULTS ?= runs/gpu-check
GPU_WORK ?= runs/gpu-work
TRAIN_MINUTES ?= 5
RACE_MINUTES ?= 6
GPU_RUN = PYTHONPATH=$(CURDIR):$(abspath $(GPU_DEPS))$${PYTHONPATH:+:$$PYTHONPATH} PYTHONUNBUFFERED=1 \
	RLSCHED_HOME=$(abspath $(GPU_WORK))/home timeout --foreground --signal INT --kill-after 10
gpu-%: SHELL := bash
gpu-%: .SHELLFLAGS := -o pipefail -c

gpu-check:
	$(MAKE) --keep-going --jobs 1 gpu-tests gpu-sanitize gpu-race gpu-models gpu-train

gpu-ready:
	mkdir -p $(RESULTS)
	$(GPU_RUN) 90 $(PYTHON) -c 'import pytest, rlsched.agents.training.loop' \
		|| { echo "$(PYTHON) lacks a package: install it, or see the gpu-deps target"; exit 1; }
	$(GPU_RUN) 90 $(PYTHON) -m rlsched tune row_sum:m=8,n=64 --target cuda --trials 0

gpu-tests: gpu-ready
	$(GPU_RUN) 420 $(PYTHON) -m pytest -q -m gpu $(GPU_TESTS) 2>&1 | tee $(RESULTS)/tests.txt

# Libraries probe the driver with calls that may fail, and those are no fault of a kernel. The sanitizer follows one
# process, so it is given the interpreter itself and no wrapper script.
gpu-sanitize: gpu-ready
	for tool in memcheck racecheck; do \
		$(GPU_RUN) 200 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no --launch-timeout 0 \
			--target-processes application-only "$$($(PYTHON) -c 'import sys; print(sys.executable)')" \
			-m pytest -q tests/backends/cuda/test_device.py -k stay_inside || exit 1; \
	done 2>&1 | tee $(RESULTS)/sanitize.txt
	test "$$(grep -c '^=========.* SUMMARY' $(RESULTS)/sanitize.txt)" = 2

# The records are packed even if training is cut short.
gpu-train: gpu-ready
	$(GPU_RUN) 420 $(PYTHON) train.py --target cuda --suite gpu --start-from random --minutes $(TRAIN_MINUTES) \
		--out $(GPU_WORK)/run 2>&1 | tee $(RESULTS)/train.txt; status=$$?; \
	tar -C $(GPU_WORK) -czf $(RESULTS)/run.tar.gz run && exit $$status

gpu-race: gpu-ready
	$(GPU_RUN) 430 $(PYTHON) benchmarks/race_gpu.py $(RESULTS)/race.json --minutes $(RACE_MINUTES) $(RACE_OPTIONS) \
		2>&1 | tee $(RESULTS)/race.txt

gpu-models: gpu-ready
	$(GPU_RUN) 430 $(PYTHON) benchmarks/models_gpu.py $(RESULTS)/models.json --minutes $(RACE_MINUTES) $(MODEL_OPTIONS) \
		2>&1 | tee $(RESULTS)/models.txt
