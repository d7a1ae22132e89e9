"""`kvplugins calibrate`: loads a model, and calls `kvplugins.calibrate` on it."""

from typing import Any

from kvplugins_cli.commands import CalibrateOptions
from kvplugins_cli.messages import tell

from .._calibration.calibrate import calibrate, stand_ins_for
from .._tools.text import read_text
from .loading import checked_device, load_config, load_model, load_tokenizer
from .progress import counting_tokens, showing_progress
from .terminal import show

_MOST_PARAMETERS_TO_WIDEN = 2**31


def run(options: CalibrateOptions) -> None:
    config = load_config(options.model, options.dtype)
    device = checked_device(options.device)
    stand_ins_for(config, options.policy)  # a bad spec is refused before the weights load
    text = None if options.text is None else read_text(options.text, tell)
    tokenizer = load_tokenizer(options.model)
    model = load_model(options.model, config, options.dtype, options.device)
    if device.type == "cpu" and options.dtype == "auto":
        _widen_if_small(model)
    with showing_progress() as progress, counting_tokens(model, progress):
        progress.stage("Calibrating")
        path = calibrate(model, tokenizer, options.policy, text=text, output=options.output, progress=progress.stage)
    show(str(path))


def _widen_if_small(model: Any) -> None:
    """On a CPU, float32 is several times faster than 16 bits, and the result serves every dtype."""
    if model.dtype.itemsize != 2 or getattr(model, "is_quantized", False):
        return
    if model.num_parameters() <= _MOST_PARAMETERS_TO_WIDEN:
        model.float()
    else:
        tell("A 16-bit model is slow on most CPUs. If it fits in memory twice, --dtype float32 is faster.")
