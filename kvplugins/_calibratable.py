"""The class of policies that measure a model before they serve it, and what the host gives them.

`kvplugins calibrate` runs the model on some text, and calls `measure` on a `Sample` of each layer and passage. It sums
the results, calls `conclude` on each layer's sums, and saves that. Later, the policy finds it in `self.calibration`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from ._architecture import Layer
from ._errors import KVPluginsError
from ._policy import Policy

if TYPE_CHECKING:
    from ._calibration.value import Calibration

ATTACHED = "_calibration"
"""The attribute in which the host gives a copy of a policy its calibration."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What one layer cached of a prompt. The tensors are float32 on the CPU. A token's index is its position."""

    layer: Layer
    keys: Tensor
    """`[heads, tokens, dim]`, as cached, and so rotated."""
    values: Tensor
    key_gradients: Tensor | None = None
    """Like `keys`: the gradient of a continuation's log-likelihood, for labels that were drawn from the model.

    Its second moment is the Fisher matrix, which says how much KL an error costs.
    """
    value_gradients: Tensor | None = None
    repeats: bool = False
    """Whether that continuation repeats a part of the prompt. Otherwise it is the text that follows."""
    queries: Tensor | None = None
    """`[query heads, tokens, dim]`, rotated. None on a layer whose queries the host cannot see."""


class Calibratable(Policy, ABC):
    """A policy that needs `kvplugins calibrate`, once for each model. Derive from it beside `Codec` or another class.

    `measure` and `conclude` are class methods, so that one calibration serves all options.
    """

    calibration_needs: ClassVar[Collection[str]] = ()
    """What a `Sample` must have beside the tokens: any of "gradients" and "queries". The rest is None."""
    calibration_version: ClassVar[int] = 1
    """Raise it when the tensors change their meaning. Calibrations of another version are then refused."""

    @classmethod
    @abstractmethod
    def measure(cls, sample: Sample) -> dict[str, Tensor]:
        """Return tensors whose shapes do not depend on the number of tokens. The host sums each, in float64."""

    @classmethod
    def conclude(cls, sums: Mapping[str, Tensor], layer: Layer) -> dict[str, Tensor]:
        """What is stored for a layer. By default, the sums."""
        return dict(sums)

    @property
    def calibration(self) -> Mapping[int, Mapping[str, Tensor]]:
        """What `conclude` gave, on the CPU, by the index of each layer. It is there from `for_layer` on.

        All caches share it, so never write to it. It can be a key of a `WeakKeyDictionary`, for derived tables.
        """
        return calibration_of(self)


def calibration_of(policy: Calibratable) -> "Calibration":
    """`policy.calibration`, with the members that only the host uses."""
    try:
        return vars(policy)[ATTACHED]
    except KeyError:
        raise KVPluginsError(
            f"This {type(policy).__name__} has no calibration yet. The host gives it one when it plans: name the "
            "policy in a spec, or return it from for_layer."
        ) from None
