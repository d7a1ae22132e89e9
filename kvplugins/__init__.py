"""Pluggable per-layer KV caches for Hugging Face transformers.

After this import, `generate` accepts `cache_implementation="plugin:<spec>"`.
"""

# ruff: noqa: E402

import sys as _sys
from importlib.metadata import version as _version

# `python -m kvplugins` runs this file first. Answer what needs no torch now, since the imports below take seconds.
match _sys.orig_argv[1:]:
    case ["-m", "kvplugins"] | ["-m", "kvplugins", "--help" | "--version"] | ["-m", "kvplugins", _, "--help"]:
        from kvplugins_cli import main as _main

        _main()  # which exits

from ._architecture import Adapter, Architecture, Carrier, Layer
from ._calibratable import Calibratable, Sample
from ._errors import KVPluginsError
from ._fixed.part import FixedKV
from ._parts import IndexPart, IndexUpdate, KVPart, Part, StatePart
from ._plan import LayerPlan, Plan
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

from ._calibration.calibrate import calibrate
from ._pool.pool import Pool
from ._pool.stats import PoolStats
from ._session.session import Session
from ._tools.diff import DiffReport, Divergence, diff
from .hf.build import make_cache, plan
from .hf.cache import PluginCache, PluginEncoderDecoderCache

__version__ = _version("kvplugins")

__all__ = [
    "Adapter",
    "Architecture",
    "Attention",
    "Calibratable",
    "Carrier",
    "Codec",
    "DiffReport",
    "Divergence",
    "FixedKV",
    "IndexPart",
    "IndexUpdate",
    "KVPart",
    "KVPluginsError",
    "Layer",
    "LayerPlan",
    "Part",
    "PartPolicy",
    "Placement",
    "Plan",
    "PluginCache",
    "PluginEncoderDecoderCache",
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
