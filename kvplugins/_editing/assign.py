"""Makes a key/value part hold other tokens, through the operations that every part has."""

from torch import Tensor

from .._errors import KVPluginsError
from .._fixed.part import FixedKV
from .._parts import KVPart
from .._storage.engine import Engine

Pair = tuple[Tensor, Tensor]


def assign(part: KVPart, new: Pair) -> None:
    """Hold these keys and values. As in a stock cache, their number becomes the layer's length.

    A part that has evicted tokens keeps its length instead, and takes only as many as it holds.
    """
    old = part.read()
    unchanged = _unchanged(old, new)
    real, keeps_its_padding = _real_tokens(part, unchanged, new)
    is_edit = old is not None and unchanged is not None and old[0].shape == new[0].shape
    if old is not None and (part.has_evicted if isinstance(part, Engine) else old[0].shape[2] < part.seen):
        if not is_edit:
            raise KVPluginsError(
                f"This layer has evicted tokens, so it takes only keys like those that it holds, {_described(old[0])}, "
                f"and values likewise, not {_described(new[0])}. Use cache.to(device), the policy 'full', or reset()."
            )
        _overwrite(part, old, new)
        return
    if is_edit and keeps_its_padding and isinstance(part, Engine):
        part.overwrite(*new)
        return
    if is_edit and isinstance(part, FixedKV):
        part._overwrite(*new)
        return
    if (limit := part.max_length) is not None and new[0].shape[2] > limit:
        raise KVPluginsError(f"{new[0].shape[2]} tokens do not fit max_length={limit}. Raise max_length.")

    new = new[0].clone(), new[1].clone()  # they may be views of what is about to be cropped
    # What stays as it was is not encoded again.
    kept = 0 if unchanged is None else int(unchanged.all(0).cumprod(0).sum())
    if any(x.requires_grad for x in (*new, *(old or ()))):
        kept = 0  # equal numbers may have another graph
    if not part.can_crop(part.seen - kept):
        kept = 0
    part.crop(part.seen - kept)
    if kept < new[0].shape[2]:
        if real is not None:
            part.mark_padding(real[:, kept:])
        part.update(new[0][:, :, kept:], new[1][:, :, kept:])


def _unchanged(old: Pair | None, new: Pair) -> Tensor | None:
    """Boolean `[batch, tokens of the shorter]`: which are the same in both. None if nothing can be compared."""
    if old is None or any(_traits(a) != _traits(b) for a, b in zip(old, new)):
        return None
    count = min(old[0].shape[2], new[0].shape[2])
    same = [(a[:, :, :count] == b[:, :, :count]).all(3).all(1) for a, b in zip(old, new)]
    return same[0] & same[1]


def _traits(x: Tensor) -> tuple[object, ...]:
    return x.shape[:2], x.shape[3], x.dtype, x.device


def _described(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype} on {x.device}"


def _real_tokens(part: KVPart, unchanged: Tensor | None, new: Pair) -> tuple[Tensor | None, bool]:
    """Boolean `[batch, new tokens]`, False for padding; and whether that is the padding that the part knew.

    A token that changed may be any, so it counts as real.
    """
    if not isinstance(part, Engine) or (was_real := part.real_tokens()) is None:
        return None, True
    real, is_as_before = was_real.new_ones(len(new[0]), new[0].shape[2]), bool(was_real.all())
    if unchanged is not None:
        count = unchanged.shape[1]
        real[:, :count] = was_real[:, :count] | ~unchanged
        is_as_before = real[:, :count].equal(was_real[:, :count])
    if part.depends_on_padding and not is_as_before:
        raise KVPluginsError(
            "This changes the padding of a layer that must know where its rows begin. Leave the padded tokens as they "
            "are, and move rows with cache.batch_select_indices."
        )
    return real.to(new[0].device), is_as_before


def _overwrite(part: KVPart, old: Pair, new: Pair) -> None:
    if isinstance(part, Engine):
        part.overwrite(*new)
        return
    if isinstance(part, FixedKV):
        part._overwrite(*new)
        return
    if any(a.data_ptr() != b.data_ptr() for a, b in zip(old, part.read() or old)):
        raise KVPluginsError(f"{type(part).__name__} cannot be edited once it has evicted tokens. Use 'sliding'.")
    for held, x in zip(old, [x.clone() for x in new]):
        held.copy_(x)
