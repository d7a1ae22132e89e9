"""What the layers under a `Score` need from the whole cache: where the prompt ends, and budgets that they share."""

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
        self.layers, self.status = layers, status
        self.prompt_end = 0
        """Where the prompt ends that is being fed, if `generate` or a session feeds one."""
        self.scores_whole_prompts = False
        """Whether a score with a budget also waits for that end before it evicts, as one with `keep` does."""
        scores = [layer.retention for layer in plan.layers if isinstance(layer.retention, Score)]
        self._follows_prompts = bool(scores) or any(layer.selection for layer in plan.layers)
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
        groups: dict[tuple[int, ...], list[tuple[PluginLayer, ScoredHistory | None]]] = defaultdict(list)
        for layer, history in self.scored_layers():
            if getattr(layer.plan.retention, "per_layer", None) == "adaptive":
                groups[layer.plan.peers].append((layer, history))
        for group in groups.values():
            due = [history for layer, history in group if history and history.is_due]
            is_waiting = group[0][0].record_past and not even_if_recording
            if len(due) == len(group) and len({history.seen for history in due}) == 1 and not is_waiting:
                with self.status.changing():
                    for layer, _ in group:
                        layer.forget_drafts()
                    ScoredHistory.score_together(due)
