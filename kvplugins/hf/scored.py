"""The base class of the cache for what scores need from all layers: where the prompt ends, and shared budgets.

Under `per_layer="adaptive"`, layers compete for one budget. None of them can evict until all have been scored.
"""

from collections import defaultdict
from collections.abc import Iterator

from .._eviction.history import ScoredHistory
from .._plan import Plan
from .._policy import Score
from .._storage.engine import Engine
from .layer import PluginLayer
from .status import Status


class ScoredLayers:
    def __init__(self, layers: list[PluginLayer], status: Status, plan: Plan) -> None:
        self.layers = layers
        self.status = status
        self.prompt_end = 0
        """Where the prompt ends that is being fed, if `generate` or a session feeds one."""
        self.scores_whole_prompts = False
        """Whether a score with a budget also waits for that end before it evicts, as one with `keep` does."""
        scores = [layer.retention for layer in plan.layers if isinstance(layer.retention, Score)]
        self._follows_prompts = bool(scores) or any(layer.selection for layer in plan.layers)
        """Whether the layers must be told `prompt_end`."""
        self._shares_budgets = any(score.per_layer == "adaptive" for score in scores)

    def scored_layers(self) -> Iterator[tuple[PluginLayer, ScoredHistory | None]]:
        """The layers under a `Score`, with their histories once they have tokens."""
        for layer in self.layers:
            if isinstance(layer.plan.retention, Score) and isinstance(layer.kv, Engine):
                yield layer, layer.kv.scored

    @property
    def will_score(self) -> bool:
        """Whether coming tokens may be scored. Where a prompt is split into passes may matter then."""
        return any(history is None or not history.schedule.is_over for _, history in self.scored_layers())

    @property
    def awaits_prompt_end(self) -> bool:
        """Whether a layer holds a whole prompt, until its end lets a score shrink it."""
        return any(history and history.schedule.awaits_prompt_end for _, history in self.scored_layers())

    def share_budgets(self, even_if_recording: bool = False) -> None:
        """Evict in the layers that share a budget, once a scoring is due in all of them."""
        if not self._shares_budgets:
            return
        groups: dict[tuple[int, ...], list[PluginLayer]] = defaultdict(list)
        for layer, _ in self.scored_layers():
            if getattr(layer.plan.retention, "per_layer", None) == "adaptive":
                groups[layer.plan.peers].append(layer)
        for group in groups.values():
            if even_if_recording or not group[0].record_past:
                self._score_if_all_are_due(group)

    def _score_if_all_are_due(self, group: list[PluginLayer]) -> None:
        histories = []
        for layer in group:
            assert isinstance(layer.kv, Engine)
            history = layer.kv.scored
            if history is None or not history.is_due:
                return
            histories.append(history)
        if len({history.seen for history in histories}) > 1:  # the forward pass has not reached them all
            return
        with self.status.changing():
            for layer in group:
                layer.forget_drafts()
            ScoredHistory.score_together(histories)
