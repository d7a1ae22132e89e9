"""A whole sequence as a caller gave it, and as a prefix would hold it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._identity.digests import digest
from ..hf.forward import own_position_ids
from ..hf.images import Images, Picture

PADDING = -1


class Prompt:
    """`ids` and `mask` are int64 `[batch, length]` on the model's device.

    `tokens` is what prefixes are matched by: the ids on the CPU, with `PADDING` where the mask is 0, and with numbers
    below that for the tokens of an image, which depend on its contents.
    """

    def __init__(self, model: Any, ids: Tensor, mask: Tensor, image_inputs: Mapping[str, Any] | None = None) -> None:
        self.ids = ids
        self.mask = mask
        self.images = Images(model, ids, image_inputs) if image_inputs else None
        self.tokens = ids.cpu().clone()
        if self.images:
            for picture in self.images.pictures:
                _mark_picture(self.tokens, self.images, picture)
        self.tokens.masked_fill_(mask.cpu() == 0, PADDING)
        self._position_ids = own_position_ids(model, ids, mask, image_inputs or {})

    def __len__(self) -> int:
        return self.ids.shape[1]

    def inputs_for(self, start: int, stop: int, rows: int | None = None) -> dict[str, Any]:
        """What a pass over these columns needs beside ids and mask. With `rows`, it is a pass of the first so many."""
        inputs = self.images.inputs_for(start, stop) if self.images else {}
        if self._position_ids is not None:
            inputs["position_ids"] = self._position_ids[..., :rows, :stop]
        return inputs


def _mark_picture(tokens: Tensor, images: Images, picture: Picture) -> None:
    """Replace the picture's placeholders in `tokens` by a SHA-256 of its contents, 62 bits to each.

    Each row gets other numbers, since one `Picture` may stand for the images of all rows.
    """
    contents = {name: [str(x.dtype), x.shape, digest(x)] for name, x in images.tensors_of(picture, picture).items()}
    columns = slice(picture.columns.start, picture.columns.stop)
    for row, is_placeholder in enumerate(images.is_placeholder[:, columns]):
        count = int(is_placeholder.sum())
        in_earlier_rows = int(images.is_placeholder[:row, columns].sum())
        layout = [row, count, in_earlier_rows]
        text = json.dumps([contents, images.settings, sorted(images.token_types), layout], sort_keys=True)
        words = np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u8") >> 2
        marks = PADDING - 1 - np.resize(words.astype(np.int64), count)
        tokens[row, columns][is_placeholder] = torch.from_numpy(marks)
