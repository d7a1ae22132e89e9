"""`kvplugins.calibrate`: checks its arguments, measures the model, and saves the result where specs will find it."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._calibratable import Calibratable
from .._errors import KVPluginsError
from .._format import calibration as calibration_format
from .._format import paths
from .._identity.likeness import Likeness, difference, likeness
from .._planner import make_plan
from ..hf import build, peft
from ..hf.layers import position_limit
from . import folders, passages
from .measuring import Sums, measured_layers, name_of
from .passages import Progress
from .runner import Runner
from .source import DEFAULT_SPEC
from .value import Calibration, shared


def calibrate(
    model: Any,
    tokenizer: Any = None,
    policy: str = DEFAULT_SPEC,
    *,
    text: str | Tensor | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool | Callable[[str], object] = True,
) -> Path:
    """Measure a model for the policies of a spec that need it, and return the file that holds the result.

    `text` is a string or token ids; by default the model writes its own. `output` is a file or a folder; by default
    the user's cache folder, where specs find it. `progress` goes to stderr, or to a function that takes a line.

    A config in place of a model is measured on noise. That serves tests of a policy, and needs an `output`.
    """
    if not isinstance(policy, str):
        raise KVPluginsError(f"policy must be a spec, not {type(policy).__name__}. Pass a text as text=.")
    if not (tokenizer is None or callable(tokenizer)):
        raise KVPluginsError(f"Expected the model's tokenizer, not a {type(tokenizer).__name__}. Pass a text as text=.")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if not isinstance(model, torch.nn.Module):
        stand_ins = stand_ins_for(model, policy)
        if output is None or text is not None:
            raise KVPluginsError("A calibration needs the loaded model, not its config. Load it with from_pretrained.")
        target = _target(likeness(model, build.describe(model)), output)
        _save(list(stand_ins.values()), target)
        return target

    model = peft.without_wrappers(model)
    authors = stand_ins_for(model, policy).keys()
    if not hasattr(model, "generate"):
        raise KVPluginsError(
            f"A calibration needs a model that predicts tokens, not {type(model).__name__}. Load it with its head, as "
            "AutoModelForCausalLM does. The result serves the model without one too."
        )
    ours = likeness(model, build.describe(model))
    if not ours.weights:
        raise KVPluginsError("This model has no weights that could be read. Load it with from_pretrained.")
    target = _target(ours, output)
    with torch.inference_mode(False), _evaluating(model):
        made = _measured(model, tokenizer, text, authors, ours, _reporter(progress))
    _save(made, target)
    return target


def stand_ins_for(model: Any, spec: str) -> Mapping[type[Calibratable], Calibration]:
    """The classes that a spec needs measured, each with a calibration on noise. That shows their faults early."""
    found = make_plan(getattr(model, "config", model), build.describe(model), spec, {}).calibrations
    if not found:
        raise KVPluginsError(f"{spec} needs no calibration. Name a policy that does, such as {DEFAULT_SPEC}.")
    return found


def _reporter(progress: bool | Progress) -> Progress:
    if callable(progress):
        return progress
    if progress:
        return lambda line: print(line, file=sys.stderr, flush=True)
    return lambda line: None


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """As `model.eval()`, but each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _measured(
    model: Any, tokenizer: Any, text: object, authors: Iterable[type[Calibratable]], ours: Likeness, report: Progress
) -> list[Calibration]:
    all_sums = [Sums(author) for author in authors]
    needs = {need for sums in all_sums for need in sums.author.calibration_needs}
    if "gradients" in needs and any(weight.is_inference() for weight in model.parameters()):
        raise KVPluginsError("This calibration needs gradients. Load the model outside torch.inference_mode().")
    runner = Runner(model)
    architecture = runner.architecture
    limits = [limit for limit in (position_limit(model.config), architecture.rope_switch) if limit]
    length = passages.passage_length(min(limits) - architecture.prefix_tokens if limits else None)
    texts: Iterable[Tensor]
    if text is None:
        texts = passages.own_passages(runner, tokenizer, length, report)
        count = passages.own_passage_count(length)
    else:
        texts = passages.given_passages(text, tokenizer, length, runner.vocabulary)
        count = len(texts)
    for number, passage in enumerate(texts, 1):
        report(f"Measuring passage {number} of {count}")
        for sample in runner.samples(passage, needs):
            for sums in all_sums:
                sums.add(sample)
    layers = measured_layers(architecture)
    return [
        shared(name_of(sums.author), sums.author.calibration_version, ours, sums.concluded(layers)) for sums in all_sums
    ]


def _target(ours: Likeness, output: object) -> Path:
    """The file to write, in a folder that has just proved writable."""
    if output is None:
        path = _cached_file(ours)
    else:
        path = folders.named_file(output)
        calibration_format.check_replaceable(path)
    try:
        if output is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        paths.check_writable(path)
    except OSError as error:
        fix = "Set XDG_CACHE_HOME to a writable folder." if output is None else "Name a file in a writable folder."
        raise KVPluginsError(f"Cannot write {os.fspath(path)!r}: {error}. {fix}") from error
    return path


def _cached_file(ours: Likeness) -> Path:
    """The model's file in the cache folder. An earlier one may have another name, if it was made in another dtype."""
    for path in folders.cached_files(ours.shape):
        with suppress(KVPluginsError):
            if difference(calibration_format.read_model(path), ours) is None:
                return path
    return folders.cache_folder() / folders.cached_name(ours.shape, ours.mark)


def _save(made: list[Calibration], path: Path) -> None:
    """The file keeps what it has for other policies of the same model."""
    try:
        earlier = calibration_format.read(path)
    except KVPluginsError:  # there is none, or it is damaged
        earlier = ()
    model = made[0].model
    replaced = {calibration.policy for calibration in made}
    others = [other for other in earlier if other.policy not in replaced and difference(other.model, model) is None]
    calibration_format.write(path, [*made, *others])
