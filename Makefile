PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cluster lint

demo: .venv/installed
	$(BIN)/bertmill demo

test: .venv/installed .venv/transformers4
	$(BIN)/pytest -n 2 --dist loadfile -q -m 'not cluster and not slow'

# The longest tests and, with BERTMILL_DATA and access to the Hub, those on real data. TESTS selects paths.
test-slow: export BERTMILL_ONNXRUNTIME_PYTHON = $(abspath .venv/onnxruntime/bin/python)
test-slow: .venv/installed .venv/onnxruntime
	$(BIN)/pytest -n 2 --dist loadfile -q -m slow $(TESTS)

# Needs root, and Debian's slurm-wlm, munge and iproute2.
test-cluster: .venv/installed
	$(BIN)/pytest -q -m cluster tests/slurm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Exports must give the same ids under the older transformers too.
.venv/transformers4: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ transformers==4.57.1 tokenizers==0.22.1 huggingface_hub==0.36.0

# ONNX Runtime has no build for Python 3.15, so its test runs it in another interpreter.
.venv/onnxruntime: | .venv/installed
	python3.14 -m venv $@
	$@/bin/pip install --quiet onnxruntime==1.32.0 'tokenizers<1'
