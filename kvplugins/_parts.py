"""The three parts that a layer's cache can have: keys and values, index streams, and recurrent state.

A `PartPolicy` builds a subclass of one of them, and the cache calls these methods. A row is one sequence of the batch.
To crop is to take back the latest tokens, as speculative decoding does. Between `start_recording` and `stop_recording`,
a part must be able to crop all that it was fed since the last crop, even if it would otherwise have forgotten it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Bytes that these tensors keep alive, counting shared storage once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


class Part(ABC):
    """What every part can do."""

    def __bool__(self) -> bool:
        """An empty part is still a part, even if its class has a `__len__`."""
        return True

    @property
    @abstractmethod
    def seen(self) -> int:
        """Tokens fed and not cropped, including any that were evicted."""

    @abstractmethod
    def reset(self) -> None:
        """Become indistinguishable from a new part."""

    @abstractmethod
    def can_crop(self, tokens: int) -> bool:
        """Whether the latest `tokens` can be taken back. The host asks every part before it crops any."""

    @abstractmethod
    def crop(self, tokens: int) -> None:
        """Take back the latest `tokens`, which may be 0, and forget the recorded past."""

    @abstractmethod
    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. They may repeat."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Everything needed to continue. Each tensor is a scalar or has rows as its first axis, and may be a view."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Become the part that gave `state`. Copy the tensors, and raise if they do not fit together."""

    @property
    def nbytes(self) -> int:
        """Bytes allocated in memory, spare room included."""
        return storage_bytes(tensor for tensor in self.state().values() if tensor.ndim)

    @property
    def disk_nbytes(self) -> int:
        """Bytes allocated in files."""
        return 0

    def start_recording(self) -> None:
        """Keep what a crop of the coming tokens will need."""

    def stop_recording(self) -> None:
        """Forget the recorded past, and record no more."""

    def checkpoint(self) -> dict[str, Tensor]:
        """Copy what `rewind` will need to come back here. Return `{}` if a crop can always come back."""
        return {name: tensor.detach().clone() for name, tensor in self.state().items()}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        """Go back to the checkpoint that was taken after `seen` tokens."""
        if checkpoint:
            self.load_state(checkpoint)
        else:
            self.crop(self.seen - seen)


class KVPart(Part):
    """Keys and values, each `[batch, heads, tokens, dim]`."""

    @abstractmethod
    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new tokens. Return the held tokens followed by all the new ones, exact."""

    @abstractmethod
    def read(self) -> tuple[Tensor, Tensor] | None:
        """The held tokens, or None before the first update."""

    @property
    def held(self) -> int:
        """How many earlier tokens the next update will return."""
        return self.seen

    @property
    def max_length(self) -> int | None:
        """The most tokens that the part can ever see, if there is a limit."""
        return None

    def mask_span(self, tokens: int) -> tuple[int, int]:
        """The length of what an update with `tokens` will return, and the position of its first column."""
        held = self.held
        return held + tokens, self.seen - held

    def mark_padding(self, real: Tensor) -> None:
        """Called just before an update that includes padding. `real` is a boolean `[batch, new tokens]`."""

    def reserve(self, tokens: int) -> None:
        """Find room for `tokens` more, or raise. Called on all layers before a step, if the cache has a placement."""

    def prefetch(self) -> None:
        """Called when this layer is the next to be updated, if the cache has a placement."""


@dataclass(frozen=True, kw_only=True)
class IndexUpdate:
    """New entries for one stream of a sparse-attention layer. Each entry stands for `group_size` real tokens."""

    name: str
    """Which of the layer's streams this is."""
    entries: Tensor
    """`[batch, entries, dim]`, starting at each row's first incomplete group."""
    counts: Tensor
    """`[batch, tokens + 1]`: each row's number of real tokens before this update, and after each new token."""
    seen: int
    """Tokens seen after this update, padding included."""
    group_size: int = 1
    tail: Tensor | None = None
    """`[batch, slots, dim]`: raw tokens that the next update needs to finish its first group."""
    groups: Tensor | None = None
    """`[batch, entries, slots, dim]`: the raw tokens behind `entries`, from which a crop rebuilds the tail."""


class IndexPart(Part):
    """What sparse attention caches to find its tokens: named streams, with an entry per token or group of tokens."""

    @abstractmethod
    def update(self, update: IndexUpdate) -> Tensor:
        """Store new entries. Return the whole stream, `[batch, ceil(seen / group_size), dim]`."""

    @abstractmethod
    def tail(self, name: str) -> Tensor | None:
        """The `IndexUpdate.tail` that this stream got last."""


class StatePart(Part):
    """Convolution and recurrent state, in numbered slots. Convolution slot 0 counts the tokens."""

    @abstractmethod
    def conv(self, slot: int) -> Tensor | None:
        """The latest inputs, `[batch, ..., width]`. The model may write one token in place, then call `advance`."""

    @abstractmethod
    def advance(self, slot: int) -> None:
        """Note that the model wrote one token into `conv(slot)`."""

    @abstractmethod
    def update_conv(self, inputs: Tensor, slot: int, width: int) -> Tensor:
        """Store `[batch, ..., tokens]`. Return the `width` earlier inputs, followed by these.

        The first call has no earlier ones. It returns `inputs`, padded on the left with zeros to at least `width`.
        """

    @abstractmethod
    def recurrent(self, slot: int) -> Tensor | None:
        """The current recurrent state. The model may change it in place."""

    @abstractmethod
    def update_recurrent(self, states: Sequence[Tensor], slot: int) -> Tensor:
        """Store the states after each of the latest `len(states)` tokens. Return the last."""
