"""The code in the README, the docs and the example scripts runs, on tiny models in place of those that it names."""

import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import typer

import kvplugins
from kvplugins._cli import app
from kvplugins.hf.patches import ENTRIES, PLACES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def tiny_hub(monkeypatch, folder, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pipeline = transformers.pipeline
    monkeypatch.setattr(transformers, "pipeline", lambda task, name: pipeline(task, folder()))
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):

        def load(name, *args, original=auto.from_pretrained, **kwargs):
            return original(
                name if Path(name).is_dir() else folder("rwkv" if "rwkv" in name else "llama"), *args, **kwargs
            )

        monkeypatch.setattr(auto, "from_pretrained", load)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tiny_hub, install, tmp_path):
    """A page's blocks run in order. One that registers a plugin is installed for the later ones."""
    names = {}
    for number, block in enumerate(blocks(page, "python")):
        (tmp_path / f"block{number}.py").write_text(block)
        names = runpy.run_path(str(tmp_path / f"block{number}.py"), names)
        if "@kvplugins.hookimpl" in block:
            install(SimpleNamespace(**{name: names.pop(name) for name in list(names) if name.startswith("register_")}))
    assert "kvplugins" in names or "cases" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("kvplugins "):
            _, name, *arguments = shlex.split(line, comments=True)
            assert commands[name].make_context(name, arguments).params


def test_the_docs_list_every_wrapped_place_and_public_name():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for _, name, _ in (*PLACES, *ENTRIES) if name not in text] == []
    assert [name for name in kvplugins.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("chat.py", [], r"reused 0 of.*reused [1-9]\d+ of"),
        ("rwkv_append.py", [], r"reused 0 of 30 .*reused 33 of 39"),
        ("demo.py", ["any", "200"], r"dynamic .*plugin:kivi "),
    ],
)
def test_example_scripts(script, arguments, expected, tiny_hub, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nAnd then?\n"))
    runpy.run_path(ROOT / "examples" / script, run_name="__main__")
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
