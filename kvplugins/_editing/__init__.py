"""Lets a caller change a layer's tensors as on a stock cache: by assigning them, or by writing to them in place."""
