"""`kvplugins calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from .._calibration import calibrate as calibration
from .._calibration.source import DEFAULT_SPEC
from .._tools.text import read_text
from .loading import Device, Dtype, Model, Spec, checked_device, load_config, load_model, load_tokenizer
from .terminal import progress, show, tell

_FLOAT32_ADVICE = "A 16-bit model is slow on most CPUs. If it fits in memory twice, --dtype float32 is faster."
_LARGEST_WIDENED_MODEL = 2**31  # parameters


def calibrate(
    model: Model,
    policy: Spec = DEFAULT_SPEC,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text like yours. By default the model writes its own.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file or a folder. By default, your cache folder.")
    ] = None,
    device: Device = "cpu",
    dtype: Dtype = "auto",
) -> None:
    """Measure a model, once, for the policies that need it. Prints the file that holds the result."""
    config, is_cpu = load_config(model, dtype), checked_device(device).type == "cpu"
    calibration.stand_ins_for(config, policy)  # a bad spec is refused before the weights load
    given = None if text is None else read_text(text, tell)
    tokenizer, loaded = load_tokenizer(model), load_model(model, config, dtype, device)
    if is_cpu and dtype == "auto" and loaded.dtype.itemsize == 2 and not getattr(loaded, "is_quantized", False):
        if loaded.num_parameters() <= _LARGEST_WIDENED_MODEL:
            loaded.float()  # several times faster, and the result serves every dtype
        else:
            tell(_FLOAT32_ADVICE)
    with progress() as stage:
        path = calibration.calibrate(loaded, tokenizer, policy, text=given, output=output, progress=stage)
    show(str(path))
