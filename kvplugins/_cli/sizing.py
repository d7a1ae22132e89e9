"""The bytes of a spec's cache for one model and batch, which both halves of `kvplugins plan` ask for."""

from dataclasses import dataclass
from typing import Any

from .._plan import Plan, peak_nbytes
from ..hf import build

UNBOUNDED = (
    "A score or a selection keeps state beside the tokens, such as recent queries, which plan cannot bound. "
    "Measure cache.nbytes while it generates."
)


@dataclass(frozen=True)
class Sizer:
    config: Any
    rows: int
    encoder_tokens: int | None

    def plan(self, spec: str, cross_attention: str | None) -> Plan:
        if cross_attention is None:
            return build.plan(self.config, spec)
        return build.plan(self.config, spec, cross_attention=cross_attention)

    def after_prefill(self, plan: Plan, tokens: int) -> int:
        """The bytes in memory of all rows, after a prefill of so many tokens."""
        return self.rows * plan.nbytes(tokens, self.encoder_tokens)

    def peak(self, plan: Plan, tokens: int) -> int | None:
        """The most that they take on any way to so many tokens, which is what must fit. None if it has no bound."""
        return peak_nbytes(plan, tokens, self.encoder_tokens, self.rows)
