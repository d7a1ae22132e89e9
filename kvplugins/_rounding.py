"""How far two copies of a model's constant may differ, for the checks that a saved file belongs to this model."""

import math
from collections.abc import Iterable

BETWEEN_MACHINES = 1e-5
"""The relative tolerance for what each machine computes itself, such as a rotary frequency."""


def differ_only_by_dtype(some: Iterable[float], others: Iterable[float]) -> bool:
    """With room for rounding to bfloat16, which keeps 8 bits, and to float16, whose smallest step is 2**-24."""
    return all(math.isclose(a, b, rel_tol=2**-7, abs_tol=2**-24) for a, b in zip(some, others))
