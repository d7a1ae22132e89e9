"""Small random calls of a given kind, on which the Triton kernels are checked against the reference."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

import kvplugins

from . import reference, transform
from .layout import Packing
from .transform import Coder, Transform
from .triton_variant import DTYPES, Kind, kind_of
from .turning import BLOCK, turning_of

_BATCH = 2
_SEALED_TOKENS = 300  # enough for two splits, and for more tiles than a loop has stages
_EXACT_TOKENS = 203
_LAYER = kvplugins.Layer(index=0, count=1, kind="full_attention", parts=("kv",))


class Trial:
    """Makes calls of one kind, with the same tokens on any device. It leaves the global random state alone."""

    def __init__(self, kind: Kind, device: torch.device) -> None:
        self._kind, self._device = kind, device
        self._generator = torch.Generator().manual_seed(0)
        self._heads = kind.code_heads or 2
        self._blocks = max(-(-_SEALED_TOKENS // kind.group), 2) if kind.blocks else 0
        self.packing: Packing | Transform | None = None
        if kind.blocks == "packed":
            self.packing = Packing(kind.key_bits, kind.value_bits, kind.group)
        elif kind.blocks:
            self.packing = Transform(self._coder(kind.key_dim, kind.runs > 0), self._coder(kind.value_dim, False))
        self._call = self._joined()

    def with_filled(self) -> kvplugins.Attention:
        """Joined blocks and a tail. If there is a mask to hide them, the last of both are not in use."""
        call, unused = self._call, int(self._call.mask is not None)
        blocks, tokens = max(self._blocks - unused, 0), _EXACT_TOKENS - unused
        filled = torch.tensor([blocks, tokens], device=self._device)
        if call.mask is None:
            return replace(call, filled=filled)
        mask, group = call.mask.clone(), self._kind.group
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask[..., blocks * group : self._blocks * group] = mask[..., -1] = hidden
        return replace(call, mask=mask, filled=filled)

    def in_segments(self) -> kvplugins.Attention:
        """Segments whose rows are swapped, and a token that is skipped."""
        call, skip = self._call, int(self._blocks > 0)
        keys, values = call.keys, call.values

        def segment(keys: Mapping[str, Tensor], values: Mapping[str, Tensor], part: slice) -> kvplugins.Segment:
            keys, values = ({name: x[:, :, part] for name, x in side.items()} for side in (keys, values))
            return kvplugins.Segment(keys=keys, values=values, sealed="tokens" not in keys, rows=(1, 0))

        segments = [segment(keys.blocks, values.blocks, part) for part in (slice(1), slice(1, None)) if keys.blocks]
        return replace(
            call,
            keys=replace(keys, blocks={}, tail=keys.tail[:, :, 5:]),
            values=replace(values, blocks={}, tail=values.tail[:, :, 5:]),
            segments=[*segments, segment({"tokens": keys.tail}, {"tokens": values.tail}, slice(5))],
            mask=None if call.mask is None else call.mask[..., skip:],
            length=call.length - skip,
            skip=skip,
        )

    def _joined(self) -> kvplugins.Attention:
        kind, length = self._kind, self._blocks * self._kind.group + _EXACT_TOKENS
        query_heads, queries = self._heads * (kind.rows // 2 - 1), 2
        mask = columns = None
        if kind.mask:
            noise = self._random(_BATCH, 1, queries, length)
            mask = noise > -1 if kind.mask == "uint8" else noise.masked_fill(noise < -1, -torch.inf)
            mask = mask.to(self._device, DTYPES[kind.mask])
        if kind.first:
            columns = (torch.arange(kind.first) * 3 + torch.arange(_BATCH).view(-1, 1, 1) - 1).to(self._device)
        return kvplugins.Attention(
            query=self._on_device(kind.query_dtype, _BATCH, query_heads, queries, kind.key_dim),
            keys=self._stored(
                kvplugins.Site(role="keys", layer=_LAYER, width=kind.key_dim, dtype=DTYPES[kind.key_dtype])
            ),
            values=self._stored(
                kvplugins.Site(role="values", layer=_LAYER, width=kind.value_dim, dtype=DTYPES[kind.value_dtype])
            ),
            mask=mask,
            scale=2 * kind.key_dim**-0.5,
            length=length,
            skip=0,
            first_columns=columns,
            softcap=5.0 if kind.has_softcap else None,
            sink_logits=self._on_device(kind.sinks, query_heads, 1) + 6 if kind.sinks else None,
        )

    def _stored(self, site: kvplugins.Site) -> kvplugins.Stored:
        kind, dim, is_keys = self._kind, site.width, site.role == "keys"
        outer, dtype = (_BATCH, self._heads), kind.key_dtype if is_keys else kind.value_dtype
        blocks = {}
        if isinstance(self.packing, Packing):
            x = self._random(*outer, self._blocks, *((dim, kind.group) if is_keys else (kind.group, dim)))
            blocks = reference.quantize(x, kind.key_bits if is_keys else kind.value_bits, kind.group)
        elif self.packing:
            blocks = self._transformed(self.packing.keys if is_keys else self.packing.values)
        return kvplugins.Stored(
            site=site,
            blocks={name: x.to(self._device) for name, x in blocks.items()},
            tail=self._on_device(dtype, *outer, _EXACT_TOKENS, dim),
            first=self._on_device(dtype, *outer, kind.first, dim) if kind.first else None,
        )

    def _coder(self, dim: int, turns: bool) -> Coder:
        frequencies = tuple(0.7**pair for pair in range(max(dim // 2 - 1, 1)))
        return Coder(
            basis=self._on_device("fp32", self._heads, dim, dim) * dim**-0.5,
            mean=self._on_device("fp32", self._heads, dim),
            head_bytes=tuple(dim - head % 2 * (dim // 8) for head in range(self._heads)),
            turning=turning_of(kvplugins.Rotation(frequencies=frequencies), self._device) if turns else None,
        )

    def _transformed(self, coder: Coder) -> dict[str, Tensor]:
        """Any bits are valid codes, so nothing needs to be encoded."""
        outer, dim = (_BATCH, self._heads, self._blocks), coder.basis.shape[1]
        widths, scales, means, signs = (self._integers(high, *outer, dim) for high in (8, 6, 64, 2))
        share, top = (self._random(*outer, 1).mul(0.1).add(mean).bfloat16() for mean in (0.5, 2))
        blocks = {"header": transform.header_of(widths, scales, means, signs, share, top)}
        for head, count in enumerate(coder.head_bytes):
            blocks[f"codes@{head}"] = self._integers(256, _BATCH, 1, self._blocks, count, BLOCK).to(torch.uint8)
        if coder.turning:
            runs = self._kind.runs
            index = torch.arange(runs) * self._integers(2, *outer, 1)  # some blocks have only one run
            blocks["runs"] = ((1000 + 7 * index) * BLOCK + index * BLOCK // runs).int()
        return blocks

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def _integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self._generator)

    def _on_device(self, dtype: str, *shape: int) -> Tensor:
        return self._random(*shape).to(self._device, DTYPES[dtype])


Attend = Callable[[kvplugins.Attention, Packing | Transform | None, Kind], Tensor | None]


def check(kind: Kind, device: torch.device, attend: Attend) -> None:
    """Raise unless `attend` agrees with the reference. That runs on the CPU, where no setting makes it less exact."""
    tolerance = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 6e-2}[kind.query_dtype]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        on_host, on_device = Trial(kind, torch.device("cpu")), Trial(kind, device)
        for call_of in (Trial.with_filled, Trial.in_segments):
            call = call_of(on_device)
            assert kind_of(call, on_device.packing) == kind, "the trial would run other code than the call"
            found = attend(call, on_device.packing, kind)
            assert found is not None
            expected = reference.attend(call_of(on_host), on_host.packing)
            torch.testing.assert_close(found.cpu().float(), expected, rtol=tolerance, atol=tolerance)
