"""What the command line says about the pool, on its way to the model's process."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PoolSettings:
    spec: str | None
    """None stands for the spec that the model ships, or else `auto`."""
    max_bytes: int
    spill_to: Path | None
    max_disk_bytes: int
