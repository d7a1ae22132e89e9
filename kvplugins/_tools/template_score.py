"""A score for kvplugins: it says which tokens are worth keeping.

Put your idea in `score`. The rules are in kvplugins' docs/contract.md.
"""

from dataclasses import dataclass

from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class TemplateScore(kvplugins.Score):
    """Keeps the tokens that add the most to the attention of the latest queries."""

    # An attribute with an annotation is an option, as in "template(keep=0.5, window=16)".
    # Every score inherits the options keep, budget, every, per_layer and per_head.
    window: int = 8  # so many of the latest tokens always stay, and `score` sees their queries

    # These are no options, so they have no annotation.
    needs = ("queries",)  # remove this if `score` reads only keys, values and positions
    examples = ({"keep": 0.5, "window": 4},)  # the options that the conformance suite tries

    def __post_init__(self) -> None:
        if self.window < 1:
            raise ValueError(f"window must be at least 1, since its queries give the score, not {self.window}.")

    def score(self, view: kvplugins.View) -> Tensor:
        """Return `[batch, heads, tokens]`. The tokens with the highest scores stay.

        `view.keys` and `view.values` are `[batch, heads, tokens, dim]`, oldest first. Padding lies on the left, holds
        zeros and has -1 in `view.positions`. Its own scores do not matter, but leave it out of any mean over tokens.
        """
        # YOUR IDEA: replace these three lines.
        attention = view.attention()  # [batch, heads, tokens], summed over the window's queries
        value_norms = view.values.float().norm(dim=-1)
        return attention * value_norms


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"template": TemplateScore}
