"""A point that a session can come back to, for the parts of its cache that a crop cannot bring back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._storage.engine import Engine
from ..hf.stack import LayerStack, by_part


@dataclass(frozen=True)
class Checkpoint:
    """It never changes, so forks of a session share it. The keys of both dicts are `layer.part`."""

    engines: dict[str, Engine]
    """Forks of the host's own storage, which share their tokens with the cache and with each other."""
    copies: dict[str, dict[str, Tensor]]
    """What any other part's `checkpoint` gave."""

    @classmethod
    def of(cls, cache: LayerStack) -> "Checkpoint":
        engines, copies = {}, {}
        for at, part in cache.named_parts():
            if type(part) is Engine:
                if part.needs_checkpoints and part.seen:
                    engines[at] = part.fork()
            elif tensors := part.checkpoint():
                copies[at] = tensors
        return cls(engines, copies)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], cache: LayerStack, devices: Mapping[str, torch.device]
    ) -> "Checkpoint":
        """Invert `to_tensors`, for the parts of `cache`. `devices` has the device of each."""
        parts, engines, copies = dict(cache.named_parts()), {}, {}
        for at, group in by_part(tensors).items():
            is_engine = type(part := parts[at]) is Engine
            group = {name: x.to(devices[at] if x.ndim else "cpu", copy=not is_engine) for name, x in group.items()}
            if type(part) is Engine:
                engines[at] = part.fork()
                engines[at].load_state(group)
            else:
                copies[at] = group
        return cls(engines, copies)

    def to_tensors(self) -> dict[str, Tensor]:
        """As the cache's own `checkpoint` would have given them."""
        groups = self.copies | {at: engine.state() for at, engine in self.engines.items()}
        return {f"{at}.{name}": x for at, group in groups.items() for name, x in group.items()}

    def allocations(self, on_disk: bool = False) -> list[Tensor]:
        found = [x for engine in self.engines.values() for x in engine.allocations(on_disk)]
        if not on_disk:
            found += [x for group in self.copies.values() for x in group.values() if x.ndim]
        return found

    def selected(self, rows: Tensor) -> "Checkpoint":
        engines = {at: engine.fork() for at, engine in self.engines.items()}
        for engine in engines.values():
            engine.select(rows)
        copies = {
            at: {name: x[rows.to(x.device)] if x.ndim else x for name, x in group.items()}
            for at, group in self.copies.items()
        }
        return Checkpoint(engines, copies)

    def restore(self, cache: LayerStack, length: int) -> None:
        """Take `cache` back to here, where it had seen `length` tokens."""
        cache.go_back(length, self.copies, {at: engine.fork() for at, engine in self.engines.items()})
