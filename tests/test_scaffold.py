"""Each kind of package that `kvplugins new` writes works as it is, and so do the manual's examples for authors."""

import ast
import re
import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvplugins
from kvplugins._tools.scaffold import write_plugin
from kvplugins_conformance import cases
from models import tiny, tokens

DOCS = Path(__file__).parents[1] / "docs"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def load(folder):
    """The module that the package's entry point names."""
    (module,) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]["kvplugins"].values()
    return SimpleNamespace(**runpy.run_path(str(folder / f"{module}.py")))


def assert_passes(spec, checks):
    results = [case.result() for case in cases(spec) if case.check in checks]
    assert {(result.check, result.status, result.message) for result in results} == {(c, "passed", "") for c in checks}


@pytest.mark.parametrize(
    ("kind", "base", "checks"),
    [
        ("codec", kvplugins.Codec, ["error.tolerance", "codec.blocks"]),
        ("score", kvplugins.Score, ["score.best", "score.padding"]),
        ("part", kvplugins.PartPolicy, ["crop.latest", "rows.select", "state.round_trip", "part.appends"]),
    ],
)
def test_each_kind_works_as_written(kind, base, checks, tmp_path, install):
    folder, policy = write_plugin("my-idea", tmp_path, kind)
    assert (folder, policy) == (tmp_path / "kvplugins-my-idea", "my_idea")
    texts = {path.name: path.read_text() for path in folder.iterdir()}
    assert set(texts) == {"pyproject.toml", "README.md", "kvplugins_my_idea.py", "test_my_idea.py"}
    assert not re.search(r"template|\$", "".join(texts.values()), re.IGNORECASE)
    assert "YOUR IDEA" in texts["kvplugins_my_idea.py"]
    ast.parse(texts["test_my_idea.py"])

    install(load(folder))
    assert issubclass(kvplugins.installed_policies()["my_idea"], base)
    assert_passes("my_idea", checks)

    (example,) = python_blocks(folder / "README.md")
    (tmp_path / "example.py").write_text(example)
    inputs = {"input_ids": tokens(40), "max_new_tokens": 2}
    runpy.run_path(str(tmp_path / "example.py"), {"model": tiny("llama"), "inputs": inputs})


def test_the_default_is_a_codec(tmp_path):
    folder, _ = write_plugin("template-maker", tmp_path)  # the word that the templates use for the name
    ((name, policy),) = load(folder).register_policies().items()
    assert (name, policy.__name__, policy.__base__) == ("template_maker", "TemplateMakerCodec", kvplugins.Codec)


def test_the_tutorials_edit_of_a_part_conforms(tmp_path, install):
    folder, _ = write_plugin("joint", tmp_path, "part")
    (functions,) = [block for block in python_blocks(DOCS / "writing-a-policy.md") if block.startswith("def pack")]
    module = folder / "kvplugins_joint.py"
    module.write_text(module.read_text().replace("tolerance = 0.0 ", "tolerance = 0.02 ") + functions)
    plugin = load(folder)
    assert plugin.pack(torch.ones(1, 1, 1, 4), torch.ones(1, 1, 1, 4))["keys"].dtype == torch.int8
    install(plugin)
    assert_passes("joint", ["error.tolerance", "error.range", "dtype.mixed", "state.round_trip"])


def test_the_contracts_examples_conform(tmp_path, install):
    (tmp_path / "examples.py").write_text("\n".join(python_blocks(DOCS / "contract.md")))
    names = runpy.run_path(str(tmp_path / "examples.py"))
    install(half=names["Half"], mean_key=names["MeanKey"], popular=names["Popular"])
    assert_passes("popular(budget=12)", ["score.best", "score.state"])
    assert_passes("half", ["attention.fused"])
    assert_passes("mean_key(budget=12)", ["selection.blocks"])


@pytest.mark.parametrize("kind", ["scor", "../codec", ""])
def test_an_unknown_kind_writes_nothing(kind, tmp_path):
    with pytest.raises(kvplugins.KVPluginsError, match="Unknown kind of plugin.*codec, part, score"):
        write_plugin("mine", tmp_path, kind)
    assert list(tmp_path.iterdir()) == []
