import json

import kvplugins_pages
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvplugins
from broken import BROKEN
from kvplugins._cli import main
from kvplugins._registry import registry
from kvplugins._tools.text import read_text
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


@pytest.mark.parametrize("command", ["list", "plan", "generate", "compare", "diff", "conformance", "new"])
def test_help(run, command):
    code, out, _ = run(command, "--help")
    assert code == 0 and f"Usage: kvplugins {command}" in out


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


def test_conformance(run, install):
    install(early=BROKEN["ShiftsOneStepEarly"][0])
    code, out, _ = run("conformance", "full", "-k", "boundary")
    assert code == 0 and "2 passed, 0 failed, 1 skipped" in out
    code, out, _ = run("conformance", "--all", "-k", "boundary.window", "--json")
    assert code == 1 and [r["spec"] for r in json.loads(out)["results"] if r["status"] == "failed"] == ["early"]


def test_new_never_overwrites(run, tmp_path):
    assert run("new", "my-idea")[0] == 0
    (module := tmp_path / "kvplugins-my-idea" / "kvplugins_my_idea.py").write_text("edited")
    assert "already exists" in run("new", "my-idea")[2] and module.read_text() == "edited"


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
        (STORY.encode("cp1252"), "line 1 has the byte 0xe9. Save it as UTF-8"),
    ],
    ids=range(6),
)
def test_unusable_text_is_named_for_what_it_is(run, folder, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    code, _, err = run("compare", folder(), "--text", "text")
    assert code == 2 and message in err
