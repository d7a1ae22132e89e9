"""The published methods as plain loops over one row's tokens, on a forward that has no cache."""

import math

import torch
import transformers
from torch.nn.functional import cosine_similarity

from models import build


class Uncached:
    """A model in which `visible[layer]`, a boolean `[heads, queries, keys]`, hides tokens. It notes what it attends."""

    def __init__(self, name, **changes):
        transformers.AttentionInterface.register(f"noted_{id(self)}", self._attend)
        transformers.AttentionMaskInterface.register(f"noted_{id(self)}", transformers.masking_utils.eager_mask)
        self.model = build(name, "eager", **changes)
        self.model.config._attn_implementation = f"noted_{id(self)}"

    def __call__(self, ids, visible=None):
        self.visible, self.layers = visible or {}, {}
        return self.model(ids.view(1, -1), use_cache=False).logits[0]

    def _attend(self, module, query, key, value, mask, scaling, softcap=None, s_aux=None, **_):
        groups = query.shape[1] // key.shape[1]
        logits = query[0] @ key[0].repeat_interleave(groups, 0).mT * scaling
        if softcap:
            logits = softcap * (logits / softcap).tanh()
        logits = logits + mask[0]
        if module.layer_idx in self.visible:
            logits = logits.masked_fill(~self.visible[module.layer_idx].repeat_interleave(groups, 0), -torch.inf)
        if s_aux is not None:
            logits = torch.cat([logits, s_aux.view(-1, 1, 1).expand(-1, logits.shape[1], 1)], 2)
        weights = logits.softmax(2)[..., : key.shape[2]]
        by_head = weights.unflatten(0, (-1, groups)).mean(1)
        self.layers[module.layer_idx] = Noted(query[0], key[0], value[0], by_head, self.model)
        return (weights @ value[0].repeat_interleave(groups, 0)).transpose(0, 1)[None], None


class Noted:
    """One layer. Each method scores the tokens `held` of a head, when `seen` have come and `count` may stay."""

    def __init__(self, queries, keys, values, weights, model):
        self.queries, self.keys, self.values, self.weights, self.model = queries, keys, values, weights, model

    def knorm(self, head, held, seen, count):
        return [-float(self.keys[head, at].norm()) for at in held]

    def keydiff(self, head, held, seen, count):
        keys = self.keys[head, held]
        mean = sum(key / key.norm() for key in keys) / len(held)
        return [-float(cosine_similarity(key, mean, 0)) for key in keys]

    def tova(self, head, held, seen, count):
        return [math.inf if at == seen - 1 else float(self.weights[:, seen - 1, at].mean()) for at in held]

    def h2o(self, head, held, seen, count, recent=0.5):
        return [
            math.inf if at >= seen - int(recent * count) else float(self.weights[head, :seen, at].sum()) for at in held
        ]

    def snapkv(self, head, held, seen, count, window=4, kernel=5):
        """Right while no token has gone since the first query of the window."""
        earlier = [float(self.weights[head, seen - window : seen, at].mean()) for at in held[:-window]]
        around = [earlier[max(at - kernel // 2, 0) : at + kernel // 2 + 1] for at in range(len(earlier))]
        return [sum(some) / kernel for some in around] + [math.inf] * window

    def expected_attention(self, head, held, seen, count, future=512, sinks=4):
        groups, dim = len(self.queries) // len(self.keys), self.keys.shape[2]
        cos, sin = (x[0] for x in self.model.model.rotary_emb(self.keys, torch.arange(seen + future)[None]))
        quarter_turn = torch.eye(dim).roll(dim // 2, 0) * torch.tensor([1.0, -1.0]).repeat_interleave(dim // 2)
        turns = cos.diag_embed() + sin.unsqueeze(2) * quarter_turn
        keys, scores = self.keys[head, held[sinks:]], 0
        for queries in self.queries[head * groups : (head + 1) * groups]:
            plain = torch.stack([turns[at].T @ queries[at] for at in range(sinks, seen)])
            turn = turns[seen:].mean(0)
            mean, covariance = turn @ plain.mean(0), turn @ plain.T.cov(correction=0) @ turn.T
            scores = scores + (keys @ mean / dim**0.5 + ((keys @ covariance) * keys).sum(1) / dim / 2).softmax(0)
        return [math.inf] * sinks + (scores / groups * self.values[head, held[sinks:]].norm(dim=1)).tolist()


def top(scores, count):
    """The keys of the best `count` of a dict from (position, head) to scores."""
    return sorted(scores, key=lambda key: (scores[key], key))[-count:] if count else []


def survivors(noted, method, held, seen, count, by_head=False):
    """What each head keeps of its `held` positions."""
    scores = [
        {(at, head): score for at, score in zip(own, getattr(noted, method)(head, own, seen, count))}
        for head, own in enumerate(held)
    ]
    kept = [key for own in scores for key in top(own, count // 5 if by_head else count)]
    others = {key: score for own in scores for key, score in own.items() if key not in kept}
    kept += top(others, count * len(held) - len(kept)) if by_head else []
    return [sorted(at for at, own in kept if own == head) for head in range(len(held))]


def expected_logits(uncached, ids, method, evictions, by_head=False):
    """`evictions` maps each length after which tokens go to a dict from layers to the count that stays."""
    length, visible = len(ids), {}
    for seen, counts in evictions.items():
        uncached(ids, visible)
        for index, count in counts.items():
            noted = uncached.layers[index]
            shown = visible.setdefault(index, torch.ones(len(noted.keys), length, length, dtype=torch.bool))
            held = [own[seen - 1, :seen].nonzero().flatten().tolist() for own in shown]
            for head, kept in enumerate(survivors(noted, method, held, seen, count, by_head)):
                shown[head, seen:, sorted(set(range(seen)) - set(kept))] = False
    return uncached(ids, visible)
