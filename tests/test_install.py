"""Real builds and installs with pip, used from new processes outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

from kvplugins._tools.scaffold import write_plugin

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "kvplugins", *(path.parent for path in ROOT.glob("*/kvplugins_*/__init__.py"))]
LITTER = shutil.ignore_patterns("__pycache__", "*.so", "*.dll", "*.egg-info", "build")
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
NO_COMPILER = {"CC": "no-such-compiler"}
pytestmark = pytest.mark.slow


def python(folder, *arguments, **env):
    env = os.environ | {"PYTHONPATH": str(folder / "site")} | env
    run = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip_install(folder, *what, **env):
    python(folder, "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", "site", *what, **env)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(package, copy / package.relative_to(ROOT), ignore=LITTER)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def sdist(source):
    python(source, "-c", "from setuptools.build_meta import build_sdist; build_sdist('../sdist')")
    (archive,) = (source.parent / "sdist").iterdir()
    return archive


THEN_THE_COMMAND = """
import runpy, sys
sys.argv = ["kvplugins", "list"]
runpy.run_path("site/bin/kvplugins", run_name="__main__")
"""


@pytest.fixture
def run_readme(tmp_path, folder):
    """Runs the README's first example on a tiny model, then the installed `kvplugins list`. Returns the output."""
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)[1]
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", folder())
    assert folder() in example and "plugin:" in example
    # -S leaves out the hooks of site-packages, or an editable install would supply what this one lacks.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    return lambda: python(tmp_path, "-S", "-c", example + THEN_THE_COMMAND, PYTHONPATH=path, COLUMNS="300")


def test_a_wheel_from_the_sdist_has_every_file_and_the_c_kernel(sdist, tmp_path, run_readme):
    compiler = tmp_path / "quick-cc"  # the last -O wins
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o700)
    python(tmp_path, "-m", "pip", "wheel", *OFFLINE, sdist, CC=str(compiler))
    (wheel,) = tmp_path.glob("kvplugins-*-py3-none-*.whl")

    expected = {"kvplugins_policies/kernels/_native.so"}
    for package in PACKAGES:
        copy = tmp_path / "source" / package.relative_to(ROOT)
        expected |= {path.relative_to(copy.parent).as_posix() for path in copy.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected

    pip_install(tmp_path, wheel, **NO_COMPILER)
    best = {"AVX512": "AVX-512", "AVX2": "AVX2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert f"kernel: C, {best}" in run_readme()


@pytest.mark.thorough
def test_an_sdist_without_a_compiler(sdist, tmp_path, run_readme):
    pip_install(tmp_path, sdist, **NO_COMPILER)
    assert "kernel: torch path" in run_readme()


def test_a_git_url_without_a_compiler(source, tmp_path, run_readme):
    shutil.copy(ROOT / ".gitignore", source)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run(["git", "-C", source, *settings, *command], check=True)
    pip_install(tmp_path, f"git+{source.as_uri()}", **NO_COMPILER)
    assert "kernel: torch path" in run_readme()


def test_a_wheel_for_others_is_not_built_without_the_kernel(source, tmp_path):
    with pytest.raises(AssertionError, match="no-such-compiler"):
        python(tmp_path, "-m", "pip", "wheel", *OFFLINE, source, CIBUILDWHEEL="1", **NO_COMPILER)


USES_PLUGINS = """
import sys, torch, transformers, kvplugins
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for spec in ("my_idea", "keynorm(budget=8)", "tapered(edge=1, residual=0)", "pages"):
    options = {"cache_implementation": "plugin:" + spec, "max_new_tokens": 3, "return_dict_in_generate": True}
    output = model.generate(torch.arange(40)[None], **options)
    print(spec, output.cache.nbytes)
config = transformers.LlamaConfig(num_hidden_layers=1, band=3)
config.layer_types = ["banded_attention"]
print("window", kvplugins.plan(config).layers[0].retention.size)
"""


@pytest.mark.thorough
def test_a_new_plugin_and_the_examples(tmp_path, folder):
    write_plugin("my-idea", tmp_path)
    examples = [
        shutil.copytree(path.parent, tmp_path / path.parent.name, ignore=LITTER)
        for path in ROOT.glob("examples/*/pyproject.toml")
    ]
    pip_install(tmp_path, "./kvplugins-my-idea", *examples)
    found = {
        name: int(size)
        for name, size in (line.rsplit(" ", 1) for line in python(tmp_path, "-c", USES_PLUGINS, folder()).splitlines())
    }
    assert found["keynorm(budget=8)"] < found["pages"] > found["tapered(edge=1, residual=0)"] and found["window"] == 3
    assert " passed" in python(tmp_path, "-m", "pytest", "-q", "kvplugins-my-idea", "-k", "error or process")
