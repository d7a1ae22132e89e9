"""The code and the commands in the README, the docs and the example scripts run, on tiny models in place of theirs."""

import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import typer

import kvplugins
from kvplugins.hf.patches import ENTRIES, PLACES
from kvplugins_cli import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINES = "The ferry leaves at nine, and it returns at five.\nIts owner keeps a list of every boat.\n"
TEXT_FILES = {"book.txt": 4 * LINES, "report.txt": 2 * LINES, "prompts.txt": LINES, "short.txt": LINES}

# The lines of sh blocks that run. The other scripts are benchmarks, which take minutes.
RUNS = re.compile(r"kvplugins |python benchmarks/needle\.py ")
# The commands that are only parsed. Each has tests of its own.
ONLY_PARSED = re.compile(
    r"""^kvplugins\ serve\b          # never returns
    | ^kvplugins\ conformance\b      # takes minutes
    | --device\ cuda\b               # needs a GPU
    """,
    re.VERBOSE,
)
# Added to a command that does not have them, to make its work small.
SHORTCUTS = {
    "calibrate": {"--text": "short.txt"},
    "compare": {"--tokens": "64", "--scored": "8", "--passages": "1"},
    "diff": {"--steps": "2"},
    "eval": {"--limit": "1"},
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    """The page's Python blocks and shell lines, in order, as (language, text)."""
    found = []
    for language, block in FENCE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            found.append((language, block))
        elif language == "sh":
            found += [(language, line) for line in block.replace("\\\n", "").splitlines() if RUNS.match(line)]
    return found


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.fixture
def tiny_hub(monkeypatch, folder, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def tiny(name):
        if Path(name).is_dir():
            return name
        return folder(next((kind for kind in ("rwkv", "bart") if kind in name), "llama"))

    def redirect(auto, **defaults):
        load = auto.from_pretrained
        monkeypatch.setattr(auto, "from_pretrained", lambda name, **options: load(tiny(name), **defaults | options))

    pipeline = transformers.pipeline
    monkeypatch.setattr(transformers, "pipeline", lambda task, name: pipeline(task, tiny(name)))
    for auto in (transformers.AutoConfig, transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM):
        redirect(auto)
    redirect(transformers.AutoTokenizer, eos_token="Ā")  # the byte 0; lm-eval needs an end token
    # Tracing alone would take a third of this file's time. The tests of `static` do compile.
    monkeypatch.setattr(torch, "compile", lambda function, fullgraph: function)
    return tiny


@pytest.fixture
def offline_harness(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it starts pip, which takes seconds


def run_line(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(ROOT / arguments[0], run_name="__main__")
    elif ONLY_PARSED.search(line):
        name, *options = arguments
        assert typer.main.get_command(app).commands[name].make_context(name, options).params, line
    else:
        for flag, value in SHORTCUTS.get(arguments[0], {}).items():
            if flag not in arguments:
                arguments += [flag, value]
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        assert stopped.value.code == 0, line


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tiny_hub, install, tmp_path, monkeypatch, request):
    """A page's examples run in order, in one folder. A block that registers a plugin is installed for later ones."""
    if page.name == "evaluation.md":
        request.getfixturevalue("offline_harness")
    for name, content in TEXT_FILES.items():
        Path(name).write_text(content)
    names = {}
    for number, (language, text) in enumerate(examples(page)):
        text = text.replace(MODEL, tiny_hub(MODEL))
        if language == "sh":
            run_line(text, monkeypatch)
            continue
        (tmp_path / f"block{number}.py").write_text(text, encoding="utf-8")
        names = runpy.run_path(str(tmp_path / f"block{number}.py"), names)
        if "@kvplugins.hookimpl" in text:
            install(SimpleNamespace(**{name: names.pop(name) for name in list(names) if name.startswith("register_")}))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    (tmp_path / "b.md").write_text("## What is `kivi`?\n\n```sh\n# comment\n```\n")
    (tmp_path / "a.md").write_text("# A\n[1](#a) [2](#b) [3](b.md#what-is-kivi) [4](b.md#comment) [5](b.md) [6](c.md)")
    assert broken_links(tmp_path / "a.md") == ["#b", "b.md#comment", "c.md"]


def test_the_docs_list_every_wrapped_place_and_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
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
