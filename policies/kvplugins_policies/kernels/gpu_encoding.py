"""Decides whether the Triton encoders may run, by checking each compiled variant against the reference on first use.

Each function returns None where torch should do the work, and warns of that once. Only a check waits for the device.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import encoding_checks
from .analysis import Analysed
from .transform import Coder

if TYPE_CHECKING:
    from .triton_encoding import Launch

_verdicts: dict[Hashable, bool] = {}
_warned: set[Hashable] = set()


def quantize(x: Tensor, bits: int, group_size: int) -> dict[str, Tensor] | None:
    """See `reference.quantize`. `x` is `[batch, heads, blocks, depth, lanes]`."""
    return _run("triton_quantize", (x, bits, group_size), encoding_checks.quantize)


def analyse(x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor) -> Analysed | None:
    """See `analysis.analyse`."""
    return _run("triton_analysis", (x, positions, coder, scattered, overflow), encoding_checks.analyse)


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor] | None:
    """See `fitting.fit`."""
    return _run("triton_fit", (coordinates, is_usable, coder), encoding_checks.fit)


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded in a CUDA graph, during which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _run(name: str, arguments: tuple[Any, ...], check: Callable[..., None]) -> Any:
    """The results of the kernels in the module of this name, or None.

    Each such module has a `prepare`, which returns empty results and the launches that will fill them.
    """
    prepare = _preparer(name)
    if prepare is None:
        return None
    results, launches = prepare(*arguments)
    variants = _variants_of(launches)
    device = arguments[0].device

    def run_alike(*trial_arguments: Any) -> Any:
        """The encoder that the check calls. It must run the same compiled code as this call will."""
        found, trial = prepare(*trial_arguments)
        if _variants_of(trial) != variants:
            raise AssertionError(f"The check would run {_variants_of(trial)}, not {variants}.")
        for launch in trial:
            launch.run()
        return found

    if variants not in _verdicts:
        if is_capturing(device):
            _warn_once(
                "capture",
                "A Triton encoder was first needed inside a CUDA graph, where it cannot be checked, so that graph "
                "takes the slower torch path. Run one step before capturing.",
            )
            return None
        _verdicts[variants] = _passes(name, device, lambda: check(run_alike, *arguments))
    if not _verdicts[variants]:
        return None
    for launch in launches:
        launch.run()
    return results


def _variants_of(launches: Sequence["Launch"]) -> Hashable:
    return tuple(launch.variant for launch in launches)


@cache
def _preparer(name: str) -> Callable[..., tuple[Any, list["Launch"]]] | None:
    try:
        return import_module(f".{name}", __package__).prepare
    except Exception as error:
        _warn_once("import", f"Encoding on a GPU takes the slower torch path, since triton is not usable: {error!r}")
        return None


def _passes(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    try:
        check()
    except torch.OutOfMemoryError:
        raise  # that says nothing about the encoder, and a smaller batch should still get it
    except Exception as error:
        message = f"The encoder {name} failed its check on {device}, so encoding takes the slower torch path: {error!r}"
        _warn_once((name, device), message)
        return False
    return True


def _warn_once(subject: Hashable, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=1)
