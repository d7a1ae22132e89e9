"""The checks on a loaded model."""

from unittest import SkipTest

import torch
from torch import Tensor

import kvplugins

from ._coverage import expect_an_answer, skip_unless_sealed
from ._programs import run
from ._real import KIND, RealSubject
from ._subject import max_length
from ._verdicts import expect

_STEPS = 3


def _prompt(subject: RealSubject) -> int:
    """A length that leaves some of the passage, and of a fixed-shape cache, for the steps."""
    subject.kinds()
    length = subject.ids.shape[1]
    if limit := max_length(subject.cache(KIND)):
        length = min(length, limit)
    return max(length - 16, 1)


def _model_tokens(subject: RealSubject) -> None:
    """Every layer holds, keeps and reads the right tokens of the model's own keys, values and queries."""
    run(subject, KIND, [("update", _prompt(subject)), ("steps", 2), ("update", 3), ("crop", 1), ("steps", 1)])
    skip_unless_sealed(subject, _prompt(subject))


def _model_rows(subject: RealSubject) -> None:
    """So it does in a padded batch, whose rows then move, and in a new cache that is given the state."""
    start = [("reset", 2), ("pad", 0, 5), ("update", _prompt(subject))]
    run(subject, KIND, [*start, ("select", 1, 0), ("reload",), ("steps", 1), ("nbytes",)])
    skip_unless_sealed(subject, _prompt(subject))


def _model_attention(subject: RealSubject) -> None:
    """A policy's own attention is right on those tokens, and does not always decline."""
    coverage = run(subject, KIND, [("update", _prompt(subject)), ("mode", "attend"), ("steps", 1)])
    if not coverage.asked_codecs:
        raise SkipTest("the policy brings no attention of its own to this model")
    skip_unless_sealed(subject, _prompt(subject))
    expect_an_answer(subject, [coverage])


def _log_probabilities(subject: RealSubject, spec: str) -> Tensor:
    """`[1 + steps, vocabulary]`: after the prompt, and after each of the tokens that follow it in the passage."""
    model, prompt = subject.model, _prompt(subject)
    cache = kvplugins.make_cache(model, spec)
    chunks = subject.ids[:, : prompt + _STEPS].split([prompt] + [1] * _STEPS, 1)
    logits = [model(ids, cache=cache, use_cache=True).logits[0, -1].float() for ids in chunks]
    return torch.stack(logits).log_softmax(1)


@torch.no_grad()
def _model_logits(subject: RealSubject) -> None:
    """The model runs with the cache. Its logits are finite, and under an exact policy those of `auto`."""
    found, truth = _log_probabilities(subject, subject.spec), _log_probabilities(subject, "auto")
    expect(not found.isnan().any(), "the logits", "finite numbers", "NaN or infinity")
    divergences = (truth.exp() * (truth - found)).nan_to_num().sum(1).tolist()
    limit = 1e-5 if subject.model.dtype == torch.float32 else 2e-2
    exact_steps = 1 + _STEPS if subject.plans[KIND].exact else 1  # the prefill is exact under any policy
    for step in range(exact_steps):
        expect(divergences[step] <= limit, f"the KL from auto at step {step}", f"at most {limit}", divergences[step])
    skip_unless_sealed(subject, _prompt(subject))


CHECKS = {
    "model.tokens": _model_tokens,
    "model.rows": _model_rows,
    "model.attention": _model_attention,
    "model.logits": _model_logits,
}
