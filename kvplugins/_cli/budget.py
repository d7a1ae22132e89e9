"""Which specs fit a budget of memory, for `kvplugins plan --budget`."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import KVPluginsError
from .._plan import Plan
from .progress import Progress
from .sizing import UNBOUNDED, Sizer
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
_WINDOW_STEP = 256  # the window is a multiple of so many tokens
_MAX_WINDOW = 2**31 - 1
_ON_DISK = "offloaded(to='disk')"


@dataclass(frozen=True)
class Fitter:
    """Tries each candidate on rows of `tokens` tokens, against `budget` bytes."""

    sizer: Sizer
    tokens: int
    budget: int
    cross_attention: str | None
    """The user's codec, which replaces those of the candidates."""

    def findings(self, progress: Progress) -> dict[str, Any]:
        """As --json gives them. `fits` and `too_large` are each least lossy first."""
        progress.stage("Trying specs")
        exact = self.sizer.plan(_EXACT.spec, self.cross_attention)
        candidates = [self._with_cross_attention(candidate, exact) for candidate in (_EXACT, *_CODECS)]
        if self.tokens > _WINDOW_STEP:
            candidates.append(self._largest_window(self._with_cross_attention(_WINDOW, exact)))

        fits, too_large = [], []
        peaks: list[int] = []
        for number, candidate in enumerate(candidates, 1):
            progress.detail(f"{candidate.spec} ({number} of {len(candidates)})")
            plan = self._plan_if_it_applies(candidate)
            if plan is None:
                continue
            peak = self.sizer.peak(plan, self.tokens)
            if peak is None:
                continue
            if peaks and (peak >= peaks[0] or peak in peaks):  # it would lose more, and save nothing
                continue
            peaks.append(peak)
            row = candidate._asdict() | {"nbytes": self.sizer.after_prefill(plan, self.tokens), "peak_nbytes": peak}
            if peak <= self.budget:
                fits.append(row)
            else:
                too_large.append(row | {"most_tokens": self._most_tokens(plan)})
        return {"fits": fits, "too_large": too_large, "notes": self._other_ways(exact)}

    def _other_ways(self, exact: Plan) -> list[str]:
        """Notes on what else might help, if the exact cache does not fit."""
        if self._fits(exact, self.tokens):
            return []
        notes = []
        on_disk = self._plan_if_it_applies(self._with_cross_attention(_EXACT, exact)._replace(spec=_ON_DISK))
        if on_disk and self._fits(on_disk, self.tokens):
            loss = "is exact" if on_disk.exact else "loses no more than auto"
            notes.append(f"{_ON_DISK} fits and {loss}, but each step reads the cache from a file.")
        notes.append(f"Specs such as snapkv(budget=2048)+kivi are left out. {UNBOUNDED}")
        return notes

    def _with_cross_attention(self, candidate: Candidate, exact: Plan) -> Candidate:
        """With the codec that this model's cross-attention gets: the user's, the candidate's own, or none."""
        if self.cross_attention is None:
            if exact.cross_layers and self._plan_if_it_applies(candidate._replace(spec=_EXACT.spec)):
                return candidate
            return candidate._replace(cross_attention=None)
        if exact.exact:
            loss = candidate.loss
        elif candidate is _EXACT:
            loss = "that of the cross-attention's codec"
        else:
            loss = f"that of the cross-attention's codec, and besides: {candidate.loss}"
        return Candidate(candidate.spec, loss, self.cross_attention)

    def _plan_if_it_applies(self, candidate: Candidate) -> Plan | None:
        try:
            return self.sizer.plan(candidate.spec, candidate.cross_attention)
        except KVPluginsError:
            return None

    def _fits(self, plan: Plan, tokens: int) -> bool:
        peak = self.sizer.peak(plan, tokens)
        return peak is not None and peak <= self.budget

    def _largest_window(self, template: Candidate) -> Candidate:
        """With the largest window that fits and is shorter than the rows; or with the smallest, if none fits."""

        def with_window(window: int) -> Candidate:
            return template._replace(spec=template.spec.format(window))

        def is_too_large(window: int) -> bool:
            plan = self._plan_if_it_applies(with_window(window))
            return plan is None or not self._fits(plan, self.tokens)

        windows = range(_WINDOW_STEP, min(self.tokens, _MAX_WINDOW), _WINDOW_STEP)
        fitting = bisect_right(windows, False, key=is_too_large)  # how many come before the first that is too large
        return with_window(windows[max(fitting - 1, 0)])

    def _most_tokens(self, plan: Plan) -> int:
        """The longest rows that fit, which is the number of lengths that do."""
        return bisect_right(range(1, self.tokens), False, key=lambda tokens: not self._fits(plan, tokens))


def _arguments(row: dict[str, Any]) -> str:
    """What to type after --policy."""
    if row["cross_attention"]:
        return f"{row['spec']} --cross-attention {row['cross_attention']!r}"
    return row["spec"]


def show_what_fits(report: dict[str, Any], asked: str) -> None:
    def cells(row: dict[str, Any]) -> tuple[str, str, str]:
        return _arguments(row), size(row["nbytes"]), size(row["peak_nbytes"])

    headers = ("spec", "after a prefill", "at most")
    budget = size(report["budget"])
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
