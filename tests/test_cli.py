import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kvplugins_pages
import pytest
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvplugins
from broken import BROKEN
from broken_kinds import ClampsOutliers
from kvplugins._cli.terminal import show_table
from kvplugins._registry import registry
from kvplugins._tools.text import read_text
from kvplugins_cli import app, main
from models import SMALL_KIVI, build

STORY = (
    "The café by the harbour opened at six.\n\nIts owner kept a list of every boat that came in, and of its cargo.\n"
    * 2
)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder that has story.txt. Returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text(STORY, encoding="utf-8")

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return call


COMMANDS = ["list", "plan", "calibrate", "generate", "compare", "diff", "conformance", "new", "serve", "eval"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse(run, command):
    code, out, _ = run(command, "--help")
    assert code == 0 and f"Usage: kvplugins {command}" in out
    examples = re.findall(rf"^ +kvplugins {command} (.*)", out.replace("\\\n", ""), re.MULTILINE)
    assert examples or command == "list"
    for example in examples:
        assert typer.main.get_command(app).commands[command].make_context(command, shlex.split(example)).params


def test_version(run):
    assert kvplugins.__version__ == version("kvplugins")
    assert run("--version") == (0, f"kvplugins {version('kvplugins')}\n", "")


@pytest.fixture
def python(tmp_path):
    """Runs a new Python, in which importing torch or transformers ends the process with the code 99."""
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(99)")

    def call(*arguments):  # both -c and -m look in the working directory first
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)

    return call


EXIT_CODES = """
import json, sys
from kvplugins_cli import main
codes = []
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stopped:
        codes.append(stopped.code)
print(json.dumps(codes))
"""


def test_help_version_and_mistakes_in_usage_import_neither_torch_nor_transformers(python):
    answers = ["--help", "--version", "serve M --port 1 --help", *(f"{command} --help" for command in COMMANDS)]
    mistakes = ["paln", "plan", "serve", "plan M --tokns 1", "plan M --tokens x", "plan M --batch 1 --batch 2"]
    done = python("-c", EXIT_CODES, "", *answers, *mistakes)
    assert done.returncode == 0
    assert json.loads(done.stdout.splitlines()[-1])[1:] == [0] * len(answers) + [2] * len(mistakes)


def test_real_work_announces_its_slow_import(python):
    done = python("-c", EXIT_CODES, "list")
    assert (done.returncode, done.stdout, done.stderr) == (99, "", "Importing torch and transformers\n")


@pytest.mark.parametrize(
    ("arguments", "start"),
    [("--version", "kvplugins "), ("--help", "Usage: "), ("plan --help", "Usage: kvplugins plan")],
)
def test_python_m_is_as_quick(python, arguments, start):
    done = python("-m", "kvplugins", *arguments.split())
    assert done.returncode == 0 and done.stdout.startswith(start)


def test_another_programs_help_is_left_alone(python, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "__init__.py").write_text("import kvplugins")
    for arguments in (["-m", "other", "--help"], ["-c", "import kvplugins", "-m", "kvplugins", "--help"]):
        done = python(*arguments)
        assert (done.returncode, done.stdout) == (99, "")


@pytest.fixture
def every_detail(monkeypatch):
    monkeypatch.setattr("kvplugins._cli.progress._SECONDS_BETWEEN_LINES", 0)


