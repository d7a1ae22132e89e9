"""The work of the `kvplugins` command. `kvplugins_cli` declares the commands and their options.

The command NAME is the function `run` in `NAME.py` here. The other modules are its helpers.
"""
