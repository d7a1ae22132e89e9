"""The checks of what outlives a cache: nothing in this process, and all that matters in its state."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import SkipTest

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import kvplugins

from ._oracle import Format, forget_contents
from ._part_checks import Feeder
from ._register import Checks
from ._subject import Subject
from ._verdicts import expect, expect_close, expect_equal

CHECKS = Checks()

_NOT_INSTALLED = 3  # an exit status
_CHILD = "import sys; from kvplugins_conformance._lifetime_checks import main; main(*sys.argv[1:])"


def _feeder(subject: Subject, kind: str, shift: int = 0, gain: float = 1.0) -> Feeder:
    """A cache that is past every boundary, and has room for 8 more tokens."""
    feeder = Feeder(subject, kind, Format(value_dim=16, shift=shift))
    feeder.oracle.gain = gain
    feeder.update(max(feeder.room(2 * subject.long + 140) - 8, 1))
    return feeder


def _use_and_drop(subject: Subject, kind: str, shift: int) -> None:
    feeder = _feeder(subject, kind, shift)
    for answer in feeder.update(1):
        if answer.kv and answer.output is None:  # so that a codec's `attend` runs too
            torch.nn.functional.scaled_dot_product_attention(answer.inputs[0], *answer.kv)


@CHECKS.add("memory.released")
def _memory_released(subject: Subject) -> None:
    """Once a cache is gone, so is every tensor that was made for it. Tables that an earlier cache made may stay."""
    kinds = subject.main_kinds()
    for kind in kinds:
        _use_and_drop(subject, kind, 0)
    gc.freeze()  # from here on, the collector lists only new objects
    try:
        for kind in kinds:
            _use_and_drop(subject, kind, 100)
        forget_contents()
        gc.collect()
        left = [x for x in gc.get_objects() if issubclass(type(x), Tensor) and x.ndim]
    finally:
        gc.unfreeze()
    shapes = [tuple(x.shape) for x in left]
    expect(sum(x.nbytes for x in left) <= 256, "the tensors that outlive their cache", "none", f"{shapes!s:.200}")


def _next_steps(feeder: Feeder) -> dict[str, Tensor]:
    """All that the layers answer to a few more tokens."""
    results = {}
    for step, count in enumerate((1, 6, 1)):
        for index, answer in enumerate(feeder.update(count)):
            named = {}
            if answer.kv:
                named["keys"], named["values"] = answer.plain()
            if answer.output is not None:
                named["attention"] = answer.output
            for name, x in (named | answer.others).items():
                results[f"the {name} of layer {index} at step {step}"] = x.detach().cpu().clone()
    return results


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, path)


def main(spec: str, device: str, folder: str, *kinds: str) -> None:
    """In the new process: continue from each saved state, and then fill a new cache as the first process did."""
    torch.set_num_threads(1)
    names = [term.split("(")[0].strip() for term in spec.removeprefix("plugin:").split("+")]
    if not set(names) <= kvplugins.installed_policies().keys():
        sys.exit(_NOT_INSTALLED)
    subject = Subject(spec, device)
    for kind in kinds:
        feeder = Feeder(subject, kind)
        feeder.cache.load_state(load_file(Path(folder, f"{kind}.state")))
        feeder.cache.to(device)
        feeder.oracle.rows = feeder.oracle.new_tokens(feeder.cache.get_seq_length())
        _save(_next_steps(feeder), Path(folder, f"{kind}.continued"))
        _save(_next_steps(_feeder(subject, kind)), Path(folder, f"{kind}.again"))


def _run_new_process(subject: Subject, folder: str, kinds: list[str]) -> None:
    # With another seed for `hash`, which a policy must not depend on.
    other_hashes = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": other_hashes, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", _CHILD, subject.spec, str(subject.device), folder, *kinds]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode == _NOT_INSTALLED:
        raise SkipTest("a new process does not find the policy, since no entry point names it")
    last_lines = "\n".join(child.stderr.splitlines()[-6:])
    expect(not child.returncode, "a new process that is given the state", "no error", f"this:\n{last_lines}")


@CHECKS.add("state.process")
def _state_process(subject: Subject) -> None:
    """A new process continues from the state as this one does. Its first cache gives what a later one gives here."""
    kinds = subject.main_kinds()
    expected = {}
    with tempfile.TemporaryDirectory(prefix="kvplugins-conformance-", ignore_cleanup_errors=True) as folder:
        for kind in kinds:
            _feeder(subject, kind, shift=100, gain=9.0)  # what a policy keeps of this, the new process lacks
            feeder = _feeder(subject, kind)
            _save(feeder.cache.state(), Path(folder, f"{kind}.state"))
            expected[kind] = _next_steps(feeder)
        _run_new_process(subject, folder, kinds)
        for kind in kinds:
            for suffix, how in (("continued", "that is given the state"), ("again", "that is fed the same tokens")):
                found = load_file(Path(folder, f"{kind}.{suffix}"))
                expect_equal(f"what a new process {how} answers", sorted(expected[kind]), sorted(found))
                for name, x in expected[kind].items():
                    expect_close(f"{name} of a {kind} model, in a new process {how}", x, found[name], 1e-4)
