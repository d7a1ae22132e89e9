"""All that the Triton attention kernels know when they are compiled.

Every other argument is a plain 64-bit integer or a float, on which nothing is specialized. So two calls with equal
variants run the same machine code, whatever their lengths, strides and addresses.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

import kvplugins

from .layout import Packing, has_blocks
from .transform import Transform

NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.bool: "uint8"}
"""Triton's names for the dtypes that the kernels read."""
DTYPES = {name: dtype for dtype, name in NAMES.items()}
WARPS = 4
THIRD_OF_REGISTERS = 168
"""If each thread takes at most so many registers, three programs share a multiprocessor."""
_TILE_BYTES = 16384
_SMALLEST_PRODUCT = 16  # the shortest sum that tensor cores take
_FEWEST_ROWS = 8  # the narrowest matrix that they take


class Kind(NamedTuple):
    """What a call asks for. Dtypes go by their `NAMES`, and are empty where the call has no such tensor."""

    key_dim: int
    value_dim: int
    query_dtype: str
    key_dtype: str
    value_dtype: str
    mask: str
    sinks: str
    has_softcap: bool
    first: int
    """The number of first tokens."""
    rows: int
    """The query rows of a program. See `rows_for`."""
    blocks: str = ""
    """Empty without any, "packed" for `kivi`, and "transformed" for `calibrated`."""
    group: int = 1
    """Tokens in a block."""
    key_bits: int = 0
    value_bits: int = 0
    code_heads: int = 0
    """Under a transform: the heads, each of which has its own tensor of codes."""
    runs: int = 0
    """Under a transform whose keys turn: the runs of positions in a block."""


class Tiling(NamedTuple):
    """How the kernels go about a kind of call."""

    products: str
    """The dtype of what is multiplied. All sums are float32."""
    key_width: int
    """`key_dim`, rounded up to a power of two."""
    value_width: int
    sealed_tokens: int
    """In a tile of blocks."""
    exact_tokens: int
    sealed_stages: int
    """The tiles of blocks that are on their way at once."""
    exact_stages: int
    is_regular: bool
    """Whether packed blocks can be read in whole vectors. Otherwise each code is fetched by itself."""
    pairs: int
    """Under a transform: the pairs of key channels that are rebuilt at once."""


def width_of(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_PRODUCT)


def rows_for(query_rows: int, dim: int) -> int:
    """How many of the query rows that share a stored head one program takes. More would spill registers."""
    return _FEWEST_ROWS if query_rows <= _FEWEST_ROWS or dim > 128 else 2 * _FEWEST_ROWS


def kind_of(call: kvplugins.Attention, packing: Packing | Transform | None) -> Kind:
    """Which compiled code the call needs."""
    query, keys, values, mask, sinks = call.query, call.keys.tail, call.values.tail, call.mask, call.sink_logits
    _, query_heads, queries, key_dim = query.shape
    _, heads, _, value_dim = values.shape
    blocks: tuple[Any, ...] = ()
    if isinstance(packing, Packing) and has_blocks(call):
        blocks = "packed", packing.group_size, packing.key_bits, packing.value_bits
    elif isinstance(packing, Transform) and has_blocks(call):
        runs = (call.keys.blocks or call.segments[0].keys).get("runs") if packing.keys.turning else None
        blocks = "transformed", packing.group_size, 0, 0, heads, 0 if runs is None else runs.shape[-1]
    return Kind(
        key_dim,
        value_dim,
        NAMES[query.dtype],
        NAMES[keys.dtype],
        NAMES[values.dtype],
        "" if mask is None else NAMES.get(mask.dtype, "fp32"),
        "" if sinks is None else NAMES.get(sinks.dtype, "fp32"),
        call.softcap is not None,
        0 if call.first_columns is None else call.first_columns.shape[-1],
        rows_for(query_heads // heads * queries, max(key_dim, value_dim)),
        *blocks,
    )


def is_light(kind: Kind, tiling: Tiling) -> bool:
    """Whether Hopper gets by with `THIRD_OF_REGISTERS`. Its tensor cores read the query from shared memory."""
    is_small = kind.rows == _FEWEST_ROWS and max(kind.key_dim, kind.value_dim) <= 128 and tiling.products != "fp32"
    return is_small and kind.blocks == "packed" and tiling.is_regular and max(kind.key_bits, kind.value_bits) < 8


@cache
def tiling_of(kind: Kind) -> Tiling:
    """Tiles are as large as registers and 99 KB of shared memory allow, which is the least that Ampere offers."""
    products = kind.query_dtype if kind.query_dtype == kind.key_dtype == kind.value_dtype else "fp32"
    key_width, value_width = width_of(kind.key_dim), width_of(kind.value_dim)
    token_bytes = max(key_width, value_width) * (8 if products == "fp32" else 2)  # float32 is split into two parts
    tokens = min(max(_TILE_BYTES // token_bytes, _SMALLEST_PRODUCT), 64)
    is_roomy = tokens * token_bytes <= _TILE_BYTES
    is_regular = kind.group == width_of(kind.group) and kind.key_dim % 16 == kind.value_dim % 16 == 0
    is_gathered = kind.blocks == "packed" and not is_regular
    return Tiling(
        products=products,
        key_width=key_width,
        value_width=value_width,
        sealed_tokens=_SMALLEST_PRODUCT if is_gathered else tokens,
        exact_tokens=tokens,
        sealed_stages=3 if kind.blocks == "packed" and is_regular and is_roomy else 1,
        exact_stages=2 if is_roomy else 1,
        is_regular=is_regular,
        pairs=max(min(key_width // 2, tokens // 2), _SMALLEST_PRODUCT),
    )
