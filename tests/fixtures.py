"""The saved sessions in data/sessions. As a script, it writes those of the current format that are missing."""

import zlib
from pathlib import Path

import torch

import kvplugins
from kvplugins._session.file import VERSION
from models import build

FOLDER = Path(__file__).parent / "data" / "sessions"
IDS = (torch.arange(20) * 37 % 90 + 4).unsqueeze(0)
SAVED_TOKENS = 16
CASES = {
    "packed": ("mistral", "kivi(bits=8, group_size=2, residual=2)", {"num_hidden_layers": 1}),
    "static": ("llama", "static(max_length=32)", {"num_hidden_layers": 1}),
    "state": ("mamba2", "auto", {"num_hidden_layers": 1}),
    "index": ("deepseek_v4", "auto", {}),
    "carried": ("rwkv", "auto", {"num_hidden_layers": 2}),
}


def model_for(case):
    """A model whose weights follow from their shapes alone, so no release of torch or transformers changes them."""
    name, _, changes = CASES[case]
    model = build(name, **changes)
    for weight in model.parameters():
        steps = torch.arange(weight.numel()) + zlib.crc32(str(list(weight.shape)).encode()) % 1000
        values = (steps * steps * 31 + steps * 17) % 1021 - 510
        weight.data.copy_((values / 2048 + (weight.ndim == 1) / 2).view(weight.shape))
    return model


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case, (_, spec, _) in CASES.items():
        if not (path := FOLDER / f"v{VERSION}-{case}.safetensors").exists():
            session = kvplugins.Session(model_for(case), spec)
            session.logits(IDS[:, :SAVED_TOKENS])
            session.save(path)
