"""`kvplugins eval`: runs the lm-eval harness once for each policy. The harness is optional, so it is imported late."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from kvplugins_cli.commands import EvalOptions
from kvplugins_cli.messages import tell

from .._errors import KVPluginsError
from .loading import check_length, checked_device, load_model, load_tokenizer, one_line
from .progress import showing_progress
from .scoreboard import show_scores
from .subjects import all_specs, decoder_config
from .tasks import find_tasks
from .terminal import dtype_name, show, show_json


def run(options: EvalOptions) -> None:
    specs = all_specs(options.policy, options.more) or ["auto"]
    # RULER's tasks size their prompts with the tokenizer of `pretrained`.
    metadata = {"pretrained": options.model} | _parsed_metadata(options.metadata)
    config = decoder_config(options.model, specs)
    if options.max_length:
        check_length(config, options.max_length, "Lower --max-length.")
    checked_device(options.device)
    tokenizer = load_tokenizer(options.model)
    if options.chat and not tokenizer.chat_template:
        raise KVPluginsError(f"{options.model!r} has no chat template. Drop --chat.")
    with showing_progress() as progress:
        progress.stage("Importing the harness")
        try:
            from ..hf.harness import PolicyLM
        except ModuleNotFoundError as error:
            raise KVPluginsError(str(error)) from error
        progress.stage("Looking up the tasks")
        manager, names = find_tasks(options.tasks, options.include_path, metadata)

    model = load_model(options.model, config, options.dtype, options.device)
    # All are made first, so that a policy that cannot run is found before the others have taken hours.
    with _no_warnings_about_a_loaded_model():
        subjects = {spec: PolicyLM(model, spec, tokenizer=tokenizer, max_length=options.max_length) for spec in specs}
    settings = {"limit": options.limit, "num_fewshot": options.num_fewshot, "apply_chat_template": options.chat}
    outcomes = {}
    for number, (spec, subject) in enumerate(subjects.items(), 1):
        tell(f"Evaluating {spec} ({number} of {len(specs)})")  # no spinner: the harness draws its own bars
        outcomes[spec] = _evaluate(subject, names, manager, settings)

    # Every policy got the same requests, so the first can speak for all.
    first_subject = subjects[specs[0]]
    first_outcome = outcomes[specs[0]]
    scores = {spec: outcome["results"] for spec, outcome in outcomes.items()}
    documents = {task: counts["effective"] for task, counts in first_outcome["n-samples"].items()}
    longest = max(subject.longest_request for subject in subjects.values())
    notes = _notes_on_cuts(first_subject)
    if options.as_json:
        report = {
            "model": options.model,
            "dtype": dtype_name(model),
            "device": options.device,
            "max_length": first_subject.max_length,
            "metadata": metadata,
            **settings,
            "documents": documents,
            "longest_request": longest,
            "results": scores,
            "notes": notes,
        }
        show_json(report)
    else:
        show(f"{options.model}: {dtype_name(model)}, {options.device}\n")
        show_scores(scores, documents, first_outcome["higher_is_better"])
        show(f"\nThe longest request had {longest:,} tokens. A policy that keeps as many exact changes nothing.")
        for note in notes:
            show(note)


def _notes_on_cuts(subject: Any) -> list[str]:
    if not subject.cut_requests:
        return []
    return [
        f"{subject.cut_requests:,} requests lost their start to the length of {subject.max_length:,} tokens, before "
        "any policy saw it. --max-length sets that length."
    ]


def _parsed_metadata(metadata: str | None) -> dict[str, Any]:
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


def _evaluate(subject: Any, names: list[str], manager: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The harness seeds itself and loads the tasks anew, so that every policy gets the same requests."""
    from lm_eval import simple_evaluate

    try:
        with redirect_stdout(sys.stderr):  # it prints while it works, which would spoil the JSON
            return simple_evaluate(subject, tasks=names, task_manager=manager, log_samples=False, **settings)
    except KVPluginsError:
        raise
    except Exception as error:  # a task is a template, a data set and often a program, each with errors of its own
        reason = one_line(error, most=400)
        raise KVPluginsError(
            f"The harness could not run {', '.join(names):.200} under {subject.policy}: {type(error).__name__}: "
            f"{reason} (Check the task's file, its data set and the packages that it needs. "
            "kvplugins.hf.harness.PolicyLM runs it from Python, with a traceback.)"
        ) from error
