"""`kvplugins.calibrate`."""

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
from .runner import Runner
from .source import DEFAULT_SPEC
from .value import Calibration, shared

Report = Callable[[str], object]


def calibrate(
    model: Any,
    tokenizer: Any = None,
    policy: str = DEFAULT_SPEC,
    *,
    text: str | Tensor | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool | Report = True,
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
    is_loaded = isinstance(model, torch.nn.Module)
    model = peft.without_wrappers(model) if is_loaded else model
    stand_ins = stand_ins_for(model, policy)
    if not is_loaded and (output is None or text is not None):
        raise KVPluginsError("A calibration needs the loaded model, not its config. Load it with from_pretrained.")
    if is_loaded and not hasattr(model, "generate"):
        raise KVPluginsError(
            f"A calibration needs a model that predicts tokens, not {type(model).__name__}. Load it with its head, as "
            "AutoModelForCausalLM does. The result serves the model without one too."
        )
    ours = likeness(model, build.describe(model))
    if is_loaded and not ours.weights:
        raise KVPluginsError("This model has no weights that could be read. Load it with from_pretrained.")
    target = _target(ours, output)
    if is_loaded:
        report = progress if callable(progress) else _print if progress else lambda line: None
        with torch.inference_mode(False), _evaluating(model):
            made = _measured(model, tokenizer, text, stand_ins, ours, report)
    else:
        made = list(stand_ins.values())
    return _saved(made, target)


def stand_ins_for(model: Any, spec: str) -> Mapping[type[Calibratable], Calibration]:
    """The classes that a spec needs measured. Trying them on noise shows their faults before the long run."""
    found = make_plan(getattr(model, "config", model), build.describe(model), spec, {}).calibrations
    if not found:
        raise KVPluginsError(f"{spec} needs no calibration. Name a policy that does, such as {DEFAULT_SPEC}.")
    return found


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _measured(
    model: Any, tokenizer: Any, text: object, authors: Iterable[type[Calibratable]], ours: Likeness, report: Report
) -> list[Calibration]:
    all_sums = [Sums(author) for author in authors]
    needs = {need for sums in all_sums for need in sums.author.calibration_needs}
    if "gradients" in needs and any(weight.is_inference() for weight in model.parameters()):
        raise KVPluginsError("This calibration needs gradients. Load the model outside torch.inference_mode().")
    runner = Runner(model)
    architecture = runner.architecture
    limits = [position_limit(model.config), architecture.rope_switch]
    length = passages.passage_length(min((n - architecture.prefix_tokens for n in limits if n), default=None))
    texts: Iterable[Tensor]
    if text is None:
        texts, count = passages.own_passages(runner, tokenizer, length, report), passages.own_passage_count(length)
    else:
        texts = passages.given_passages(text, tokenizer, length, runner.vocabulary)
        count = len(texts)
    for number, passage in enumerate(texts, 1):
        report(f"Measuring passage {number} of {count}")
        for sample in runner.samples(passage, needs):
            for sums in all_sums:
                sums.add(sample)
    layers = measured_layers(architecture)
    return [shared(name_of(x.author), x.author.calibration_version, ours, x.concluded(layers)) for x in all_sums]


def _target(ours: Likeness, output: object) -> Path:
    """The file to write, in a folder that has just proved writable."""
    if output is not None:
        path = folders.named_file(output)
        calibration_format.check_replaceable(path)
    else:
        earlier = next((path for path in folders.cached_files(ours.shape) if _is_for(path, ours)), None)
        path = earlier or folders.cache_folder() / folders.cached_name(ours.shape, ours.mark)
    try:
        if output is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        paths.check_writable(path)
    except OSError as error:
        fix = "Set XDG_CACHE_HOME to a writable folder." if output is None else "Name a file in a writable folder."
        raise KVPluginsError(f"Cannot write {os.fspath(path)!r}: {error}. {fix}") from error
    return path


def _is_for(path: Path, ours: Likeness) -> bool:
    try:
        return difference(calibration_format.read_model(path), ours) is None
    except KVPluginsError:
        return False


def _saved(made: list[Calibration], path: Path) -> Path:
    """The file keeps what it has for other policies of the same model."""
    model, names = made[0].model, {calibration.policy for calibration in made}
    others: list[Calibration] = []
    with suppress(KVPluginsError):
        others = [x for x in calibration_format.read(path) if x.policy not in names and not difference(x.model, model)]
    calibration_format.write(path, [*made, *others])
    return path
