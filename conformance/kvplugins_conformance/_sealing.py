"""Keeps a check from passing a codec that it never made seal anything."""

from unittest import SkipTest

from ._subject import Subject, sealing, seals


def skip_unless_sealed(subject: Subject, tokens: int) -> None:
    """Skip if the spec has codecs that seal, but none does so within `tokens`."""
    layers = [layer for layer in subject.layers() if sealing(layer)]
    if layers and not any(seals(layer, tokens) for layer in layers):
        needed = min(layer.codec.residual + layer.codec.block_tokens for layer in layers)
        raise SkipTest(
            f"nothing was sealed in {tokens:,} tokens: a layer must hold {needed:,} for that. Try a smaller residual"
        )
