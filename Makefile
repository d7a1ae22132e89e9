PYTHON ?= python3

.PHONY: test demo gpu install

test: .venv/tox
	.venv/bin/tox run

demo: install
	.venv/bin/python examples/demo.py

gpu: install
	.venv/bin/python benchmarks/gpu.py

install: .venv/installed

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/tox: | .venv/bin/pip
	.venv/bin/pip install --quiet "tox>=4.28"
	touch $@

.venv/installed: pyproject.toml constraints.txt $(wildcard policies/*/kernels/*.[ch]) | .venv/bin/pip
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[dev,eval]"
	touch $@
