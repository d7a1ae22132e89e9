"""Plugins as a third party wrote them for release 0.1.0. They stand for code that we cannot change, so never edit them.

`banded`, `keynorm`, `pages` and `tapered` are copies of that release's examples.
"""
