"""A model for EleutherAI's lm-eval harness that runs under a cache policy. `import kvplugins` does not load it.

    lm_eval.simple_evaluate(PolicyLM("HuggingFaceTB/SmolLM2-135M-Instruct", policy="kivi"), tasks=["hellaswag"])

The harness's own model scores log-likelihoods by one forward without a cache, so every policy would score alike.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._tools.likelihood import Likelihood, Scorer
from . import build

try:
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Evaluation needs the lm-eval harness, and {error.name} is missing. Run pip install 'kvplugins[eval]' "
        "(or pip install 'lm-eval[hf]').",
        name=error.name,
    ) from error

__all__ = ["PolicyLM"]

_Request = tuple[tuple[str, str] | None, list[int], list[int]]
"""The texts of a context and a continuation, and the tokens of each. A rolling window has no texts."""
# Settings of `generate` that change what a cache holds, or when. Log-likelihoods never see them, so we keep them
# from generation too: both kinds of task must measure the same cache.
_CACHE_SETTINGS = ("cache_implementation", "cache_config", "prefill_chunk_size", "prompt_lookup_num_tokens")


class PolicyLM(HFLM):
    """The harness's `HFLM`, with every request running through the cache that `policy` names.

    `pretrained` is a hub id, a folder or a loaded model. `options` are those of `HFLM`.
    """

    def __init__(self, pretrained: Any, policy: str = "auto", **options: Any) -> None:
        if str(options.get("batch_size", 1)) != "1":
            raise KVPluginsError(
                f"batch_size is {options['batch_size']!r}, but requests run one at a time here, so that no score "
                "depends on a batch's padding. Drop it, or set it to 1."
            )
        if options.get("truncation"):
            raise KVPluginsError("truncation=True drops the end of a prompt without a word. Set max_length instead.")
        super().__init__(pretrained, **options)
        plan = build.plan(self.model, policy)
        if self.backend != "causal" or plan.architecture.encoder_decoder or not plan.architecture.takes_cache:
            raise KVPluginsError(
                f"Evaluation needs a decoder-only model that takes a cache, and {type(self.model).__name__} is not "
                "one. The harness's own model, hf, runs it without a policy."
            )
        if self.eot_token_id is None:
            raise KVPluginsError("The harness needs an end-of-text token. Set eos_token in the tokenizer's config.")
        self.policy = plan.spec
        self.cut_requests = 0
        """How many requests lost the start of their context to `max_length`."""
        self.longest_request = 0
        """In tokens, as far as the cache saw it. A lossy policy does nothing up to some length."""
        self._scorer = Scorer(self.model, plan.spec, self.softmax_dtype)

    def get_model_info(self) -> dict[str, Any]:
        """What the harness records under `config` in its results."""
        counts = {"cut_requests": self.cut_requests, "longest_request": self.longest_request}
        return {**super().get_model_info(), "policy": self.policy, **counts}

    def _loglikelihood_tokens(
        self, requests: Sequence[_Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """The harness calls this for log-likelihoods, and for each window of a rolling one."""
        found: dict[int, Likelihood] = {}
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)  # choices share one prefill of their context
        for index, (texts, context, continuation) in enumerate(requests):
            context = self._fitted(context, continuation)
            self.longest_request = max(self.longest_request, len(context) + len(continuation) - 1)
            if texts is None:
                with self._autocast():
                    found[index] = self._scorer.running_text(context, continuation)
            else:
                by_context[tuple(context)].append(index)
        is_quiet = disable_tqdm or self.rank != 0 or not by_context
        for shared, indices in tqdm(by_context.items(), desc=f"Contexts under {self.policy}", disable=is_quiet):
            likelihoods = self._score_choices(shared, [requests[index] for index in indices])
            found.update(zip(indices, likelihoods))
        return [(found[index].log_probability, found[index].is_greedy) for index in range(len(requests))]

    def _score_choices(self, context: tuple[int, ...], requests: list[_Request]) -> list[Likelihood]:
        """Score requests that share a context, and give each result to the harness's own store of results."""
        continuations = [continuation for _, _, continuation in requests]
        with self._autocast():
            likelihoods = self._scorer.choices(context, continuations)
        for (texts, _, _), likelihood in zip(requests, likelihoods):
            self.cache_hook.add_partial("loglikelihood", texts, tuple(likelihood))
        return likelihoods

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        if taken := sorted({*_CACHE_SETTINGS, "use_cache"} & options.keys()):
            raise KVPluginsError(f"The task's generation_kwargs set {taken[0]}, which the policy decides. Drop it.")
        options |= dict.fromkeys(_CACHE_SETTINGS)  # in place of those in the model's generation config
        options["cache_implementation"] = f"plugin:{self.policy}"
        sequences = super()._model_generate(context, max_length, stop, **options)
        self.longest_request = max(self.longest_request, sequences.shape[1] - 1)
        return sequences

    def tok_batch_encode(
        self,
        strings: list[str],
        padding_side: str = "left",
        left_truncate_len: int | None = None,
        truncation: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The prompts of `generate_until`, cut as the harness cuts them, and counted."""
        ids, mask = super().tok_batch_encode(strings, padding_side, None, truncation)
        if left_truncate_len and ids.shape[1] > left_truncate_len:
            self._count_cut()
            return ids[:, -left_truncate_len:], mask[:, -left_truncate_len:]
        return ids, mask

    def _fitted(self, context: list[int], continuation: list[int]) -> list[int]:
        """The end of `context` that the harness's own model would read."""
        if not context or not continuation or len(continuation) > self.max_length:
            raise KVPluginsError(
                f"A request has {len(context):,} tokens of context and {len(continuation):,} to score. It needs at "
                f"least one of each, and at most {self.max_length:,} to score. Mend the task, or raise max_length."
            )
        room = self.max_length + 1 - len(continuation)  # the last token is never fed
        if len(context) > room:
            self._count_cut()
        return context[-room:]

    def _count_cut(self) -> None:
        if not self.cut_requests:
            logging.getLogger(__name__).warning(
                "A request is longer than max_length (%d), so it loses its start before %s sees it.",
                self.max_length,
                self.policy,
            )
        self.cut_requests += 1

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None)


register_model("kvplugins")(PolicyLM)