def percents(err, stage):
    return [int(percent) for percent in re.findall(rf"^{stage}.*: (\d+)%$", err, re.MULTILINE)]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_prompt_shows_progress_layer_by_layer_and_the_reply_does_not(run, folder, every_detail, name):
    layers = AutoConfig.from_pretrained(folder(name)).num_hidden_layers
    _, out, err = run("generate", folder(name), "--prompt", "x" * 12 * layers, "--max-new-tokens", 3)
    assert percents(err, "Reading") == [100 * done // layers for done in range(layers + 1)] and "Reading" not in out


@pytest.mark.parametrize(
    ("arguments", "stage"),
    [
        ("diff --steps 2 --tokens 20", "Running both"),
        ("diff --steps 2 --mode batch", "Running both"),
        ("compare -p full --no-stock --tokens 20 --scored 8", "Running the exact"),
    ],
)
def test_progress_reaches_100_percent_at_the_end_and_leaves_json_alone(run, folder, every_detail, arguments, stage):
    _, out, err = run(*arguments.split()[:1], folder(), *arguments.split()[1:], "--text", "story.txt", "--json")
    shown = percents(err, stage)
    assert json.loads(out) and shown == sorted(shown) and shown[0] == 0 and shown[-2] < shown[-1] == 100


def test_a_spinner_leaves_the_reply_on_stdout(run, folder, monkeypatch):
    arguments = "generate", folder(), "--prompt", "Some words", "--max-new-tokens", 5
    reply = run(*arguments)[1].partition("Cache:")[0]
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = run(*arguments)
    assert reply.strip() and out.partition("Cache:")[0] == reply and "\x1b[" in err


def test_checks_and_specs_are_counted(run, folder, every_detail):
    assert "(check 3 of 3)" in run("conformance", "full", "-k", "boundary")[2]
    assert "Trying specs: auto (1 of " in run("plan", folder(), "--budget", "1MiB")[2]


def test_list(run, install):
    registry().add("kvplugins-[red]broken", lambda: 1 / 0)
    install(kvplugins_pages, package="kvplugins-pages")
    install(moody=type("Moody", (kvplugins.Window,), {"status": classmethod(lambda _: 1 / 0)}))
    _, out, _ = run("list")
    assert "The status of moody, from test-plugin, failed" in out
    assert "group_size=32" in out and "kernel: C" in out and "kvplugins-[red]broken failed" in out
    policies = {policy["name"]: policy for policy in json.loads(run("list", "--json")[1])["policies"]}
    assert policies["kivi"]["options"]["bits"] == 4 and policies["pages"]["package"] == "kvplugins-pages"


def test_plan_needs_only_the_config(run, tmp_path):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = json.loads(run("plan", tmp_path, "--policy", "offloaded", "--tokens", 8000, "--json")[1])
    assert plan["nbytes"] == 0 and 1 <= plan["disk_nbytes"] / (2 * 8000 * 2 * 256 * 2) < 1.07
    assert [layer["policy"] for layer in plan["layers"]] == ["offloaded+full"] * 2
    assert "kivi+full" in run("plan", tmp_path, "--policy", "kivi")[1]
    assert "4,096 tokens do not fit" in run("plan", tmp_path, "--policy", "static(max_length=64)")[1]
    assert "do not fit" not in run("plan", tmp_path, "--policy", "static")[1]


@pytest.mark.parametrize(("name", "policy"), [("llama", "kivi"), ("rwkv", "auto"), ("t5", "kivi")])
def test_generate(run, folder, name, policy):
    code, out, _ = run("generate", folder(name), "--policy", policy, "--prompt", "[bold]Hi", "--max-new-tokens", 40)
    assert code == 0 and "tokens/s" in out and ("bytes" in out) == (name != "rwkv")
    assert not any(char in out for char in "\x1b\x07\x00\r")


def test_generate_reads_a_document_once_across_runs(run, folder):
    arguments = "generate", folder(), "--prompt-file", "story.txt", "--max-new-tokens", 5
    length = len(STORY.encode())
    assert "reused 0 of" in run(*arguments, "--session", "kept", "--policy", "full", "--prompt", "Who?")[2]
    _, out, err = run(*arguments, "--session", "kept", "--prompt", "How many?")
    assert f"reused {length} of" in err
    assert out.split("Cache:")[0] == run(*arguments, "--prompt", "How many?")[1].split("Cache:")[0]
    assert "was saved with the policy full" in run(*arguments, "--session", "kept", "--policy", "kivi")[2]


@pytest.mark.thorough_if(when=lambda name: name == "jamba")
@pytest.mark.parametrize("name", ["gemma3_text", "jamba"])
def test_compare(run, folder, tmp_path, name):
    specs = "auto", SMALL_KIVI, "kivi(bits=2, residual=0, group_size=4)", "kivi(residual=999)"
    code, out, _ = run(
        "compare", folder(name), "--policy", *specs, "--text", "story.txt", "--json", "--plot", "plot.png"
    )
    report = json.loads(out)
    exact, fine, coarse, _, dynamic, *_ = report["results"]
    assert code == 0 and exact["kl"] < 1e-6 and exact["top1_agreement"] == 1 and exact["kl"] < fine["kl"] < coarse["kl"]
    assert dynamic["name"] == "stock dynamic" and dynamic["perplexity"] == pytest.approx(exact["perplexity"], rel=1e-3)
    assert coarse["nbytes"] < exact["nbytes"] and "stock HQQ 4-bit" in report["skipped"]
    assert report["notes"] == ["kivi(residual=999) lost nothing: the passages may be too short for it to take effect."]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_compare_has_defaults_for_a_model_without_keys(run, folder):
    report = json.loads(run("compare", folder("mamba2"), "--text", "story.txt", "--no-stock", "--json")[1])
    assert [result["name"] for result in report["results"]] == ["auto", "stock dynamic"]


@pytest.mark.parametrize(
    ("command", "option"), [("generate", "--prompt-file"), ("compare", "--text"), ("diff", "--text")]
)
def test_a_tokenizer_of_another_model_is_named(run, folder, command, option):
    build("llama").save_pretrained("small")
    AutoTokenizer.from_pretrained(folder()).save_pretrained("small")
    code, _, err = run(command, "small", option, "story.txt")
    assert code == 2 and "model's own tokenizer" in err


def test_compare_scores_the_tokens_after_the_prompt(run, folder):
    ids = AutoTokenizer.from_pretrained(folder())(STORY, return_tensors="pt").input_ids[:, :71]
    labels = ids.clone()
    labels[:, :51] = -100
    expected = AutoModelForCausalLM.from_pretrained(folder())(ids, labels=labels).loss.exp()
    sizes = "--tokens", 50, "--scored", 20, "--passages", 1
    assert f"{expected:.2f}" in run("compare", folder(), "-p", "auto", "--text", "story.txt", "--no-stock", *sizes)[1]


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["--policy", "full"], 0, "No divergence"),
        (["--mode", "batch"], 0, "auto in a batch against auto on each row alone"),
        (["--mode", "steps", "--tokens", 20], 0, "No divergence"),
        (["--policy", "sliding(window=4)"], 1, "is lossy, so the sides are expected to differ"),
        (["--policy", SMALL_KIVI, "--against", "full", "--tolerance", 1e-5, "--json"], 1, '"step": 1'),
    ],
)
def test_diff(run, folder, arguments, code, text):
    found = run("diff", folder(), "--text", "story.txt", "--steps", 2, *arguments)
    assert found[0] == code and text in found[1]


