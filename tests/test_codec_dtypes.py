"""A codec may store any dtype. The oracle is a codec that stores the same bits as bytes."""

from dataclasses import dataclass

import pytest
import torch

import kvplugins
from models import build, close, generate, left_padded, tiny
from test_static import compile_decoding


@dataclass(frozen=True)
class Float8(kvplugins.Codec):
    """float8 numbers with a scale for each token. Their bits are stored as the dtype `held_as`."""

    held_as: str = "float8_e4m3fn"
    residual: int = 2
    block_tokens = 2
    tolerance = 0.04

    def encode(self, x, site):
        scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
        codes = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"codes": codes.contiguous().view(getattr(torch, self.held_as)), "scale": scale}

    def decode(self, parts, site):
        return parts["codes"].view(torch.float8_e4m3fn).float() * parts["scale"]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "uint16"])
@pytest.mark.parametrize(
    "other",
    [
        "knorm(budget=10)",
        "knorm(keep=0.5, per_head='adaptive')",
        "quest(budget=8, whole_layers=0)",
        "static(max_length=64)",
        "sliding(window=8, sinks=1)+offloaded",
    ],
)
def test_the_stored_dtype_changes_nothing(install, dtype, other):
    install(float8=Float8)
    ids, mask = left_padded([24, 17])
    found, expected = (
        generate(tiny("llama"), ids, f"float8(held_as={name!r})+{other}", 4, mask, num_beams=2).logits
        for name in (dtype, "uint8")
    )
    close(found, expected, 0)


def test_float8_blocks_are_written_inside_a_graph(install):
    install(float8=Float8)
    model, (ids, mask) = build("llama", num_hidden_layers=1), left_padded([5, 3])
    expected = generate(model, ids, "float8", 6, mask).logits
    torch._dynamo.reset()
    compile_decoding(model, fullgraph=True, backend="aot_eager")
    close(generate(model, ids, "float8+static", 6, mask).logits, expected)
