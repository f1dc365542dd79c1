PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-serving

install: $(INSTALLED)

# torch goes first, at the version that the figures in the docs were measured with.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/regraft retrofit HuggingFaceTB/SmolLM2-135M-Instruct demo --tokens 40000 --overwrite

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --numprocesses 2

# Installs vLLM, llama.cpp and a transformers without regraft, each on its own, and starts real servers on loopback.
test-serving: $(INSTALLED)
	PYTHON=$(PYTHON) tests_serving/install.sh transformers vllm llama-cpp
	$(BIN)/pytest tests_serving
