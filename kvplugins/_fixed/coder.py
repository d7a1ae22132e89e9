"""A layer's codec, under a number by which a graph can name it: an operator takes only tensors and plain values."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from .._architecture import Layer
from .._attention.reader import attends, understood_by
from .._policy import Codec, Site
from .._storage import coding
from .._storage.encoder import Encoder, Origins, Sites
from .._storage.entries import KEYS, VALUES, Entries, of_role

_REMEMBERED = 512  # layers whose numbers outlive their caches, so that the next call of generate compiles nothing
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Form:
    """What a codec does with tokens of one shape, dtype and device."""

    encoder: Encoder
    understood: frozenset[str]
    """The optional fields of `Attention` that the codec reads."""
    blank: Entries
    """One row of one block of zeros. Graphs get a codec's tensors as a list, in this order."""

    def named(self, blocks: Sequence[Tensor]) -> Entries:
        return dict(zip(self.blank, blocks))


@dataclass(frozen=True, eq=False)
class Coder:
    """A codec on one layer. Get it from `coder_for`."""

    number: int
    codec: Codec
    layer: Layer
    attends_on_cpu: bool
    attends_elsewhere: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return coder_for, (self.codec, self.layer)

    def __deepcopy__(self, memo: object) -> "Coder":
        return self

    def form(self, keys: Tensor, values: Tensor) -> Form:
        """For tokens like these, which may be a compiler's stand-ins."""
        # The arguments of `_try_out`.
        traits = int(keys.shape[1]), int(keys.shape[3]), int(values.shape[3]), keys.dtype, values.dtype, keys.device
        forms = _forms.get(self)
        if forms is None:
            forms = _forms.setdefault(self, {})
        if traits not in forms:
            with ThreadPoolExecutor(1) as fresh:  # a new thread is outside the compiler's modes and inference mode
                forms[traits] = fresh.submit(self._try_out, *traits).result()
        return forms[traits]

    def slabs(self, keys: Tensor, values: Tensor, labels: Tensor) -> Iterator[Entries]:
        """Encode whole blocks. `labels` are `[batch, 1, tokens]`: position ids, and -1 for what must shape nothing."""
        origins = Origins(labels >= 0, labels if self.codec.needs_positions else None)
        return self.form(keys, values).encoder.slabs({KEYS: keys, VALUES: values}, origins)

    def decode(self, role: str, blocks: Sequence[Tensor], form: Form) -> Tensor:
        sites = form.encoder.sites
        return coding.decode(self.codec, of_role(role, form.named(blocks)), getattr(sites, role), sites.heads)

    @torch.no_grad()
    def _try_out(
        self, heads: int, key_dim: int, value_dim: int, key_dtype: Any, value_dtype: Any, device: torch.device
    ) -> Form:
        keys = Site(role="keys", layer=self.layer, width=key_dim, dtype=key_dtype)
        values = Site(role="values", layer=self.layer, width=value_dim, dtype=value_dtype)
        encoder = Encoder(self.codec, Sites(keys, values, heads))
        blank = {}
        if coding.sealing(self.codec):
            shape = (1, heads, self.codec.block_tokens)
            tokens = {
                KEYS: torch.zeros(*shape, key_dim, dtype=key_dtype, device=device),
                VALUES: torch.zeros(*shape, value_dim, dtype=value_dtype, device=device),
            }
            blank = encoder.encode(tokens, Origins())
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)  # the caller may be on another stream
        return Form(encoder, understood_by(self.codec, replace(self.layer, device=device.type)), blank)


_forms: WeakKeyDictionary[Coder, dict[object, Form]] = WeakKeyDictionary()
_numbers = itertools.count()
_lock = threading.Lock()
_recent: OrderedDict[object, Coder] = OrderedDict()
by_number: WeakValueDictionary[int, Coder] = WeakValueDictionary()


def coder_for(codec: Codec, layer: Layer) -> Coder:
    """Equal codecs on equal layers get one number. No number is given twice, so no graph can meet another codec."""
    layer = replace(layer, max_tokens=None)
    options = tuple((name, repr(x) if isinstance(x, _PLAIN) else id(x)) for name, x in vars(codec).items())
    on_cpu, elsewhere = _attends(codec, replace(layer, device="cpu")), _attends(codec, layer)
    key = type(codec), options, layer, on_cpu, elsewhere
    with _lock:
        if key not in _recent:
            coder = Coder(next(_numbers), codec, layer, on_cpu, elsewhere)
            _recent[key] = coder
            by_number[coder.number] = coder
        _recent.move_to_end(key)
        if len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
        return _recent[key]


def _attends(codec: Codec, layer: Layer) -> bool:
    """Whether to ask the codec. On exact tokens, the model's own attention is as good unless there is a kernel."""
    if not (layer.fusable and attends(codec)):
        return False
    return coding.sealing(codec) is not None or bool(understood_by(codec, layer))
