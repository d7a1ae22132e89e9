"""All that shapes a model's keys, as one hashable value."""

from dataclasses import dataclass
from typing import NamedTuple

Named = tuple[tuple[str, str], ...]
"""Pairs of a name and a text, sorted by name."""


class Derived(NamedTuple):
    """A buffer that the model computes rather than loads, such as rotary frequencies. Machines may round it apart."""

    name: str
    shape: tuple[int, ...]
    digest: str
    numbers: tuple[str, ...]
    """A sample, as text so that a NaN equals itself."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """It depends on contents alone, so it is equal again when a change is undone, and equal in another process."""

    config: Named
    """The config's fields, flattened, each as JSON."""
    weights: Named
    """A digest of each parameter that is in effect, which covers its dtype and shape."""
    buffers: Named
    """The same for the buffers that a checkpoint holds."""
    derived: tuple[Derived, ...]
    adapters: Named
    """The state of each PEFT layer that is in effect, as JSON."""
    operations: Named
    """The class of each module that has neither weights nor children, such as an activation."""
    training: tuple[str, ...]
    """The modules that are in training mode."""
    is_random: bool
    """Whether dropout or noise is on. Then no two runs make the same keys, and none may be reused."""
    autocast: str | None
    """The dtype that autocast computes in, if it is on."""
    setup: str
    """A digest of how the model runs: devices, module classes, attention. Files do not depend on it."""
