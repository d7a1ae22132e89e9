"""How attention gets at a layer's stored tokens: through a codec's `attend` where it can, and decoded elsewhere.

The model calls `cache.update`, and passes the result to its attention function. In between:

    reader   decides whether that result is plain tensors or handles
    handles  look like keys and values, and refer to a step
    step     has the layer's snapshot, and calls the codec
    masks    cuts the layer's mask from the model's
"""
