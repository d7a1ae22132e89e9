"""Eviction by score, here and in kvpress: whether the two predict the same, and how fast each decodes. In float32.

kvpress needs an environment of its own. `--python` names its interpreter, which runs `kvpress_side.py`.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors.torch import load

import common
import kvplugins
from quality import tokens_of

PRESSES = {
    "snapkv": "SnapKVPress",
    "tova": "TOVAPress",
    "keydiff": "KeyDiffPress",
    "knorm": "KnormPress",
    "expected_attention": "ExpectedAttentionPress",
}
AGREEMENT_PROMPT_TOKENS, COMPARED_TOKENS = 1000, 8
STEP_PROMPT_TOKENS, TURNS, STEPS_PER_TURN = 4000, 16, 5


class Method(NamedTuple):
    """One way to compress: our spec, and what kvpress needs to do the same."""

    spec: str
    press: str | None = None
    keep: float = 1.0
    adaptive: bool = False


UNCOMPRESSED = Method("auto")
PYRAMID = Method("snapkv(keep=0.5, per_layer='pyramid')", "PyramidKVPress", 0.5)


def uniform_and_adaptive(score, keep):
    return [
        Method(f"{score}(keep={keep})", PRESSES[score], keep),
        Method(f"{score}(keep={keep}, per_head='adaptive')", PRESSES[score], keep, adaptive=True),
    ]


class Ours:
    """A model with one of our caches."""

    def __init__(self, device):
        self._model = common.load(torch.float32, device)
        self._cache = None

    def prefill(self, tokens, method):
        self._cache = kvplugins.make_cache(self._model, method.spec)
        self._feed(tokens)

    def predict(self, tokens):
        """Feed `tokens` one at a time. Returns the log-probabilities `[tokens, vocab]` that follow them."""
        return torch.stack([self._feed([token]) for token in tokens]).log_softmax(-1)

    def step_seconds(self, tokens):
        times = []
        for token in tokens:
            start = time.perf_counter()
            self._feed([token])
            times.append(time.perf_counter() - start)
        return times

    def _feed(self, tokens):
        ids = torch.tensor([tokens], device=self._model.device)
        # The copy to the CPU waits for an accelerator, so that a step's time is whole. kvpress's side does the same.
        return self._model(ids, cache=self._cache, logits_to_keep=1).logits[0, -1].cpu()


class Theirs:
    """The same three verbs, carried out by the process that has kvpress."""

    def __init__(self, process):
        self._process = process

    def prefill(self, tokens, method):
        self.ask("prefill", tokens=tokens, press=method.press, keep=method.keep, adaptive=method.adaptive)

    def predict(self, tokens):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "predictions.safetensors")
            self.ask("predict", tokens=tokens, path=str(path))
            return load(path.read_bytes())["log_probabilities"]

    def step_seconds(self, tokens):
        return self.ask("step_seconds", tokens=tokens)

    def ask(self, command, **arguments):
        print(json.dumps({"command": command, **arguments}), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise SystemExit(
                f"kvpress's side stopped during {command!r}; its error is above. "
                f"Is kvpress installed for {self._process.args[0]}?"
            )
        return json.loads(answer)


@contextmanager
def both_sides(options):
    script = Path(__file__).with_name("kvpress_side.py")
    command = [options.python, str(script), common.MODEL, f"--device={options.device}", f"--threads={options.threads}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        theirs = Theirs(process)
        print("Theirs:", ", ".join(f"{name} {version}" for name, version in theirs.ask("versions").items()))
        yield Ours(options.device), theirs


def prompt_and_rest(tokens, prompt_tokens, later_tokens, what="tokens"):
    needed = prompt_tokens + later_tokens
    if len(tokens) < needed:
        raise SystemExit(f"The text has {len(tokens):,} {what}, and this section needs {needed:,}. Name a longer one.")
    return tokens[:prompt_tokens], tokens[prompt_tokens:needed]


def print_differences(ours, theirs, methods, prompt, later):
    """The first row is the floor that rounding sets. The last column is the effect of compressing at all."""

    def predictions(side, method):
        side.prefill(prompt, method)
        return side.predict(later)

    def print_row(name, found, expected):
        between_sides, effect = (found - expected).abs().max(), (expected - exact).abs().max()
        print(f"{name:52} {between_sides:16.1e} {effect:24.1e}", flush=True)

    print(f"{'':52} {'ours - kvpress':>16} {'kvpress - uncompressed':>24}")
    exact = predictions(theirs, UNCOMPRESSED)
    print_row("uncompressed", predictions(ours, UNCOMPRESSED), exact)
    for method in methods:
        print_row(method.spec, predictions(ours, method), predictions(theirs, method))


def agreement(options):
    """the largest difference in any log-probability, on 8 tokens fed one at a time after a prompt of 1,000"""
    tokens = tokens_of(options.text).tolist()
    text = prompt_and_rest(tokens, AGREEMENT_PROMPT_TOKENS, COMPARED_TOKENS)
    unrepeated = prompt_and_rest(
        list(dict.fromkeys(tokens)), AGREEMENT_PROMPT_TOKENS, COMPARED_TOKENS, "different tokens"
    )
    methods = [method for score in PRESSES for method in uniform_and_adaptive(score, 0.5)]
    with both_sides(options) as (ours, theirs):
        print_differences(ours, theirs, [*methods, PYRAMID], *text)
        # In the first layer a key's norm depends on its token alone, so rounding decides which repeats knorm keeps.
        print("\nOn a prompt in which no token repeats, so that no key norms tie:")
        print_differences(ours, theirs, uniform_and_adaptive("knorm", 0.5), *unrepeated)


def step(options):
    """the median decode step after a prompt of 4,000 tokens, the two processes taking turns"""
    prompt, later = prompt_and_rest(tokens_of(options.text).tolist(), STEP_PROMPT_TOKENS, TURNS * STEPS_PER_TURN)
    with both_sides(options) as (ours, theirs):
        print(f"{'':52} {'ours, ms':>10} {'kvpress, ms':>12} {'kvpress / ours':>15}")
        # The uncompressed row shows how much of a ratio is there without any eviction.
        for method in [UNCOMPRESSED, *uniform_and_adaptive("snapkv", 0.25)]:
            times = {ours: [], theirs: []}
            for side in times:
                side.prefill(prompt, method)
            for start in range(0, len(later), STEPS_PER_TURN):
                for side in times:
                    # A turn's first step competes with the other process's threads, which spin before they sleep.
                    times[side] += side.step_seconds(later[start : start + STEPS_PER_TURN])[1:]
            our_ms, their_ms = 1e3 * median(times[ours]), 1e3 * median(times[theirs])
            print(f"{method.spec:52} {our_ms:10.1f} {their_ms:12.1f} {their_ms / our_ms:15.2f}", flush=True)


def interpreter(path):
    if shutil.which(path) is None:
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    return path


def configure(parser):
    parser.add_argument("--python", type=interpreter, required=True, help="the Python of an environment with kvpress")
    parser.add_argument("--text", type=Path, required=True, help="the docs use the test split of WikiText-2")


if __name__ == "__main__":
    common.run(__doc__, [agreement, step], configure)
