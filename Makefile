PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTRAS := dev$(shell command -v nvidia-smi >/dev/null && echo ,gpu)

.PHONY: install demo test test-serving test-gpu test-gpu-paths

install: $(INSTALLED)

# torch goes first, at the version that the figures in the docs were measured with.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/regraft retrofit HuggingFaceTB/SmolLM2-135M-Instruct demo --tokens 6000 --context 4096 --batch 16 --overwrite

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --numprocesses 2
	$(MAKE) test-gpu-paths

# Installs vLLM, llama.cpp and a transformers without regraft, each on its own, and starts real servers on loopback.
test-serving: $(INSTALLED)
	PYTHON=$(PYTHON) tests_serving/install.sh transformers vllm current-vllm llama-cpp old-llama-cpp
	$(BIN)/pytest tests_serving

# Needs a CUDA GPU, and no network. The figures are written even if a test fails.
test-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu --out build/gpu.json; timed=$$?; \
	REGRAFT_TEST_DEVICE=cuda HF_HUB_OFFLINE=1 $(BIN)/pytest --quiet --numprocesses 4 --junitxml build/gpu-tests.xml \
		tests/model/test_on_device.py tests/kernels/test_gpu*.py && exit $$timed

# The GPU kernels on a CPU, under Triton's interpreter. It needs an older numpy, so these packages are kept apart.
build/gpu-paths: | $(INSTALLED)
	$(BIN)/pip install --quiet --target $@ --no-deps fla-core==0.6.2 triton==3.9.0 einops "numpy<2.4"

test-gpu-paths: build/gpu-paths
	TRITON_INTERPRET=1 PYTHONPATH=build/gpu-paths $(BIN)/pytest --quiet --numprocesses 2 tests/kernels/test_gpu*.py
