"""A whole part, for ideas that are no codec, retention or placement. This one keeps each update as a page."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


class PagedKV(kvplugins.KVPart):
    """One layer's cache. A page is the keys and the values of one update, each `[batch, heads, tokens, dim]`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pages: list[tuple[Tensor, Tensor]] = []

    @property
    def seen(self) -> int:
        return sum(keys.shape[2] for keys, _ in self.pages)

    def read(self) -> tuple[Tensor, Tensor] | None:
        if not self.pages:
            return None
        keys, values = zip(*self.pages)
        return torch.cat(keys, 2), torch.cat(values, 2)

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.pages.append((keys.clone(), values.clone()))  # the model may reuse its tensors
        held = self.read()
        assert held is not None  # there is a page now
        return held

    def can_crop(self, tokens: int) -> bool:
        return tokens <= self.seen

    def crop(self, tokens: int) -> None:
        while tokens > 0:
            keys, values = self.pages.pop()
            kept = keys.shape[2] - tokens
            if kept > 0:
                self.pages.append((keys[:, :, :kept].clone(), values[:, :, :kept].clone()))
            tokens -= keys.shape[2]

    def select(self, rows: Tensor) -> None:
        self.pages = [(keys[rows.to(keys.device)], values[rows.to(keys.device)]) for keys, values in self.pages]

    def state(self) -> dict[str, Tensor]:
        held = self.read()
        if held is None:
            return {}
        keys, values = held
        return {"keys": keys, "values": values}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.pages = []
        if state:
            self.pages.append((state["keys"].clone(), state["values"].clone()))


@dataclass(frozen=True)
class Pages(kvplugins.PartPolicy):
    """Every token, exact, in a list of pages."""

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        return PagedKV()


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"pages": Pages}
