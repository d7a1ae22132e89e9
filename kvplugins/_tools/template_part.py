"""A whole part for kvplugins: it stores a layer's keys and values itself.

Put your idea in `pack` and `unpack`, then update `tolerance`. If it needs another layout than a list of pages, rewrite
`PagedStore`. The rules are in kvplugins' docs/contract.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins

Page = dict[str, Tensor]
"""A run of stored tokens. Each tensor is `[batch, any size, tokens, ...]`, so that pages can be joined and cut."""


def pack(keys: Tensor, values: Tensor) -> Page:
    """Make a page of keys and values. Each is `[batch, heads, tokens, dim]`, with a dim and a dtype of its own."""
    # YOUR IDEA: replace this line. Keep no view of the arguments, since the model may reuse them.
    return {"keys": keys.clone(), "values": values.clone()}


def unpack(page: Page) -> tuple[Tensor, Tensor]:
    """Rebuild the keys and the values, each in the dtype that it came in."""
    # YOUR IDEA: replace this line.
    return page["keys"], page["values"]


def length_of(page: Page) -> int:
    any_tensor = next(iter(page.values()))
    return any_tensor.shape[2]


class PagedStore(kvplugins.KVPart):
    """The cache of one layer. Each update adds a page, so a step never moves the tokens that are already stored."""

    def __init__(self) -> None:
        self.pages: list[Page] = []

    @property
    def seen(self) -> int:
        """How many tokens were fed and not cropped. A part that drops tokens counts those too, and overrides `held`."""
        return sum(length_of(page) for page in self.pages)

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new tokens. Return what attention reads: the earlier tokens, then the new ones exactly as they came."""
        earlier = self.read()
        self.pages.append(pack(keys, values))
        if earlier is None:
            return keys, values
        earlier_keys, earlier_values = earlier
        return torch.cat([earlier_keys, keys], dim=2), torch.cat([earlier_values, values], dim=2)

    def read(self) -> tuple[Tensor, Tensor] | None:
        if not self.pages:
            return None
        return unpack(self.state())

    def reset(self) -> None:
        self.pages = []

    def can_crop(self, tokens: int) -> bool:
        return tokens <= self.seen

    def crop(self, tokens: int) -> None:
        """Take back the latest tokens, as speculative decoding does with a wrong guess."""
        while tokens > 0:
            page = self.pages.pop()
            kept = length_of(page) - tokens
            if kept > 0:
                self.pages.append({name: tensor[:, :, :kept].clone() for name, tensor in page.items()})
            tokens -= length_of(page)

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order, as beam search does. They may repeat."""
        for page in self.pages:
            for name, tensor in page.items():
                page[name] = tensor[rows.to(tensor.device)]

    def state(self) -> dict[str, Tensor]:
        """All that is needed to continue, for sessions and files. Here it is the pages, joined into one."""
        if not self.pages:
            return {}
        return {name: torch.cat([page[name] for page in self.pages], dim=2) for name in self.pages[0]}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if state:
            self.pages.append({name: tensor.clone() for name, tensor in state.items()})


@dataclass(frozen=True)
class TemplatePolicy(kvplugins.PartPolicy):
    """Keeps every token, in a list of pages."""

    # An attribute with an annotation, such as `bits: int = 8`, is an option. Hand it to the part in `build`.

    # These are no options, so they have no annotation.
    tolerance = 0.0  # a bound on the relative L2 error of `unpack`, on Gaussian data; 0 means exact
    examples = ({},)  # the options that the conformance suite tries

    def build(self, layer: kvplugins.Layer) -> kvplugins.KVPart:
        """Make an empty part. Each layer of each cache gets its own."""
        return PagedStore()


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"template": TemplatePolicy}
