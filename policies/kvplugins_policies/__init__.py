"""The built-in policies. They are an ordinary plugin, and use only the public names of kvplugins."""

import kvplugins

from .auto import Auto
from .full import Full
from .indexed import Indexed
from .kivi import Kivi
from .linear import Linear
from .nf4 import NF4
from .offloaded import Offloaded
from .sliding import Sliding
from .static import Static


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {
        "auto": Auto,
        "full": Full,
        "indexed": Indexed,
        "kivi": Kivi,
        "linear": Linear,
        "nf4": NF4,
        "offloaded": Offloaded,
        "sliding": Sliding,
        "static": Static,
    }
