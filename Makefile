PYTHON ?= python3

# Installing compiles nothing to bytecode, since few modules are ever used. So the first import must keep its work.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick demo gpu install

test: install
	.venv/bin/tox run

quick: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pytest -m quick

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
