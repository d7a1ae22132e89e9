"""Models and tokens that no release of torch or transformers changes, for comparing with the files in data/."""

import zlib
from pathlib import Path

import torch

from models import build

DATA = Path(__file__).parent / "data"


def fixed_model(name, **changes):
    """A model whose weights follow from their shapes alone."""
    model = build(name, **changes)
    for weight in model.parameters():
        steps = torch.arange(weight.numel()) + zlib.crc32(str(list(weight.shape)).encode()) % 1000
        values = (steps * steps * 31 + steps * 17) % 1021 - 510
        weight.data.copy_((values / 2048 + (weight.ndim == 1) / 2).view(weight.shape))
    return model


def fixed_tokens(length, padding=(0,), branch_at=None):
    """Ids and their mask, with a row for each amount of left `padding`. From `branch_at` on, the tokens are others."""
    columns, rows = torch.arange(length), torch.arange(len(padding)).unsqueeze(1)
    ids = columns * 37 + rows * 11
    if branch_at is not None:
        ids += 45 * (columns >= branch_at)
    mask = (columns >= torch.tensor(padding).unsqueeze(1)).long()
    return (ids % 90 + 4) * mask, mask
