PYTHON ?= python3
QUICK = api bridge cross_attention faults fused habits pinned registry released_files score_seams spec windows

# Installing compiles nothing to bytecode, since few modules are ever used. So the first import must keep its work.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all quick demo gpu install

test: install
	.venv/bin/tox run-parallel --parallel 2 --parallel-no-spinner -m one-core
	.venv/bin/tox run -m all-cores

test-all: test
	.venv/bin/tox run -e thorough

quick: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pytest -q -n 2 -m "not slow" $(QUICK:%=tests/test_%.py)

demo: install
	.venv/bin/python examples/demo.py

gpu: install
	.venv/bin/python benchmarks/gpu.py

install: .venv/installed

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# pip takes torch, so that its settings choose the build. uv takes the rest, which is many times quicker.
.venv/torch: constraints.txt | .venv/bin/pip
	.venv/bin/pip install --quiet --no-compile --no-deps --constraint constraints.txt torch uv
	touch $@

.venv/installed: .venv/torch pyproject.toml setup.py $(wildcard policies/*/kernels/*.[ch])
	.venv/bin/uv pip install --quiet --python .venv --constraint constraints.txt \
		--reinstall-package kvplugins --editable ".[dev,eval]"
	.venv/bin/python -c "import kvplugins; from transformers import AutoModelForCausalLM, pipeline"
	touch $@
