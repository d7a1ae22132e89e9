"""`kvplugins eval` and its model for the harness, on task files written here. Nothing is downloaded."""

import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import kvplugins
from masked import greedy, log_likelihood
from models import build
from test_cli import run  # noqa: F401

pytestmark = pytest.mark.slow

DOCUMENTS = [
    {"text": "The code is 41. The boats came in late. The code is", "choices": ["41", "7", "none"], "answer": 0},
    {"text": "Ann has the key. It rained all day. The key is with", "choices": ["Bo", "Ann", "x"], "answer": 1},
]
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 6},
    },
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    import datasets
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    def own_tasks_only(**options):  # the harness's take seconds to list
        return TaskManager(**options | {"include_defaults": False})

    monkeypatch.setattr("lm_eval.tasks.TaskManager", own_tasks_only)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it starts pip, which takes seconds


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    (root / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    data = {"data_files": {"test": str(root / "data.jsonl")}, "cache_dir": str(root / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    others = {"[red]broken": TASKS["pick"] | {"test_split": "missing"}}
    group = {"group": "all", "task": ["pick"], "aggregate_metric_list": [{"metric": "acc"}]}
    (root / "all.yaml").write_text(json.dumps(group))
    for name, task in (TASKS | others).items():
        (root / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))  # JSON is YAML
    return root


@pytest.fixture(scope="module")
def saved(folder, tmp_path_factory):
    """As `folder`, but the tokenizer has the end token that the harness needs, and the context matters more."""
    root = tmp_path_factory.mktemp("models")

    def save(name="llama"):
        if not (path := root / name).exists():
            build(name, vocab_size=257, initializer_range=0.3).save_pretrained(path)
            transformers.AutoTokenizer.from_pretrained(folder(), eos_token="<end>").save_pretrained(path)
        return str(path)

    return save


def subject(path, policy="auto", **options):
    from kvplugins.hf.harness import PolicyLM

    return PolicyLM(path, policy, device="cpu", **options)


def evaluated(model, tasks, names=TASKS, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    return simple_evaluate(model, tasks=list(names), task_manager=manager, bootstrap_iters=0, **options)


def answers(results):
    """The log-likelihoods, the flags for a greedy continuation and the texts, of every request."""
    samples = {task: [sample["filtered_resps"] for sample in found] for task, found in results["samples"].items()}
    likelihoods, flags = zip(*(pair for sample in samples["pick"] for pair in sample))
    return [*likelihoods, *(sample[0] for sample in samples["roll"])], flags, [sample[0] for sample in samples["write"]]


@pytest.mark.parametrize(
    ("name", "max_length"),
    [("llama", None), ("llama", 20), ("gemma3_text", None), ("qwen3_5_text", None), ("jamba", 20)],
)
def test_auto_equals_the_stock_model(saved, tasks, name, max_length):
    import kvplugins.hf.harness  # noqa: F401  registers the name

    options = {"model_args": {"pretrained": saved(name), "max_length": max_length}, "device": "cpu"}
    ours, stock = evaluated("kvplugins", tasks, **options), evaluated("hf", tasks, **options)
    assert answers(ours)[0] == pytest.approx(answers(stock)[0], abs=1e-3) and answers(ours)[1:] == answers(stock)[1:]
    assert (ours["config"]["policy"], ours["config"]["cut_requests"]) == ("auto", 8 if max_length else 0)


def test_every_kind_of_request_runs_under_the_policy(saved, tasks):
    lm = subject(saved(), "sliding(window=8)")
    found, _, written = answers(evaluated(lm, tasks))

    def expected(window):
        model, encode, texts = lm.model, lm.tokenizer.encode, [document["text"] for document in DOCUMENTS]
        pairs = [(encode(doc["text"]), encode(f" {choice}")) for doc in DOCUMENTS for choice in doc["choices"]]
        pairs += [([lm.tokenizer.eos_token_id], encode(text)) for text in texts]
        replies = [lm.tok_decode(greedy(model, encode(text), 6, window)) for text in texts]
        return pytest.approx([log_likelihood(model, *pair, window) for pair in pairs], abs=1e-3), replies

    assert (found, written) == expected(8)
    assert found != expected(None)[0] and written != expected(None)[1]


def test_the_policy_replaces_the_models_own_spec(saved):
    lm = subject(saved(), "sliding(window=8)")
    lm.model.generation_config.cache_config = {"kvplugins": "kivi", "residual": 2, "group_size": 2}
    text = DOCUMENTS[0]["text"]
    written = lm.generate_until([SimpleNamespace(args=(text, {"max_gen_toks": 6}))])
    assert written == [lm.tok_decode(greedy(lm.model, lm.tok_encode(text), 6, 8))]


@pytest.mark.parametrize("policy", ["auto", "knorm(budget=8)"])
@pytest.mark.parametrize(
    "shipped",
    [
        {"cache_config": {"layers": {"0": "sliding(window=2)"}}},
        {"cache_implementation": "plugin:auto", "cache_config": {"layers": {"0": "sliding(window=2)"}}},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ],
)
def test_the_models_own_cache_settings_reach_no_request(saved, policy, shipped):
    lm, requests = subject(saved(), policy), [SimpleNamespace(args=(DOCUMENTS[0]["text"], {"max_gen_toks": 6}))]
    expected = lm.generate_until(requests)
    vars(lm.model.generation_config).update(shipped)
    assert lm.generate_until(requests) == expected


def test_a_greedy_continuation_is_flagged_and_choices_share_their_context(saved, fed):
    lm = subject(saved(), "full")
    context = lm.tok_encode("The boats came in")
    best = greedy(lm.model, context, 2)
    shapes = fed(lm.model)
    found = lm._loglikelihood_tokens([(("", ""), context, choice) for choice in (best, [best[0], best[1] ^ 1])])
    assert [flag for _, flag in found] == [True, False] and shapes == [(1, 16), (1, 1), (1, 1), (1, 1)]


def test_what_cannot_run_under_a_policy_is_refused(saved, folder):
    def request(*args):
        return [SimpleNamespace(args=args)]

    for message, attempt in {
        "one at a time": lambda: subject(saved(), batch_size="auto"),
        "Set max_length instead": lambda: subject(saved(), truncation=True),
        "decoder-only": lambda: subject(folder("t5")),
        "takes a cache": lambda: subject(folder("rwkv")),
        "end-of-text token": lambda: subject(folder()),
        "at most 4 to score": lambda: subject(saved(), max_length=4).loglikelihood(request("a", "long answer")),
        "the policy decides": lambda: subject(saved(), max_length=999).generate_until(
            request("a", {"cache_implementation": "static"})
        ),
    }.items():
        with pytest.raises(kvplugins.KVPluginsError, match=message):
            attempt()


def test_the_command_puts_policies_side_by_side(run, saved, tasks):  # noqa: F811
    specs = "auto", "sliding(window=8)"
    arguments = "eval", saved(), "-p", *specs, "--tasks", "pick, roll", "--tasks", "write", "--include-path", tasks
    code, out, _ = run(*arguments, "--json", "--limit", 1)
    report = json.loads(out)
    assert code == 0 and report["documents"] == {"pick": 1, "roll": 1, "write": 1} and report["notes"] == []
    assert report["longest_request"] == len(DOCUMENTS[0]["text"]) + 5
    exact, windowed = (report["results"][spec]["roll"]["bits_per_byte,none"] for spec in specs)
    stock = evaluated("hf", tasks, ["roll"], model_args={"pretrained": saved()}, device="cpu", limit=1)
    assert exact == pytest.approx(stock["results"]["roll"]["bits_per_byte,none"]) != windowed
    table = run(*arguments, "--limit", 1)[1]
    assert f"roll 1 bits_per_byte lower {exact:.4f} {windowed:.4f}" in " ".join(table.split())


def test_the_command_takes_groups_and_files(run, saved, tasks):  # noqa: F811
    code, out, _ = run("eval", saved(), "--tasks", f"all,{tasks / 'roll.yaml'}", "--include-path", tasks, "--limit", 1)
    assert code == 0 and all(row in " ".join(out.split()) for row in ("all acc higher", "pick 1 acc", "roll 1 bits"))


def test_the_command_hands_its_options_to_the_harness(run, saved):  # noqa: F811
    Path("sized.py").write_text(
        "import datasets\n"
        "def load(pretrained, sizes, **others):\n"
        "    rows = [{'text': 'a' * size, 'choices': ['a', 'b'], 'answer': 0} for size in sizes]\n"
        "    return {'test': datasets.Dataset.from_list(rows)}\n"
    )
    lines = "task: sized", "custom_dataset: !function sized.load", "test_split: test", "doc_to_text: text"
    Path("sized.yaml").write_text("\n".join([*lines, *(f"{key}: {value}" for key, value in TASKS["pick"].items())]))
    arguments = "eval", saved(), "--tasks", "sized", "--include-path", ".", "--max-length", 30
    arguments += "--metadata", '{"sizes": [5, 20, 40]}'
    assert "2 requests lost their start" in (out := run(*arguments)[1]) and "+-" in out
    assert "4 requests lost their start" in run(*arguments, "--chat")[1]  # the template adds 18 tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks", "pik"], "Unknown task 'pik'. Did you mean 'pick'"),
        (["--tasks", ","], "names no task"),
        (["--tasks", "pick", "--metadata", "{'a': 1}"], "not JSON"),
        (["--tasks", "pick", "--metadata", "[1]"], "JSON object"),
        (["--tasks", "pick", "-p", "kivy"], "Did you mean 'kivi'"),
        (["--tasks", "roll", "-p", "keydiff(keep=0.5)"], "has no prompt"),
        (["--tasks", "*broken"], "could not run [red]broken"),
    ],
)
def test_a_mistake_gets_a_message(run, saved, tasks, arguments, message):  # noqa: F811
    code, _, err = run("eval", saved(), "--include-path", tasks, *arguments)
    assert code == 2 and message in err and "Traceback" not in err


def test_without_the_harness_the_command_names_the_extra(run, saved, monkeypatch):  # noqa: F811
    monkeypatch.delitem(sys.modules, "kvplugins.hf.harness", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval.api.registry", None)
    code, _, err = run("eval", saved(), "--tasks", "pick")
    assert code == 2 and "pip install 'kvplugins[eval]'" in err


def test_the_public_class_keeps_its_form():
    from kvplugins.hf import harness

    assert harness.__all__ == ["PolicyLM"]
    assert list(inspect.signature(harness.PolicyLM).parameters) == ["pretrained", "policy", "options"]
