"""Runs two sides on the same tokens, and finds where their caches first differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._planner import make_plan
from .._session.arguments import checked_tokens
from ..hf.build import describe
from .observe import Observation, Place, Side, Span

Mode = Literal["policy", "batch", "steps"]
_ROUNDING = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_FLOAT32_ROUNDING = 2e-4


@dataclass(frozen=True)
class Divergence:
    """The first difference beyond the tolerance."""

    step: int
    """0 is the prompt; 1 is the first decode step."""
    layer: int | None
    """None for the logits."""
    part: str
    """`keys`, `values`, `index <stream>`, `state <tensor>` or `logits`."""
    row: int
    position: int
    """Among the real tokens of the row."""
    error: float


@dataclass(frozen=True)
class Report:
    """What `diff` found. Print it."""

    sides: str
    divergence: Divergence | None
    tolerance: float
    errors: dict[int | None, dict[str, float]]
    """The largest relative error of each layer and part: at the diverging step, or else over all steps."""
    expected: str | None
    """Why the sides are expected to differ, if they are."""

    def __str__(self) -> str:
        lines = [self.sides]
        if found := self.divergence:
            step = f"decode step {found.step}" if found.step else "step 0 (the prompt)"
            place = found.part if found.layer is None else f"layer {found.layer}, {found.part}"
            lines.append(
                f"First divergence: {step}, {place}, row {found.row}, position {found.position}: "
                f"relative error {found.error:.2e}, beyond the tolerance of {self.tolerance:.2g}."
            )
        else:
            lines.append(f"No divergence beyond the tolerance of {self.tolerance:.2g}.")
        lines += [self.expected] if self.expected else []
        lines.append(f"Largest relative error per layer, {'at that step' if found else 'over all steps'}:")
        for layer, parts in self.errors.items():
            label = "output" if layer is None else f"layer {layer}"
            lines.append(f"  {label:<10}" + "  ".join(f"{part} {error:.1e}" for part, error in parts.items()))
        return "\n".join(lines)


def diff(
    model: Any,
    input_ids: Tensor,
    policy: str = "auto",
    *,
    against: str | None = None,
    mode: Mode = "policy",
    attention_mask: Tensor | None = None,
    steps: int = 8,
    tolerance: float | None = None,
) -> Report:
    """Find where a bad output starts. Both sides get the prompts, then the reference's `steps` greedy tokens.

    The reference is the exact cache in the mode `policy`; each row alone in `batch`; and one prefill, against feeding
    token by token, in `steps`. `against` gives the reference another spec. Prompts are padded on the left.
    """
    if mode not in ("policy", "batch", "steps"):
        raise KVPluginsError(f"mode must be 'policy', 'batch' or 'steps', not {mode!r}.")
    if steps < 0 or not (tolerance is None or tolerance >= 0):
        raise KVPluginsError("steps and tolerance must be 0 or more.")
    ids, mask = checked_tokens(model, input_ids, attention_mask)
    if bool((mask[:, :-1] > mask[:, 1:]).any() | (mask[:, -1] == 0).any()):
        raise KVPluginsError("diff needs left padding, and a token in every row. Set tokenizer.padding_side = 'left'.")
    architecture = describe(model, ids.shape[1] + steps)
    if architecture.encoder_decoder or (mode == "batch" and architecture.session_obstacle):
        raise KVPluginsError("diff needs a decoder-only model that keeps all its state in the cache.")
    against = against or ("auto" if mode == "policy" else policy)
    plans = [make_plan(architecture, spec, {}) for spec in (policy, against)]
    subject = Side(model, plans[0], mask, one_by_one=mode == "steps")
    reference = Side(model, plans[1], mask, alone=mode == "batch")

    lossy = " and ".join(dict.fromkeys(plan.spec for plan in plans if not plan.exact))
    declared = max(layer.tolerance for plan in plans for layer in plan.layers)
    errors: dict[int | None, dict[str, float]] = {}
    for step in range(steps + 1):
        # A prefill is exact under any policy. Later, single tokens may err more than the declared average.
        allowance = 2 * declared if step or mode == "steps" else 0
        limit = _ROUNDING.get(model.dtype, _FLOAT32_ROUNDING) + allowance if tolerance is None else tolerance
        expected = reference.advance(ids)
        divergence, step_errors = _compare(subject.advance(ids), expected, step, limit)
        for (layer, part), error in step_errors.items():
            parts = errors.setdefault(layer, {})
            parts[part] = error if divergence else max(error, parts.get(part, 0.0))
        if divergence:
            break
        ids = torch.cat(
            [ids, torch.stack([logits.argmax(1) for _, logits in expected[None, "logits"]]).to(ids.device)], 1
        )

    how = {
        "policy": ("", ""),
        "batch": (" in a batch", " on each row alone"),
        "steps": (" token by token", " in one prefill"),
    }
    note = None
    if lossy and divergence and not (divergence.step or mode == "steps"):
        note = f"{lossy} is lossy, but not during the prompt: this difference is not expected."
    elif lossy:
        note = (
            f"{lossy} is lossy, so the sides are expected to differ: by about {declared:g} in quantized tokens, in the "
            "tokens that are kept once any is evicted, and by more in deeper layers. Use 'auto' to rule that out."
        )
    return Report(
        f"{plans[0].spec}{how[mode][0]} against {plans[1].spec}{how[mode][1]}", divergence, limit, errors, note
    )


def _compare(
    found: Observation, expected: Observation, step: int, limit: float
) -> tuple[Divergence | None, dict[Place, float]]:
    first, largest = None, {}
    for place, spans in expected.items():
        largest[place] = 0.0
        for row, start, errors in _errors(found[place], spans):
            largest[place] = max(largest[place], float(errors.max()))
            if first is None and len(beyond := (errors > limit).nonzero()):
                index = int(beyond[0])
                first = Divergence(step, *place, row, start + index, float(errors[index]))
    return first, largest


def _errors(found: list[Span], expected: list[Span]) -> Iterator[tuple[int, int, Tensor]]:
    """For each row, the first position that both sides have, and the relative error of each position from there."""
    for row, ((found_start, a), (expected_start, b)) in enumerate(zip(found, expected)):
        start, end = max(found_start, expected_start), min(found_start + len(a), expected_start + len(b))
        if start < end:
            a, b = a[start - found_start : end - found_start], b[start - expected_start : end - expected_start]
            sizes = b.nan_to_num(0, 0, 0).norm(dim=1)
            errors = (a - b).where(a != b, 0).norm(dim=1) / sizes.clamp_min(float(sizes.median()) + 1e-12)
            yield row, start, errors.nan_to_num(torch.inf, torch.inf)
