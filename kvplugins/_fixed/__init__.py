"""Keys and values at fixed shapes and addresses, for `torch.compile` and CUDA graphs: the part behind `static`.

A *graph* is a step that either of those has recorded, to run it again. It cannot allocate what outlasts it, nor branch
on a length, so lengths are tensors there. `rings.py` shows where tokens lie, and `part.py` has the order of a step.
"""
