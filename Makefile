PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# A build of PyTorch as uv names it, such as cpu or auto. Without one, pip takes the CUDA build on Linux.
TORCH =
PYTEST = .venv/bin/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
# These train, calibrate, start several ranks, are for a GPU, load whole checkpoints or compile many models.
LONG = tests/test_tiny_diffusion.py tests/test_guides.py tests/test_mutants.py tests/compiler/test_stages.py \
	tests/training/test_ranks.py tests/training/test_finetune.py tests/pytorch/test_optimized_models.py \
	tests/backends/gpu tests/calibration/test_models.py tests/exports/test_refusals.py tests/cli/test_batch.py \
	$(addprefix tests/backends/cpu/test_,quantised.py coded.py latents.py preview.py) \
	$(addprefix tests/decoding/test_,own_copy.py prediction_heads.py) \
	$(addprefix tests/frontend/test_,loops.py chunked.py biases.py attention_spellings.py advice.py expert_loops.py)
export MODEL PROMPT
# Bytecode is written for what is imported, which is a small part of what pip would compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-long test-all contracts gpu lint install

run: install
	.venv/bin/tensorlift run -- "$$MODEL" "$$PROMPT"

test: install
	$(PYTEST) -m "not variation" $(addprefix --ignore ,$(LONG))

test-long: install
	$(PYTEST) -m "not variation" $(LONG)

test-all: install
	$(PYTEST)

# Each architecture against transformers.
contracts: install
	$(PYTEST) --dist load tests/test_architectures.py

gpu: install
	HF_HUB_OFFLINE=1 .venv/bin/python -m pytest -q --numprocesses auto --maxprocesses 8 tests/backends/gpu
	HF_HUB_OFFLINE=1 .venv/bin/python -m benchmarks.gpu

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifneq ($(TORCH),)
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv --torch-backend "$(TORCH)" --constraint constraints.txt torch
endif
	.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
