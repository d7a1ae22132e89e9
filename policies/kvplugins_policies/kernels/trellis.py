"""Trellis-coded quantization in plain torch. The kernels are tested against this, and it serves where they cannot.

A coordinate of `w` bits has 2**(w + 1) levels, twice as many as its code can name. The lowest bits of the token's two
previous codes say which half is meant, so choosing all of a token's codes together loses about a quarter less than
rounding each. Coordinates of no bits are passed over.

    index = 2 * (code ^ low bit of the code before last) + low bit of the last code
    t     = index / (2**w - 0.5) - 1                  from -1 to 1
    level = t * (4 + 3 * t * t) / 7                   denser near 0, as the numbers are

A token's codes follow each other, lowest bits first. Byte `i` of all 128 tokens lies together: `[bytes, tokens]`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_STATES = 4  # the low bits of the last code and, above it, of the one before
NEWTON_ROUNDS = 2


def _level(t: Tensor) -> Tensor:
    return t * (4 / 7 + 3 / 7 * t * t)


def _coded_first(widths: Tensor) -> Tensor:
    """The coordinates that have bits, in order, and then the others."""
    return (widths == 0).to(torch.uint8).argsort(dim=-1, stable=True)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Of `[..., rows, tokens]`, the rows `[..., picks]`."""
    starts = torch.arange(x.shape[:-2].numel(), device=x.device).view(*x.shape[:-2], 1) * x.shape[-2]
    return x.flatten(0, -2).index_select(0, (starts + index).flatten()).view(*index.shape, x.shape[-1])


def levels(codes: Tensor, widths: Tensor) -> Tensor:
    """float32 `[..., dim, tokens]` for uint8 `[..., bytes, tokens]` and `[..., dim]`. With no bits, a level is 0."""
    order = _coded_first(widths)
    widths = widths.gather(-1, order)
    offsets = widths.cumsum(-1) - widths
    # A code may reach into the next byte, so it is cut out of a pair of them.
    byte_pairs = pad(codes, (0, 0, 0, 1)).short()
    byte_pairs = byte_pairs[..., :-1, :] | (byte_pairs[..., 1:, :] << 8)
    code = _rows(byte_pairs, (offsets // 8).clamp_max(codes.shape[-2] - 1))
    code = (code >> (offsets % 8).short().unsqueeze(-1)) & ((1 << widths) - 1).short().unsqueeze(-1)

    low_bits = pad(code & 1, (0, 0, 2, 0))
    before_last, last = low_bits[..., :-2, :], low_bits[..., 1:-1, :]
    index = ((code ^ before_last) << 1) | last
    is_coded = (widths > 0).float().unsqueeze(-1)
    t = torch.addcmul(-is_coded, index.float(), is_coded / ((1 << widths) - 0.5).unsqueeze(-1))
    return _rows(_level(t), order.argsort(-1))


def search(x: Tensor, scales: Tensor, widths: Tensor, byte_count: int) -> Tensor:
    """The codes whose levels, times `scales`, are nearest to `x`, by Viterbi's algorithm.

    `x` is `[..., dim, tokens]`. The result is `[..., byte_count, tokens]`.
    """
    order = _coded_first(widths)
    ordered_widths = widths.gather(-1, order).unsqueeze(-1)
    ordered_scales = scales.gather(-1, order).unsqueeze(-1)
    targets = _rows(x, order) / ordered_scales
    middles = (1 << ordered_widths) - 0.5  # the index whose level would be 0
    places = (_inverse_level(targets.clamp(-1, 1)) + 1) * middles  # the index, with a fraction, that each target wants
    weights = ordered_scales.square() * (ordered_widths > 0)

    def nearest(row: int, remainders: Tensor) -> Tensor:
        """The index that is nearest among those with this remainder of 4."""
        highest = ((middles[..., row, :] - 1.5) / 2).clamp_min(0)
        return ((places[..., row, :] - remainders) / 4).round().clamp_min(0).minimum(highest) * 4 + remainders

    # A move is three low bits: the new code's, and above it the state that it comes from.
    moves = torch.arange(2 * _STATES, device=x.device)
    remainder_of = 2 * ((moves ^ (moves >> 2)) & 1) + ((moves >> 1) & 1)  # the low two bits of the move's index
    all_remainders = torch.arange(4.0, device=x.device).view(4, *[1] * (x.ndim - 1))

    # Forward: the least error with which a token can reach each state, and which of the two ways there has it.
    costs = x.new_full((_STATES, *x.shape[:-2], x.shape[-1]), torch.inf)
    costs[0].zero_()
    came_from_high = []
    for row in range(x.shape[-2]):
        errors = _level(nearest(row, all_remainders) / middles[..., row, :] - 1) - targets[..., row, :]
        errors = errors.square() * weights[..., row, :]
        low, high = (costs.repeat_interleave(2, 0) + errors[remainder_of]).chunk(2)
        came_from_high.append(high < low)
        costs = torch.minimum(low, high)

    # Backward, from each token's best last state.
    state = costs.min(0).indices
    found = []
    for row in reversed(range(x.shape[-2])):
        move = state + _STATES * came_from_high[row].gather(0, state.unsqueeze(0))[0]
        index = nearest(row, remainder_of[move].float()).long()
        found.append((index >> 1) ^ (move >> 2))
        state = move >> 1
    return _packed(torch.stack(found[::-1], -2), ordered_widths, byte_count)


def _inverse_level(y: Tensor) -> Tensor:
    t = 7 * y / (4 + 3 * y.abs())
    for _ in range(NEWTON_ROUNDS):
        t = t - (_level(t) - y) / (4 / 7 + 9 / 7 * t * t)
    return t


def _packed(codes: Tensor, widths: Tensor, byte_count: int) -> Tensor:
    """From `[..., dim, tokens]` to bytes, `[..., byte_count, tokens]`. `widths` is `[..., dim, 1]`."""
    offsets = widths.cumsum(-2) - widths
    shifted = (codes & ((1 << widths) - 1)) << (offsets % 8)
    first = (offsets // 8).expand_as(codes)
    packed = codes.new_zeros(*codes.shape[:-2], byte_count + 2, codes.shape[-1])
    packed.scatter_add_(-2, first, shifted & 0xFF).scatter_add_(-2, first + 1, shifted >> 8)
    return packed[..., :byte_count, :].to(torch.uint8)
