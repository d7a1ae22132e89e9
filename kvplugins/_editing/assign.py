"""Carries out `layer.keys = ...`: makes a key/value part hold other tokens, `[batch, heads, tokens, dim]`.

If only their numbers change, the host's own parts *overwrite* them. Otherwise the part is *refilled*: cropped to the
tokens that are as they were, and updated with the others. Any part can do that.
"""

from typing import NamedTuple

from torch import Tensor

from .._errors import KVPluginsError
from .._fixed.part import FixedKV
from .._parts import KVPart
from .._storage.engine import Engine


class _Tokens(NamedTuple):
    keys: Tensor
    values: Tensor

    @property
    def length(self) -> int:
        return self.keys.shape[2]


def assign(part: KVPart, keys_and_values: tuple[Tensor, Tensor]) -> None:
    """Hold these keys and values. As in a stock cache, their number becomes the layer's length.

    A part that has evicted tokens keeps its length instead, and takes only as many as it holds.
    """
    new = _Tokens(*keys_and_values)
    old = _read(part)
    unchanged = _unchanged(old, new)
    real, keeps_its_padding = _real_tokens(part, unchanged, new)
    if old is not None:
        is_alike = unchanged is not None and old.keys.shape == new.keys.shape
        has_evicted = part.has_evicted if isinstance(part, Engine) else old.length < part.seen
        if has_evicted and not is_alike:
            raise KVPluginsError(
                "This layer has evicted tokens, so it takes only keys like those that it holds, "
                f"{_described(old.keys)}, and values likewise, not {_described(new.keys)}. "
                "Use cache.to(device), the policy 'full', or reset()."
            )
        can_overwrite = is_alike and keeps_its_padding and isinstance(part, Engine | FixedKV)
        if has_evicted or can_overwrite:
            _overwrite(part, old, new)
            return
    _refill(part, new, _reusable(old, new, unchanged), real)


def _overwrite(part: KVPart, old: _Tokens, new: _Tokens) -> None:
    if isinstance(part, Engine):
        part.overwrite(new.keys, new.values)
    elif isinstance(part, FixedKV):
        part._overwrite(new.keys, new.values)
    else:
        _write_to_storage(part, old, new)


def _write_to_storage(part: KVPart, old: _Tokens, new: _Tokens) -> None:
    """A plugin's part has no method for this. It works if `read` gives the storage, and so the same address twice."""
    again = _read(part)
    if again is not None and any(a.data_ptr() != b.data_ptr() for a, b in zip(old, again)):
        raise KVPluginsError(f"{type(part).__name__} cannot be edited once it has evicted tokens. Use 'sliding'.")
    keys, values = new.keys.clone(), new.values.clone()  # they may be views of the storage
    old.keys.copy_(keys)
    old.values.copy_(values)


def _refill(part: KVPart, new: _Tokens, kept: int, real: Tensor | None) -> None:
    """The first `kept` tokens stay if the part can go back to them, and so are not encoded again."""
    limit = part.max_length
    if limit is not None and new.length > limit:
        raise KVPluginsError(f"{new.length} tokens do not fit max_length={limit}. Raise max_length.")
    keys, values = new.keys.clone(), new.values.clone()  # they may be views of what is about to be cropped
    if not part.can_crop(part.seen - kept):
        kept = 0
    part.crop(part.seen - kept)
    if kept < new.length:
        if real is not None:
            part.mark_padding(real[:, kept:])
        part.update(keys[:, :, kept:], values[:, :, kept:])


def _read(part: KVPart) -> _Tokens | None:
    held = part.read()
    return None if held is None else _Tokens(*held)


def _unchanged(old: _Tokens | None, new: _Tokens) -> Tensor | None:
    """Boolean `[batch, tokens of the shorter]`: which are the same in both. None if nothing can be compared."""
    if old is None or any(_traits(a) != _traits(b) for a, b in zip(old, new)):
        return None
    count = min(old.length, new.length)
    same_keys, same_values = ((a[:, :, :count] == b[:, :, :count]).all(3).all(1) for a, b in zip(old, new))
    return same_keys & same_values


def _reusable(old: _Tokens | None, new: _Tokens, unchanged: Tensor | None) -> int:
    """How many first tokens are as they were, in all rows."""
    if old is None or unchanged is None:
        return 0
    if any(x.requires_grad for x in (*old, *new)):  # equal numbers may have another graph
        return 0
    return int(unchanged.all(0).cumprod(0).sum())


def _real_tokens(part: KVPart, unchanged: Tensor | None, new: _Tokens) -> tuple[Tensor | None, bool]:
    """Boolean `[batch, new tokens]`, False for padding; and whether that is the padding that the part knew.

    A token that changed may be any, so it counts as real.
    """
    if not isinstance(part, Engine):
        return None, True
    was_real = part.real_tokens()
    if was_real is None:
        return None, True
    real = was_real.new_ones(len(new.keys), new.length)
    if unchanged is None:
        is_as_before = bool(was_real.all())
    else:
        count = unchanged.shape[1]
        real[:, :count] = was_real[:, :count] | ~unchanged
        is_as_before = real[:, :count].equal(was_real[:, :count])
    if part.depends_on_padding and not is_as_before:
        raise KVPluginsError(
            "This changes the padding of a layer that must know where its rows begin. Leave the padded tokens as they "
            "are, and move rows with cache.batch_select_indices."
        )
    return real.to(new.keys.device), is_as_before


def _traits(x: Tensor) -> tuple[object, ...]:
    """All but the number of tokens."""
    return x.shape[:2], x.shape[3], x.dtype, x.device


def _described(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype} on {x.device}"