def test_conformance(run):
    code, out, _ = run("conformance", "full", "-k", "boundary")
    assert code == 0 and "2 passed, 0 failed, 1 skipped" in out


@pytest.mark.thorough
def test_conformance_of_all_names_the_one_that_fails(run, install):
    install(early=BROKEN["ShiftsOneStepEarly"][0])
    code, out, _ = run("conformance", "--all", "-k", "boundary.window", "--json")
    assert code == 1 and [r["spec"] for r in json.loads(out)["results"] if r["status"] == "failed"] == ["early"]


def test_conformance_that_skips_all_is_no_pass(run):
    code, out, _ = run("conformance", "full", "-k", "score.best")
    assert code == 1 and "No check ran on full, so this is no pass" in out


def test_conformance_on_a_model(run, install, folder):
    install(clamps=ClampsOutliers)
    model = build("llama", vocab_size=256, head_dim=16)
    model.model.layers[1].self_attn.v_proj.weight[3] *= 500
    model.save_pretrained("outliers")
    assert run("conformance", "clamps", "-k", "model.tokens", "--model", folder())[0] == 0
    code, out, _ = run("conformance", "clamps", "-k", "model.tokens", "--model", "outliers")
    assert code == 1 and "FAILED model.tokens" in out


def test_new_never_overwrites(run, tmp_path):
    assert run("new", "my-idea")[0] == 0
    (module := tmp_path / "kvplugins-my-idea" / "kvplugins_my_idea.py").write_text("edited")
    assert "already exists" in run("new", "my-idea")[2] and module.read_text() == "edited"


