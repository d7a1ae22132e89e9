"""A point that a session can come back to, for the parts of its cache that a crop cannot bring back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._storage.engine import Engine
from ..hf.stack import LayerStack, by_part


@dataclass(frozen=True)
class Checkpoint:
    """It never changes, so forks of a session share it. Both dicts are by the name of a part, such as `3.kv`."""

    engines: dict[str, Engine]
    """Forks of the host's own storage, which share their tokens with the cache and with each other."""
    copies: dict[str, dict[str, Tensor]]
    """What any other part's `checkpoint` gave."""

    @classmethod
    def of(cls, cache: LayerStack) -> "Checkpoint":
        engines, copies = {}, {}
        for name, part in cache.named_parts():
            if type(part) is Engine:
                if part.needs_checkpoints and part.seen:
                    engines[name] = part.fork()
            elif tensors := part.checkpoint():
                copies[name] = tensors
        return cls(engines, copies)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], cache: LayerStack, devices: Mapping[str, torch.device]
    ) -> "Checkpoint":
        """Invert `to_tensors`, for the parts of `cache`. `devices` has the device of each."""
        parts = dict(cache.named_parts())
        engines, copies = {}, {}
        for name, state in by_part(tensors).items():
            part = parts[name]
            if type(part) is Engine:
                engines[name] = part.fork()
                engines[name].load_state(_moved(state, devices[name], copy=False))  # `load_state` copies
            else:
                copies[name] = _moved(state, devices[name], copy=True)
        return cls(engines, copies)

    def to_tensors(self) -> dict[str, Tensor]:
        """As the cache's own `checkpoint` would have given them."""
        states = self.copies | {part: engine.state() for part, engine in self.engines.items()}
        return {f"{part}.{name}": x for part, state in states.items() for name, x in state.items()}

    def allocations(self, on_disk: bool = False) -> list[Tensor]:
        """The tensors that it keeps alive, in memory or on disk."""
        found = [x for engine in self.engines.values() for x in engine.allocations(on_disk)]
        if not on_disk:
            found += [x for state in self.copies.values() for x in state.values() if x.ndim]
        return found

    def selected(self, rows: Tensor) -> "Checkpoint":
        """The same point for a batch of these rows."""
        engines = self._forked_engines()
        for engine in engines.values():
            engine.select(rows)
        copies = {part: _selected(state, rows) for part, state in self.copies.items()}
        return Checkpoint(engines, copies)

    def restore(self, cache: LayerStack, length: int) -> None:
        """Take `cache` back to here, where it had seen `length` tokens."""
        cache.go_back(length, self.copies, self._forked_engines())

    def _forked_engines(self) -> dict[str, Engine]:
        return {part: engine.fork() for part, engine in self.engines.items()}


def _moved(state: Mapping[str, Tensor], device: torch.device, copy: bool) -> dict[str, Tensor]:
    """Scalars are counts, which stay on the CPU."""
    return {name: x.to(device if x.ndim else "cpu", copy=copy) for name, x in state.items()}


def _selected(state: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """Scalars have no rows."""
    return {name: x[rows.to(x.device)] if x.ndim else x for name, x in state.items()}
