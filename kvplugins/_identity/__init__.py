"""Keys may be reused only by the model that made them. This says what that means, and notices when it ends.

`value.py` has the `Identity` that sessions and pools compare. `reading.py` works it out from the weights, with
`digests.py`. `watch.py` and `samples.py` tell quickly whether that must be done again. Calibrations need less, and use
`likeness.py`.
"""
