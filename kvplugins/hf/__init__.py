"""All that knows the internals of transformers' caches and of `generate`."""
