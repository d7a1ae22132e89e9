"""The images of a prompt: which tokens stand for which, and what a forward pass needs for some of them.

In the token ids, an image is a run of *placeholders*, which the model replaces by the image's features. A session that
has the first images cached must pass the model only the others, so it needs to take their tensors apart.
"""

import inspect
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import Unservable

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_GRID = "image_grid_thw"


class Picture(NamedTuple):
    """An image or a tile that the model can take apart from the others. If none can, all together are one picture."""

    columns: range
    """Where its placeholders lie in the token ids."""
    spans: dict[str, slice]
    """Its share of each tensor, along `Images.axis`."""


def placeholder(model: Any) -> int | None:
    """The id of the tokens that the model replaces by an image's features."""
    found = getattr(model.config, "image_token_id", getattr(model.config, "image_token_index", None))
    return found if isinstance(found, int) else None


def input_names(model: Any) -> set[str]:
    """The arguments that belong to an image. Empty if the model takes none, or takes them in a way of its own."""
    encode = getattr(model.base_model, "get_image_features", getattr(model, "get_image_features", None))
    if encode is None or placeholder(model) is None:
        return set()
    if "pixel_values" in inspect.signature(type(model).generate).parameters:  # as BLIP-2's, which always needs them
        return set()
    return {*inspect.signature(encode).parameters, *TOKEN_TYPES} - {"kwargs", "input_ids", "attention_mask"}


class Images:
    """A prompt's image inputs, as pictures. `inputs` are those that `input_names` lists; `ids` is `[batch, tokens]`."""

    def __init__(self, model: Any, ids: Tensor, inputs: Mapping[str, Any]) -> None:
        self.is_placeholder = ids.cpu().eq(placeholder(model) or 0)
        if not (isinstance(inputs.get("pixel_values"), Tensor) and self.is_placeholder.any()):
            raise Unservable(f"{', '.join(sorted(inputs))} without pixel_values and tokens that stand for them")
        self.token_types = {name: inputs[name] for name in TOKEN_TYPES if name in inputs}
        for name, types in self.token_types.items():
            if not (isinstance(types, Tensor) and types.cpu().long().equal(self.is_placeholder.long())):
                raise Unservable(f"{name} that mark other tokens than those of images")
        rest = {name: value for name, value in inputs.items() if name not in TOKEN_TYPES}
        self.tensors = {name: value for name, value in rest.items() if isinstance(value, Tensor)}
        self.settings = {name: value for name, value in rest.items() if name not in self.tensors}
        for name, value in self.settings.items():
            if not _is_plain(value):
                raise Unservable(f"{name} in another form than one tensor")
        self.axis, self.pictures = self._divide()

    @property
    def columns(self) -> range:
        """From the first token of an image to the last."""
        return range(self.pictures[0].columns.start, self.pictures[-1].columns.stop)

    def tensors_of(self, first: Picture, last: Picture) -> dict[str, Tensor]:
        """The share of each tensor that belongs to these two pictures and to those between them."""
        if first is self.pictures[0] and last is self.pictures[-1]:
            return self.tensors
        shares = {}
        for name, x in self.tensors.items():
            span = slice(first.spans[name].start, last.spans[name].stop)
            shares[name] = x[span] if self.axis == 0 else x[:, span]
        return shares

    def inputs_for(self, start: int, stop: int) -> dict[str, Any]:
        """For a pass over these columns, which must not cut a picture."""
        inside = [picture for picture in self.pictures if start <= picture.columns.start < stop]
        if not inside:
            return {}
        types = {name: x[:, :stop] for name, x in self.token_types.items()}
        return self.tensors_of(inside[0], inside[-1]) | self.settings | types

    def _divide(self) -> tuple[int, list[Picture]]:
        """The axis along which the pictures lie, and a picture for each run of placeholders, or else one for all."""
        runs = _runs(self.is_placeholder.any(0))
        axis, sizes = _likely_layout(self.tensors, runs)
        is_one_row = len(self.is_placeholder) == 1
        has_lists = any(isinstance(value, list | tuple) for value in self.settings.values())
        layout_fits = all(
            len(sizes[name]) == len(runs) and x.ndim > axis and x.shape[axis] == sum(sizes[name])
            for name, x in self.tensors.items()
        )
        if not is_one_row or has_lists or not layout_fits:
            return 0, [Picture(range(runs[0].start, runs[-1].stop), {})]
        edges = {name: list(accumulate(sizes[name], initial=0)) for name in self.tensors}
        pictures = []
        for index, run in enumerate(runs):
            spans = {name: slice(edges[name][index], edges[name][index + 1]) for name in self.tensors}
            pictures.append(Picture(run, spans))
        return axis, pictures


def _likely_layout(tensors: Mapping[str, Tensor], runs: list[range]) -> tuple[int, dict[str, list[int]]]:
    """Guess among the three usual layouts: the pictures' axis, and for each tensor the size of each picture on it."""
    sizes = {name: [1] * len(runs) for name in tensors}
    if _GRID in tensors:  # the patches of all images, end to end
        sizes["pixel_values"] = tensors[_GRID].prod(-1).flatten().tolist()
        return 0, sizes
    runs_are_equal = len({len(run) for run in runs}) == 1
    if runs_are_equal and all(x.shape[:2] == (1, len(runs)) for x in tensors.values()):  # tiles, in a batch of one
        return 1, sizes
    return 0, sizes  # a batch of images


def _runs(marks: Tensor) -> list[range]:
    """The stretches in which a boolean vector is true."""
    edges = torch.nn.functional.pad(marks, (1, 1)).diff().nonzero().flatten().tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]


def _is_plain(value: object) -> bool:
    """Whether JSON says all that there is to say of it."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
