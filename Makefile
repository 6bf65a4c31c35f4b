PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
# The release that the tests are run on. The package itself takes torch 2.11 and later.
TORCH ?= torch==2.13.0

.PHONY: demo test test-all lint

demo: $(VENV)/ready
	$(BIN)/tensorcast generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --max-new-tokens 32
	$(BIN)/tensorcast estimate Qwen/Qwen3-32B --hardware h100 --tp 2 --quant fp8 --batch 32 --context 4096

test: $(VENV)/ready
	$(PYTEST) -m "not slow"

test-all: $(VENV)/ready
	$(PYTEST)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tensorcast

$(VENV)/ready: pyproject.toml tests/checkpoints/writers.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" -e ".[dev]"
	$(BIN)/pip install --quiet --no-compile --upgrade --no-deps --target $(VENV)/writers -r tests/checkpoints/writers.txt
	touch $@
