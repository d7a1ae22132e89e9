"""Sessions: a cache that knows its tokens, so that a call computes only what differs from them.

A *prefix* is a cache with its tokens and checkpoints. A *turn* is one call on a prefix. Read `session.py`, `turn.py`
and `prefix.py` first. The pool is built on the same pieces. The file format is in `_format/session.py`.
"""
