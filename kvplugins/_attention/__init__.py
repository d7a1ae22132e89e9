"""How attention gets at a layer's stored tokens: through a codec's `attend` where it can, and decoded elsewhere."""
