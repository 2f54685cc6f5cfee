PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
# Nothing is compiled. DeepSpeed is published only as an sdist, and builds as pure Python.
WHEELS_ONLY := --only-binary :all: --no-binary deepspeed
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Workers take files in the order of the arguments, so the slowest directory is listed first.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# The demo's two ranks need two GPUs; with fewer they run on the CPU.
DEMO_DEVICES := $(if $(shell nvidia-smi -L 2>/dev/null | sed -n 2p),,CUDA_VISIBLE_DEVICES=)

WHEELS ?= wheels
GPU_CHECK_OUTPUT ?= runs/gpu-check
# What a CUDA host with torch, transformers and peft typically lacks.
HOST_PACKAGES := deepspeed hjson pydantic pydantic-core annotated-types typing-inspection typing-extensions

.PHONY: demo test test-slow lint install benchmark gpu-check gpu-wheels image-check

demo: $(INSTALLED)
	$(DEMO_DEVICES) launchers/local.sh --python $(BIN)/python --ranks 2 -- \
		--model google-t5/t5-small --tasks sample --method frozen,sherl --zero 3 --batch-size 20 --output runs/demo

test: $(INSTALLED)
	$(PYTEST) tests/integration tests/unit

# Real launchers and services, exhaustive matrices, and the CUDA code paths.
test-slow: $(INSTALLED)
	$(PYTEST) tests/cluster tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Installs nothing. It uses the virtual environment if there is one, and otherwise the host's Python.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check \
		--wheels "$(WHEELS)" --output "$(GPU_CHECK_OUTPUT)"

# Run this with the CUDA host's version of Python, on a machine that has a network.
gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps $(WHEELS_ONLY) --constraint constraints-cuda-host.txt \
		--wheel-dir "$(WHEELS)" $(HOST_PACKAGES)

image-check:
	docker/check.sh

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(WHEELS_ONLY) --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@
