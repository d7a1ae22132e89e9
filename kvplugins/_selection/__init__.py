"""The host's half of a `Selection`: it keeps the summaries of blocks, and lets a decode step read only some."""
