"""The environment variable that turns all kernels off."""

import os

import kvplugins

SWITCH = "KVPLUGINS_KERNELS"


def enabled() -> bool:
    setting = os.environ.get(SWITCH) or "on"
    if setting not in ("on", "off", "1", "0"):
        raise kvplugins.KVPluginsError(f"{SWITCH} must be 'on' or 'off', not {setting!r}.")
    return setting in ("on", "1")
