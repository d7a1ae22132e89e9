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


_CALIBRATE = "; needs kvplugins calibrate"
# By their recall in docs/performance.md, best first.
_KEEPING_ALL = (
    Candidate("auto", "none"),
    Candidate("kivi(bits=8)", "hardly any"),
    Candidate("calibrated(bits=4)", f"hardly any{_CALIBRATE}"),
    Candidate("calibrated(bits=3)", f"small{_CALIBRATE}"),
    Candidate("calibrated(bits=2)", f"small{_CALIBRATE}"),
    Candidate("kivi", "small"),
    Candidate("calibrated(bits=1.5)", f"visible{_CALIBRATE}"),
    Candidate("calibrated(bits=1)", f"visible{_CALIBRATE}"),
    Candidate("kivi(key_bits=4, value_bits=2)", "visible"),
    Candidate("kivi(bits=2)", "large: it cannot quote its context"),
)
_FORGETTING = (
    Candidate("snapkv(budget={})+kivi", "forgets what recent tokens do not attend to; set prefill_chunk_size"),
    Candidate("sliding(window={}, sinks=4)+kivi", "forgets all but the latest tokens; set prefill_chunk_size"),
)
_KEPT_STEP = 256  # a forgetting spec keeps a multiple of so many tokens
_ON_DISK = "offloaded(to='disk')"


class Fitter(NamedTuple):
    plan: Callable[[str], Plan]
    measure: Callable[[Plan, int], int]
    """The bytes in memory of all rows, at so many tokens."""
    tokens: int
    budget: int

    def report(self) -> dict[str, Any]:
        """`fits` and `too_large` are each least lossy first."""
        report: dict[str, Any] = {"fits": [], "too_large": [], "notes": []}
        forgetting = map(self._largest, _FORGETTING) if self.tokens > _KEPT_STEP else ()
        for candidate in (*_KEEPING_ALL, *forgetting):
            if (plan := self._plan_if_it_applies(candidate.spec)) is None:
                continue
            nbytes = self.measure(plan, self.tokens)
            row = {"spec": candidate.spec, "nbytes": nbytes, "loss": candidate.loss}
            if nbytes <= self.budget:
                report["fits"].append(row)
            else:
                report["too_large"].append(row | {"most_tokens": self._most_tokens(plan)})
        if any(row["spec"] == "auto" for row in report["too_large"]):
            on_disk = self._plan_if_it_applies(_ON_DISK)
            if on_disk and self.measure(on_disk, self.tokens) <= self.budget:
                report["notes"].append(f"{_ON_DISK} fits and is exact, but each step reads the cache from a file.")
        return report

    def _plan_if_it_applies(self, spec: str) -> Plan | None:
        try:
            return self.plan(spec)
        except KVPluginsError:
            if spec == "auto":
                raise
            return None

    def _largest(self, template: Candidate) -> Candidate:
        """With as many tokens as fit, short of all; or with the fewest, if not even those do."""

        def nbytes(kept: int) -> int:
            plan = self._plan_if_it_applies(template.spec.format(kept))
            return self.measure(plan, self.tokens) if plan else 0

        counts = range(_KEPT_STEP, min(self.tokens, 2**31 - 1), _KEPT_STEP)
        fitting = bisect_right(counts, self.budget, key=nbytes)
        return template._replace(spec=template.spec.format(counts[max(fitting - 1, 0)]))

    def _most_tokens(self, plan: Plan) -> int:
        return bisect_right(range(1, self.tokens), self.budget, key=lambda tokens: self.measure(plan, tokens))


def show_report(report: dict[str, Any], asked: str) -> None:
    if report["fits"]:
        show(f"These fit {asked} in {size(report['budget'])}, least lossy first:\n")
        rows = [(row["spec"], size(row["nbytes"]), row["loss"]) for row in report["fits"]]
        show_table(("spec", "memory", "loss"), rows, numeric=(1,))
    else:
        least = min(report["too_large"], key=lambda row: row["nbytes"])
        show(f"Nothing fits {asked} in {size(report['budget'])}. {least['spec']} would, in {size(least['nbytes'])}.")
    if report["too_large"]:
        show("\nThese need a larger budget, fewer tokens or fewer rows:\n")
        rows = [(row["spec"], size(row["nbytes"]), f"{row['most_tokens']:,}") for row in report["too_large"]]
        show_table(("spec", "memory", "tokens that fit"), rows, numeric=(1, 2))
    show("\n" + "\n".join(report["notes"]))
