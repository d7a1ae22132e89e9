"""A whole part, for ideas that are no codec, retention or placement. This one keeps each update as a page."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


class PagedKV(kvplugins.KVPart):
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
        return self.read() or (keys, values)

    def can_crop(self, tokens: int) -> bool:
        return tokens <= self.seen

    def crop(self, tokens: int) -> None:
        while tokens:
            keys, values = self.pages.pop()
            if (kept := keys.shape[2] - tokens) > 0:
                self.pages.append((keys[:, :, :kept].clone(), values[:, :, :kept].clone()))
            tokens = max(-kept, 0)

    def select(self, rows: Tensor) -> None:
        self.pages = [(keys[rows.to(keys.device)], values[rows.to(keys.device)]) for keys, values in self.pages]

    def state(self) -> dict[str, Tensor]:
        return dict(zip(("keys", "values"), self.read() or ()))

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.pages = [(state["keys"].clone(), state["values"].clone())] if state else []


@dataclass(frozen=True)
class Pages(kvplugins.PartPolicy):
    """Every token, exact, in a list of pages."""

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        return PagedKV()


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"pages": Pages}
