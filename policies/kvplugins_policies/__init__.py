"""The built-in policies. They are an ordinary plugin, and use only the public names of kvplugins.

To write your own, start from the one that is nearest:

    a codec        nf4, then kivi, which brings its own attention, and calibrated, which is fitted to the model
    a score        knorm and keydiff; snapkv, tova and h2o, which read attention; expected_attention, which has state
    a selection    quest
    a window       full, sliding
    a placement    offloaded
    a whole part   linear (recurrent state), indexed (index streams), static (keys and values)
"""

import kvplugins

from .auto import Auto
from .calibrated import Calibrated
from .expected_attention import ExpectedAttention
from .full import Full
from .h2o import H2O
from .indexed import Indexed
from .keydiff import KeyDiff
from .kivi import Kivi
from .knorm import KNorm
from .linear import Linear
from .nf4 import NF4
from .offloaded import Offloaded
from .quest import Quest
from .sliding import Sliding
from .snapkv import SnapKV
from .static import Static
from .tova import Tova


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {
        "auto": Auto,
        "calibrated": Calibrated,
        "expected_attention": ExpectedAttention,
        "full": Full,
        "h2o": H2O,
        "indexed": Indexed,
        "keydiff": KeyDiff,
        "kivi": Kivi,
        "knorm": KNorm,
        "linear": Linear,
        "nf4": NF4,
        "offloaded": Offloaded,
        "quest": Quest,
        "sliding": Sliding,
        "snapkv": SnapKV,
        "static": Static,
        "tova": Tova,
    }
