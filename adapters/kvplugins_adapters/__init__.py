"""The built-in adapters. They are an ordinary plugin, and use only the public names of kvplugins.

An adapter reads a model's config and corrects the description of its layers. `generic.py` runs first, and gives each
layer its parts and sizes. Then come the quirks of `families.py`, the models of `own_state.py` that take no cache, and
the rotary embeddings of `rotations.py`. Third parties' adapters run after all of these.
"""

import kvplugins

from .families import (
    CrossAttention,
    EncoderDecoder,
    HiddenSizes,
    LatentAttention,
    Loops,
    Positions,
    Recurrent,
    ReworkedCache,
    SparseAttention,
)
from .generic import Generic
from .own_state import OwnState
from .rotations import Rotations


@kvplugins.hookimpl
def register_adapters() -> dict[str, type[kvplugins.Adapter]]:
    return {
        "generic": Generic,
        "cross_attention": CrossAttention,
        "encoder_decoder": EncoderDecoder,
        "hidden_sizes": HiddenSizes,
        "latent_attention": LatentAttention,
        "loops": Loops,
        "own_state": OwnState,
        "positions": Positions,
        "recurrent": Recurrent,
        "reworked_cache": ReworkedCache,
        "rotations": Rotations,
        "sparse_attention": SparseAttention,
    }
