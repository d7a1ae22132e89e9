"""Real installs with pip, used from new processes outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvplugins._tools.scaffold import write_plugin

ROOT = Path(__file__).parents[1]
LITTER = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info", "build")
pytestmark = pytest.mark.slow


def python(folder, *arguments, given="", **env):
    env = os.environ | {"PYTHONPATH": str(folder / "site")} | env
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=env, input=given, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip_install(folder, *what, **env):
    python(
        folder,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        "site",
        *what,
        **env,
    )


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("kvplugins", "policies", "adapters", "conformance"):
        shutil.copytree(ROOT / name, copy / name, ignore=LITTER)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


GENERATES = """
import sys, kvplugins, kvplugins_policies
from kvplugins._cli import main
assert "/site/" in kvplugins.__file__ and "/site/" in kvplugins_policies.__file__
print(kvplugins.installed_policies()["kivi"].status())
main(["generate", sys.argv[1], "--policy", "kivi(residual=0, group_size=4)", "--prompt", "Some words"])
"""


def test_from_a_git_url_with_the_c_kernel(source, tmp_path, folder):
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    pip_install(tmp_path, f"git+{source.as_uri()}")
    output = python(tmp_path, "-c", GENERATES, folder())
    assert "kernel: C" in output and "tokens/s" in output


def test_without_a_compiler_on_the_torch_path(source, tmp_path, folder):
    pip_install(tmp_path, source, CC="no-such-compiler")
    output = python(tmp_path, "-c", GENERATES, folder())
    assert "kernel: torch path" in output and "tokens/s" in output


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
