"""All that knows transformers' internals. Only `compat.py` knows its versions, and `patches.py` lists what we wrap.

Start at `cache.py`, the object that a model calls, or at `generation.py`, for what `generate` does with a spec.

    making a cache  build, with layers and frequencies
    the cache       cache, whose base classes are stack, padded and scored; status, pytree; cross for encoder-decoders
    one layer       layer, whose base classes are in editable
    generate        entries, generation, readying; asked finds the spec, calls records it; overrides, prompt_learning
    a forward pass  steps, masks, memory
    attention       attention, dialects, eager
    sessions, pool  forward, options, images, carried, attach
    a loaded model  survey, peft, shipped
    the commands    stock, harness, serving/
"""