@pytest.mark.parametrize(("arguments", "base"), [([], "Codec"), (["--kind", "score"], "Score")])
def test_new_writes_the_kind_that_is_asked_for(run, arguments, base):
    assert run("new", "idea", *arguments)[0] == 0
    assert re.search(rf"^class \w+\(.*\b{base}\)", Path("kvplugins-idea/kvplugins_idea.py").read_text(), re.MULTILINE)


def test_the_header_of_a_table_is_no_markup(capsys):
    show_table(["mine(name='[red]x[/blue]')"], [])
    assert capsys.readouterr().out == "mine(name='[red]x[/blue]')\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "MODEL", "--policy", "kivy"], "Did you mean 'kivi'"),
        (["plan", "MODEL", "--policy", "\x1b[2J"], "Malformed"),
        (["plan", "./missing"], "no folder"),
        (["plan", "."], "Cannot load the config"),
        (["plan", "MODEL", "--tokens", "0"], "--tokens"),
        (["generate", "MODEL"], "prompt is empty"),
        (["generate", "MODEL", "--prompt", "a", "--device", "toaster"], "not available"),
        (["generate", "MODEL", "--prompt", "a", "--session", "story.txt"], "not a session file"),
        (["generate", "MODEL", "--prompt", "a", "--session", "missing/kept"], "existing folder"),
        (["generate", "MODEL", "--prompt-file", "missing.txt"], "Cannot read"),
        (["compare", "MODEL", "--text", "story.txt", "--tokens", "9000"], "too short"),
        (["compare", "MODEL", "--text", "story.txt", "--plot", "plot.docx"], "--plot needs"),
        (["conformance"], "at least one spec"),
        (["conformance", "kivi(bits=5)"], "bits must be"),
        (["conformance", "full", "-k", "nothing"], "No check has"),
        (["new", "../up"], "cannot name a policy"),
        (["new", "kivi"], "already taken"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(run, folder, arguments, message):
    code, _, err = run(*(folder() if argument == "MODEL" else argument for argument in arguments))
    assert code == 2 and message in err and "Traceback" not in err and "\x1b[2J" not in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(STORY.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == STORY


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
        (b"Hi", "too short"),
        (bytes(range(256)) * 9, "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("Кафе у гавани открылось в шесть.".encode("cp1251"), "line 1 has the byte 0xca. Save it as UTF-8"),  # noqa: RUF001
        (STORY.encode() + "é".encode()[:1], "line 7 has the byte 0xc3"),
    ],
    ids=range(7),
)
def test_unusable_text_is_named_for_what_it_is(run, folder, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    code, _, err = run("compare", folder(), "--text", "text")
    assert code == 2 and message in err


def test_windows_1252_is_read_and_the_command_says_so(run, folder, tmp_path):
    (tmp_path / "text").write_bytes(b"\x93Caf\xe9\x94 costs \x805,\r\nsaid Zo\xeb.")
    assert read_text(tmp_path / "text") == "“Café” costs €5,\nsaid Zoë."
    code, _, err = run("generate", folder(), "--prompt-file", "text", "--max-new-tokens", 1)
    assert code == 0 and "read as Windows-1252" in err


def test_plan_serves_every_policy(run, folder):
    specs = "full", "kivi"
    alone = [run("plan", folder(), "-p", spec, "--json")[1] for spec in specs]
    both = run("plan", folder(), "-p", specs[0], f"--policy={specs[1]}", "--json")[1]
    assert json.loads(both) == list(map(json.loads, alone))
    tables = [run("plan", folder(), "-p", spec)[1] for spec in specs]
    assert run("plan", folder(), "-p", specs[0], "-p", specs[1])[1] == "\n".join(tables)


def test_no_option_drops_a_value(run):
    examples = {"dtype": ("float32", "float16"), "mode": ("batch", "steps"), "kind": ("codec", "score")}
    for name, command in typer.main.get_command(app).commands.items():
        required = ["MODEL"] if name in ("plan", "calibrate", "generate", "compare", "diff", "serve", "new") else []
        if name == "eval":
            required = ["MODEL", "--tasks", "any"]
        for option in command.params:
            if option.param_type_name != "option" or option.multiple or (name, option.name) == ("plan", "policy"):
                continue
            flag, (first, second) = option.opts[0], examples.get(option.name, (1, 2))
            twice = [flag, *option.secondary_opts] if option.is_flag else [flag, first, option.opts[-1], second]
            text = ["--text", "story.txt"] if name in ("compare", "diff") and flag != "--text" else []
            if len(twice) > 1:
                code, _, err = run(name, *required, *text, *twice)
                assert code == 2 and f"Error: {flag}" in err and "takes one value" in err


@pytest.mark.parametrize(
    ("path", "cause"), [("~draft", "No such file"), ("loop", "symbolic links"), ("./" + "x" * 300, "too long")]
)
def test_an_unusable_path_is_named_with_its_cause(run, folder, tmp_path, path, cause):
    (tmp_path / "loop").symlink_to("loop")
    for arguments in (
        ["plan", path],
        ["generate", folder(), "--prompt-file", path],
        ["diff", folder(), "--text", path],
    ):
        code, _, err = run(*arguments)
        assert code == 2 and cause in err


def test_a_folder_named_in_latin_1(run, folder):
    name = shutil.copytree(folder(), os.fsdecode(b"mod\xe8le"))
    shutil.copy("story.txt", name)
    assert run("plan", name)[0] == 0
    assert run("generate", folder(), "--prompt-file", f"{name}/story.txt", "--max-new-tokens", 1)[0] == 0
    code, _, err = run("generate", name, "--prompt", "a", "--max-new-tokens", 1)
    assert code == 2 and "not UTF-8" in err and "Rename" in err


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xef\xbb\xbf{}", "byte-order mark"),
        (b'{"a": 1,}', "line 1"),
        (b'{"eos_token_id": ["2"]}', "without quotes"),
        (None, "symbolic links"),
    ],
)
def test_a_config_that_cannot_be_read_is_not_skipped(run, folder, file, content, cause):
    path = Path(shutil.copytree(folder(), "model"), file)
    path.unlink()
    path.write_bytes(content) if content else path.symlink_to(file)
    code, _, err = run("generate", "model", "--prompt", "a")
    assert code == 2 and file in err and cause in err


