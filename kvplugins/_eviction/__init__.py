"""The host's half of a `Score`: when tokens are scored, how many stay, and what the score is shown.

Start at `history.py`. A *scoring* goes through the other files in this order: `schedule` says that it is due, `counts`
how many tokens stay, `showing` makes the score's `View`, `choose` picks the tokens, and `compact` frees the others.
`_storage/__init__.py` defines position, rank, column and hole.
"""
