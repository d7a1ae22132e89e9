"""Draws the results of `kvplugins compare`."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .._errors import KVPluginsError
from .measure import Result

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_can_plot(path: Path) -> None:
    """Refuse now what would fail after minutes of measuring."""
    if find_spec("matplotlib") is None:
        raise KVPluginsError("--plot needs matplotlib. Run pip install 'kvplugins[plot]' (or pip install matplotlib).")
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir() or path.is_dir():
        raise KVPluginsError(f"--plot needs a file in an existing folder, ending in one of {', '.join(_FORMATS)}.")


def plot_results(results: Sequence[Result], title: str, path: Path) -> None:
    """Memory against the KL on the next tokens, against recall, and against speed. Bars span the passages."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(13, 4.8), layout="constrained")
        following, recall, speed = figure.subplots(1, 3, sharex=True)
        for index, result in enumerate(results):
            memory = result.nbytes / 2**20
            color = f"C{index % 10}"
            if result.name.startswith("stock "):  # hollow and larger, so that one of ours shows inside it
                style = {"marker": "s", "s": 110, "edgecolors": color, "facecolors": "none"}
            else:
                style = {"marker": "o", "s": 50, "edgecolors": color, "facecolors": color}
            following.scatter(memory, result.kl, label=result.name, clip_on=False, **style)
            following.vlines(memory, *result.kl_spread, color=color)
            recall.scatter(memory, result.recall, clip_on=False, **style)
            recall.vlines(memory, *result.recall_spread, color=color)
            speed.scatter(memory, result.decode_tokens_per_second, **style)
        kls = [kl for result in results for kl in (*result.kl_spread, *result.recall_spread) if math.isfinite(kl)]
        for axes in (following, recall):
            axes.set_yscale("symlog", linthresh=1e-4)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.set(ylabel="KL from the exact cache (lower is better)", ylim=(0, 3 * max([1e-3, *kls])))
        following.set(title="the text that follows")
        recall.set(title="recall: a repeat of the prompt's middle")
        fastest = max(result.decode_tokens_per_second for result in results)
        speed.set(title="speed", ylabel="decode tokens/s", ylim=(0, 1.15 * fastest))
        largest = max(result.nbytes for result in results) / 2**20
        for axes in (following, recall, speed):
            axes.set(xlabel="cache in memory (MiB)", xlim=(0, 1.1 * largest))
            axes.grid(alpha=0.25)
        figure.suptitle(title)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=130)
