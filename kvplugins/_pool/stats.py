"""What a pool has done so far."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class PoolStats:
    """`Pool.stats`: counts since the pool was made. Tokens are those of prompts, over all rows, without padding."""

    calls: int = 0
    prompt_tokens: int = 0
    """Of the calls that could reuse."""
    reused_tokens: int = 0
    unserved: dict[str, int] = field(default_factory=dict)
    """How many calls ran without reuse, by cause."""
    entries: int = 0
    """The prefixes that are in memory now."""
    dropped: int = 0
    """Prefixes for which the budget had no room, or had none any more."""
    files_written: int = 0
    files_read: int = 0
