"""The images of a prompt: which tokens stand for which, and what a forward pass needs for some of them."""

import inspect
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import Unservable

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_GRID = "image_grid_thw"


class Picture(NamedTuple):
    """An image or a tile that the model can take apart from the others. If none can, all together are one picture."""

    columns: range
    parts: dict[str, slice]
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
    """`inputs` are arguments that `input_names` lists, and `ids` is `[batch, tokens]`."""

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
        if odd := [name for name, value in self.settings.items() if not _is_plain(value)]:
            raise Unservable(f"{odd[0]} in another form than one tensor")
        self.axis, self.pictures = self._divide()

    @property
    def columns(self) -> range:
        """From the first token of an image to the last."""
        return range(self.pictures[0].columns.start, self.pictures[-1].columns.stop)

    def tensors_of(self, first: Picture, last: Picture) -> dict[str, Tensor]:
        """Of these pictures, and of those between them."""
        if first is self.pictures[0] and last is self.pictures[-1]:
            return self.tensors
        spans = {name: slice(first.parts[name].start, last.parts[name].stop) for name in self.tensors}
        return {name: x[:, spans[name]] if self.axis else x[spans[name]] for name, x in self.tensors.items()}

    def inputs_for(self, start: int, stop: int) -> dict[str, Any]:
        """For a pass over these columns, which must not cut a picture."""
        inside = [picture for picture in self.pictures if start <= picture.columns.start < stop]
        if not inside:
            return {}
        types = {name: x[:, :stop] for name, x in self.token_types.items()}
        return self.tensors_of(inside[0], inside[-1]) | self.settings | types

    def _divide(self) -> tuple[int, list[Picture]]:
        """A picture for each run of placeholders, if the tensors lie in one of the three usual ways."""
        runs = _runs(self.is_placeholder.any(0))
        count, tensors = len(runs), self.tensors
        is_simple = len(self.is_placeholder) == 1 and not any(
            isinstance(x, list | tuple) for x in self.settings.values()
        )
        axis, sizes = 0, dict.fromkeys(tensors, [1] * count)
        if _GRID in tensors:  # the patches of all images, end to end
            sizes["pixel_values"] = tensors[_GRID].prod(-1).flatten().tolist()
        elif len({len(run) for run in runs}) == 1 and all(x.shape[:2] == (1, count) for x in tensors.values()):
            axis = 1  # equal tiles, in a batch of one
        fits = all(
            len(sizes[name]) == count and x.ndim > axis and x.shape[axis] == sum(sizes[name])
            for name, x in tensors.items()
        )
        if not (is_simple and fits):
            return 0, [Picture(range(runs[0].start, runs[-1].stop), {})]
        spans = {name: [slice(*ends) for ends in pairwise(accumulate(sizes[name], initial=0))] for name in tensors}
        return axis, [Picture(run, {name: spans[name][at] for name in tensors}) for at, run in enumerate(runs)]


def _runs(marks: Tensor) -> list[range]:
    edges = torch.nn.functional.pad(marks, (1, 1)).diff().nonzero().flatten().tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]


def _is_plain(value: object) -> bool:
    """Whether JSON says all that there is to say of it."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
