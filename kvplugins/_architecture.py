"""The description of a model that the host plans with, and the adapters that write it.

An `Adapter` reads a transformers config and gives an `Architecture`, which has a `Layer` for each layer. Policies see
those in place of the config, so they need not know any model family.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ._rotation import Rotation

PartName = Literal["kv", "index", "state"]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer of a model, as far as its cache is concerned.

    Sizes serve `plan` only: a cache learns the real ones from its first update.
    """

    index: int
    count: int
    """How many layers the model has."""
    kind: str
    """transformers' name for the layer type."""
    parts: tuple[PartName, ...] | None
    """What the layer stores. None until an adapter knows this kind."""
    window: int | None = None
    """The model's own window, counting the current token."""
    heads: int = 1
    key_dim: int = 0
    value_dim: int = 0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    """The type of the device that the model runs on."""
    state_bytes: int | None = None
    """Bytes of recurrent state per row, if known."""
    index_bytes_per_token: float | None = None
    """Bytes that a token adds to the index streams of sparse attention, if known."""
    passes: int = 1
    """How often a looping model runs the layer for each token. Each pass has a cache of its own."""
    max_tokens: int | None = None
    """The most tokens that the caller will feed, when `generate` knows it."""
    can_evict: bool = True
    """False if attention addresses tokens by their physical place, so that none may be dropped."""
    can_preallocate: bool = True
    """False if attention cannot mask the unused end of a fixed-shape buffer."""
    fusable: bool = True
    """Whether cached keys and values go, unchanged, to attention that a codec's `attend` may stand in for."""
    host_attends: bool = False
    """Whether attention goes through transformers' interface, where the host can give the layer a mask of its own."""
    attention_needs: tuple[str, ...] = ()
    """What a codec must understand to attend here: any of `softcap` and `sink_logits`."""
    position_bias: bool = False
    """Whether attention adds a bias by position. The mask must then cover the true positions of the held tokens."""
    rotation: Rotation | None = None
    """How its keys and queries are turned by position. None if that is unknown, or is not one fixed rotation."""
    cross_attention: bool = False
    """The layer caches another input, such as an image. It stays exact and is never cropped."""
    scan: Literal["resumes", "stepwise", "restarts"] = "resumes"
    """What a recurrent layer does with several new tokens when it already has a state.

    "resumes": it goes on from that state.
    "stepwise": it does so only when asked for the state after each token.
    "restarts": it wrongly starts anew, so it must be fed one token at a time.
    """


class Carrier(ABC):
    """Converts the state of a model that takes no ordinary cache to named tensors and back, for sessions."""

    argument: str = "cache"
    """The name of the state in the arguments and in the output of the model's forward."""
    reads_mask: bool = False
    """If False, the session keeps padding out of the state itself."""
    batches_single_tokens: bool = True
    """If False, the session feeds a single token to one row at a time."""

    @abstractmethod
    def unpack(self, state: Any) -> dict[str, Tensor]:
        """Name the tensors of the model's state. Rows are their first axis."""

    @abstractmethod
    def pack(self, model: Any, rows: int, tensors: Mapping[str, Tensor]) -> Any:
        """Build the model's state from `tensors`, or its initial state if there are none."""

    def token_axis(self, name: str) -> int | None:
        """The axis along which this tensor gains one entry per token, if any. Such tensors are cropped, not copied."""
        return None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's layers and quirks."""

    layers: tuple[Layer, ...] = ()
    takes_cache: bool = True
    """False if the model makes its own state or has none. Only `auto` applies then."""
    carrier: Carrier | None = None
    """How a session carries the state of a model that takes no cache."""
    session_obstacle: str | None = None
    """Why a session cannot carry this model's state, if it cannot."""
    encoder_decoder: bool = False
    """If True, policies apply to the decoder's own tokens only."""
    encoder_tokens: int | None = None
    """The length of the encoder's output, if it is always the same."""
    prefix_tokens: int = 0
    """Tokens that the model itself puts before the prompt."""
    rope_switch: int | None = None
    """The length past which the model rotates all its keys differently."""
    rope_drifts: bool = False
    """Whether every length past `rope_switch` has a rotation of its own."""


def is_recurrent(architecture: Architecture) -> bool:
    """Whether any layer has recurrent state. Such a layer ignores the mask of a single token."""
    return any("state" in (layer.parts or ()) for layer in architecture.layers)


def rope_switch_length(architecture: Architecture, real: Tensor) -> int | None:
    """The length, with padding, at which the first row passes `rope_switch`. None if no row gets that far.

    `real` is `[batch, tokens]`, and is 0 for padding.
    """
    if not architecture.rope_switch or not real.numel():
        return None
    longest_row = real.cumsum(1).amax(0)  # its real tokens, after each column
    columns_before_switch = int((longest_row <= architecture.rope_switch).sum())
    if columns_before_switch == real.shape[1]:
        return None
    return columns_before_switch + 1


class Adapter(ABC):
    """Describes the models of some family.

    All adapters see every config, from the lowest `priority` to the highest, and each refines what the earlier ones
    said. The built-in ones have negative priorities, so a third party has the last word.
    """

    priority: int = 0

    @abstractmethod
    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        """Return `architecture`, changed with `dataclasses.replace` if the transformers `config` is of this family."""