def test_generate_runs_the_models_own_spec_unless_told_otherwise(run, folder, kernel_calls):
    path = Path(shutil.copytree(folder(), "model"), "generation_config.json")
    path.write_text(json.dumps({"cache_config": {"kvplugins": "kivi", "residual": 2, "group_size": 2}}))
    arguments = "generate", "model", "--prompt", "Some words to quantize", "--max-new-tokens", 3
    assert run(*arguments, "--policy", "full")[0] == 0 and not kernel_calls
    assert "the model's default, plugin:kivi" in run(*arguments)[2] and kernel_calls


def test_a_named_policy_gets_none_of_the_models_own_options(run, folder):
    shutil.copytree(folder(), "shipped")
    options = {"kvplugins": "auto", "layers": {"0": "sliding(window=2)"}}
    Path("shipped/generation_config.json").write_text(json.dumps({"cache_config": options}))

    def outputs(model):
        generate = ["generate", model, "-p", "auto", "--prompt-file", "story.txt", "--max-new-tokens", 4]
        replies = [run(*generate, *more)[1] for more in ([], ["--session", f"{Path(model).name}.session"])]
        lengths = ["--text", "story.txt", "--tokens", "0.0625k"]
        compared = json.loads(run("compare", model, "-p", "auto", "--no-stock", "--scored", 2, "--json", *lengths)[1])
        sizes = compared["prompt_tokens"], [result["nbytes"] for result in compared["results"]]
        return [reply.partition("the first after")[0] for reply in replies], sizes, run("diff", model, *lengths)[:2]

    replies, sizes, report = outputs("shipped")
    assert (replies, sizes, report) == outputs(folder())
    assert all("Cache: " in reply for reply in replies) and sizes[0] == 64 and report[0] == 0
