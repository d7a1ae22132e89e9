"""Pluggable per-layer KV caches for Hugging Face transformers.

After this import, `generate` accepts `cache_implementation="plugin:<spec>"`.
"""

from ._architecture import Adapter, Architecture, Carrier, Layer
from ._calibratable import Calibratable, Sample
from ._errors import KVPluginsError
from ._fixed.part import FixedKV
from ._parts import IndexPart, IndexUpdate, KVPart, Part, StatePart
from ._policy import (
    Attention,
    Codec,
    PartPolicy,
    Placement,
    Policy,
    Retention,
    Score,
    Segment,
    Selection,
    Site,
    Stored,
    Window,
)
from ._registry import hookimpl, installed_policies
from ._rotation import Rotation
from ._view import View
from .hf.patches import install as _install

_install()  # before the imports below, so that an unsupported transformers gets a clear error

from ._calibration.calibrate import calibrate  # noqa: E402
from ._pool.pool import Pool  # noqa: E402
from ._pool.stats import PoolStats  # noqa: E402
from ._session.session import Session  # noqa: E402
from ._tools.diff import diff  # noqa: E402
from .hf.build import make_cache, plan  # noqa: E402

__all__ = [
    "Adapter",
    "Architecture",
    "Attention",
    "Calibratable",
    "Carrier",
    "Codec",
    "FixedKV",
    "IndexPart",
    "IndexUpdate",
    "KVPart",
    "KVPluginsError",
    "Layer",
    "Part",
    "PartPolicy",
    "Placement",
    "Policy",
    "Pool",
    "PoolStats",
    "Retention",
    "Rotation",
    "Sample",
    "Score",
    "Segment",
    "Selection",
    "Session",
    "Site",
    "StatePart",
    "Stored",
    "View",
    "Window",
    "calibrate",
    "diff",
    "hookimpl",
    "installed_policies",
    "make_cache",
    "plan",
]
