"""Which specs fit a budget of memory, for `kvplugins plan --budget`."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import KVPluginsError
from .._plan import Plan
from .terminal import show, show_table, size


class Candidate(NamedTuple):
    spec: str
    loss: str
    cross_attention: str | None = None
    """The codec that goes with it on an encoder-decoder."""


_CALIBRATE = "; needs kvplugins calibrate"
_EXACT = Candidate("auto", "none")
# By their recall in docs/performance.md, best first.
_CODECS = (
    Candidate("kivi(bits=8)", "hardly any", "kivi(bits=8, residual=0)"),
    Candidate("calibrated(bits=4)", f"hardly any{_CALIBRATE}"),
    Candidate("calibrated(bits=3)", f"small{_CALIBRATE}"),
    Candidate("calibrated(bits=2)", f"small{_CALIBRATE}"),
    Candidate("kivi", "small", "kivi(residual=0)"),
    Candidate("calibrated(bits=1.5)", f"visible{_CALIBRATE}"),
    Candidate("calibrated(bits=1)", f"visible{_CALIBRATE}"),
    Candidate("kivi(key_bits=4, value_bits=2)", "visible", "kivi(key_bits=4, value_bits=2, residual=0)"),
    Candidate("kivi(bits=2)", "large: it cannot quote its context", "kivi(bits=2, residual=0)"),
)
_WINDOW = Candidate(
    "sliding(window={}, sinks=4)+kivi", "forgets all but the latest tokens; set prefill_chunk_size", "kivi(residual=0)"
)
_KEPT_STEP = 256  # the window is a multiple of so many tokens
_ON_DISK = "offloaded(to='disk')"
UNBOUNDED = (
    "A score or a selection keeps state beside the tokens, such as recent queries, which plan cannot bound. "
    "Measure cache.nbytes while it generates."
)


class Fitter(NamedTuple):
    plan: Callable[[str, str | None], Plan]
    """For a spec, and a codec for cross-attention."""
    measure: Callable[[Plan, int], int]
    """The bytes in memory of all rows, after a prefill of so many tokens."""
    peak: Callable[[Plan, int], int | None]
    """The most that they take on any way to so many tokens. This is what must fit."""
    tokens: int
    budget: int
    cross_attention: str | None
    """The user's codec, which replaces those of the candidates."""

    def report(self) -> dict[str, Any]:
        """`fits` and `too_large` are each least lossy first."""
        report: dict[str, Any] = {"fits": [], "too_large": [], "notes": []}
        exact = self.plan(_EXACT.spec, self.cross_attention)
        candidates = [self._for_model(candidate, exact) for candidate in (_EXACT, *_CODECS)]
        if self.tokens > _KEPT_STEP:
            candidates.append(self._largest(self._for_model(_WINDOW, exact)))
        peaks: list[int] = []
        for candidate in candidates:
            plan = self._plan_if_it_applies(candidate)
            if plan is None or (peak := self.peak(plan, self.tokens)) is None:
                continue
            if peaks and (peak >= peaks[0] or peak in peaks):  # it would lose more, and save nothing
                continue
            peaks.append(peak)
            row = candidate._asdict() | {"nbytes": self.measure(plan, self.tokens), "peak_nbytes": peak}
            if peak <= self.budget:
                report["fits"].append(row)
            else:
                report["too_large"].append(row | {"most_tokens": self._most_tokens(plan)})
        if not self._fits(exact, self.tokens):
            on_disk = self._plan_if_it_applies(candidates[0]._replace(spec=_ON_DISK))
            if on_disk and self._fits(on_disk, self.tokens):
                loss = "is exact" if on_disk.exact else "loses no more than auto"
                report["notes"].append(f"{_ON_DISK} fits and {loss}, but each step reads the cache from a file.")
            report["notes"].append(f"Specs such as snapkv(budget=2048)+kivi are left out. {UNBOUNDED}")
        return report

    def _for_model(self, candidate: Candidate, exact: Plan) -> Candidate:
        """With the codec that this model's cross-attention gets, if any."""
        if self.cross_attention is None:
            if exact.cross_layers and self._plan_if_it_applies(candidate._replace(spec=_EXACT.spec)):
                return candidate
            return candidate._replace(cross_attention=None)
        loss = candidate.loss
        if not exact.exact:
            loss = "that of the cross-attention's codec" + ("" if candidate is _EXACT else f", and besides: {loss}")
        return Candidate(candidate.spec, loss, self.cross_attention)

    def _plan_if_it_applies(self, candidate: Candidate) -> Plan | None:
        try:
            return self.plan(candidate.spec, candidate.cross_attention)
        except KVPluginsError:
            return None

    def _fits(self, plan: Plan, tokens: int) -> bool:
        peak = self.peak(plan, tokens)
        return peak is not None and peak <= self.budget

    def _largest(self, template: Candidate) -> Candidate:
        """With as many tokens as fit, short of all; or with the fewest, if not even those do."""

        def keeping(kept: int) -> Candidate:
            return template._replace(spec=template.spec.format(kept))

        def is_too_large(kept: int) -> bool:
            plan = self._plan_if_it_applies(keeping(kept))
            return plan is None or not self._fits(plan, self.tokens)

        counts = range(_KEPT_STEP, min(self.tokens, 2**31 - 1), _KEPT_STEP)
        fitting = bisect_right(counts, False, key=is_too_large)
        return keeping(counts[max(fitting - 1, 0)])

    def _most_tokens(self, plan: Plan) -> int:
        return bisect_right(range(1, self.tokens), False, key=lambda tokens: not self._fits(plan, tokens))


def _arguments(row: dict[str, Any]) -> str:
    return f"{row['spec']} --cross-attention {row['cross_attention']!r}" if row["cross_attention"] else row["spec"]


def show_report(report: dict[str, Any], asked: str) -> None:
    def cells(row: dict[str, Any]) -> tuple[str, str, str]:
        return _arguments(row), size(row["nbytes"]), size(row["peak_nbytes"])

    headers, budget = ("spec", "after a prefill", "at most"), size(report["budget"])
    if report["fits"]:
        show(f"These fit {asked} in {budget}, least lossy first:\n")
        show_table((*headers, "loss"), [(*cells(row), row["loss"]) for row in report["fits"]], numeric=(1, 2))
    else:
        least = min(report["too_large"], key=lambda row: row["peak_nbytes"])
        show(f"Nothing fits {asked} in {budget}. {_arguments(least)} would, in {size(least['peak_nbytes'])}.")
    if report["too_large"]:
        show("\nThese need a larger budget, fewer tokens or fewer rows:\n")
        rows = [(*cells(row), f"{row['most_tokens']:,}") for row in report["too_large"]]
        show_table((*headers, "tokens that fit"), rows, numeric=(1, 2, 3))
    show("\n" + "\n".join(report["notes"]))
