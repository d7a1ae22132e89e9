"""`kvplugins eval`. It imports the harness only when it runs, so that the other commands need none."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import KVPluginsError
from . import tasks as task_lookup
from .loading import AsJson, Device, Dtype, Model, check_length, checked_device, load_model, load_tokenizer, token_count
from .scoreboard import show_scores
from .subjects import MoreSpecs, Specs, all_specs, decoder_config
from .terminal import show, show_json, tell


def evaluate(
    model: Model,
    tasks: Annotated[
        list[str], typer.Option(metavar="NAMES", help="Tasks, groups, patterns or YAML files, with commas between.")
    ],
    policy: Specs = None,
    more: MoreSpecs = None,
    include_path: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder of your own task files.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only so many documents of each task.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Examples in each context. Else the task's.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", "--apply-chat-template", help="Put each context in the chat template.")
    ] = False,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help='For the tasks, such as {"max_seq_lengths": [4096]}.')
    ] = None,
    max_length: Annotated[
        int | None,
        token_count("--max-length", "Longer requests lose their start. By default the model's length.", least=2),
    ] = None,
    dtype: Dtype = "auto",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Run tasks of EleutherAI's lm-eval harness under each policy, and show the scores side by side."""
    specs = all_specs(policy, more) or ["auto"]
    given = {"pretrained": model} | _parsed(metadata)  # RULER sizes its prompts with this model's tokenizer
    config = decoder_config(model, specs)
    check_length(config, max_length or 0, "Lower --max-length.")
    checked_device(device)
    tokenizer = load_tokenizer(model)
    if chat and not tokenizer.chat_template:
        raise KVPluginsError(f"{model!r} has no chat template. Drop --chat.")
    try:
        from ..hf.harness import PolicyLM
    except ModuleNotFoundError as error:
        raise KVPluginsError(str(error)) from error
    manager, names = task_lookup.find(tasks, include_path, given)

    loaded = load_model(model, config, dtype, device)
    # All are made first, so that a policy that cannot run is found before the others have taken hours.
    with _no_warnings_about_a_loaded_model():
        subjects = {spec: PolicyLM(loaded, spec, tokenizer=tokenizer, max_length=max_length) for spec in specs}
    options = {"limit": limit, "num_fewshot": num_fewshot, "apply_chat_template": chat}
    runs = {}
    for number, (spec, subject) in enumerate(subjects.items(), 1):
        tell(f"Evaluating {spec} ({number} of {len(specs)})")
        runs[spec] = _run(subject, names, manager, options)

    scores = {spec: run["results"] for spec, run in runs.items()}
    documents = {task: counts["effective"] for task, counts in runs[specs[0]]["n-samples"].items()}
    precision, first = str(loaded.dtype).removeprefix("torch."), subjects[specs[0]]
    longest = max(subject.longest_request for subject in subjects.values())
    notes = []
    if first.cut_requests:
        notes.append(
            f"{first.cut_requests:,} requests lost their start to the length of {first.max_length:,} tokens, before "
            "any policy saw it. --max-length sets that length."
        )
    if as_json:
        settings = {"dtype": precision, "device": device, "max_length": first.max_length, "metadata": given, **options}
        sizes = {"documents": documents, "longest_request": longest}
        show_json({"model": model, **settings, **sizes, "results": scores, "notes": notes})
    else:
        show(f"{model}: {precision}, {device}\n")
        show_scores(scores, documents, runs[specs[0]]["higher_is_better"])
        show(f"\nThe longest request had {longest:,} tokens. A policy that keeps as many exact changes nothing.")
        for note in notes:
            show(note)


def _parsed(metadata: str | None) -> dict[str, Any]:
    fix = """Write it like --metadata '{"max_seq_lengths": [4096]}'."""
    try:
        parsed = json.loads(metadata or "{}")
    except ValueError as error:
        raise KVPluginsError(f"--metadata is not JSON: {error}. {fix}") from error
    if not isinstance(parsed, dict):
        raise KVPluginsError(f"--metadata must be a JSON object. {fix}")
    return parsed


@contextmanager
def _no_warnings_about_a_loaded_model() -> Iterator[None]:
    """The harness would warn, twice for each policy, of options that this command does not have."""
    logger = logging.getLogger("lm_eval.models.huggingface")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _run(subject: Any, names: list[str], manager: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The harness seeds itself and loads the tasks anew, so that every policy gets the same requests."""
    from lm_eval import simple_evaluate

    try:
        with redirect_stdout(sys.stderr):  # it prints while it works, which would spoil the JSON
            return simple_evaluate(subject, tasks=names, task_manager=manager, log_samples=False, **options)
    except KVPluginsError:
        raise
    except Exception as error:  # a task is a template, a data set and often a program, each with errors of its own
        reason = " ".join(str(error).split())[:400]
        raise KVPluginsError(
            f"The harness could not run {', '.join(names):.200} under {subject.policy}: {type(error).__name__}: "
            f"{reason} (Check the task's file, its data set and the packages that it needs. "
            "kvplugins.hf.harness.PolicyLM runs it from Python, with a traceback.)"
        ) from error
