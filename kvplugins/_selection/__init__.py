"""The host's half of a `Selection`: it keeps the summaries of blocks, and lets a decode step read only some.

`history` makes the summaries as tokens come. At attention, `selector` turns them and the query into positions, and
`gather` copies those tokens. A selection's blocks have a size of their own, which need not be the codec's.
"""
