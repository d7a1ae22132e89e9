"""`generate` on a tiny random model of each layer kind, against the same model without a cache."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from unittest import SkipTest

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import kvplugins

from ._calibration import calibrated, options_for
from ._subject import Subject, max_length
from ._verdicts import expect, expect_close, expect_equal

_NEW_TOKENS = 5
_LONGEST_PROMPT = 220
_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_INDEXER = {"index_topk": 256, "index_head_dim": 16, "index_n_heads": 2, "first_k_dense_replace": 2}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "full": ("llama", {}),
    "sliding": (
        "ministral",
        {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "linear": ("bamba", _MAMBA | {"attn_layer_indices": [1]}),
    "hybrid": ("falcon_h1", _MAMBA | {"mamba_d_ssm": 64}),
    "indexed": ("deepseek_v32", _LATENT | _INDEXER | {"num_key_value_heads": 4}),
}


class Generated(NamedTuple):
    sequences: Tensor
    logits: Tensor
    """`[batch, new tokens, vocabulary]`."""
    cache: Any


@cache
def tiny_model(kind: str, device: torch.device) -> Any:
    model_type, options = _MODELS[kind]
    if model_type not in CONFIG_MAPPING:
        raise SkipTest(f"this release of transformers has no {model_type}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | options))
    return model.to(device).eval()


def generate(model: Any, spec: str, ids: Tensor, **options: Any) -> Generated:
    """A few tokens after `ids`, in which 0 is padding."""
    # No end token. Prompt lookup needs one in some releases of transformers, so it gets one that no model writes.
    end = _COMMON["vocab_size"] if options.get("prompt_lookup_num_tokens") else None
    output = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        cache_implementation=f"plugin:{spec}",
        cache_config=options_for(model, spec) or None,
        max_new_tokens=_NEW_TOKENS,
        eos_token_id=end,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return Generated(output.sequences, torch.stack(output.logits, 1), output.past_key_values)


def _check_for(kind: str) -> Callable[[Subject], None]:
    @torch.no_grad()
    def check(subject: Subject) -> None:
        """Left padding, prompt lookup and beams. Exact policies give the logits of an uncached forward."""
        subject.kinds()
        model = tiny_model(kind, subject.device)
        try:
            exact = kvplugins.plan(model.config if subject.is_calibrated else model, subject.spec).exact
        except kvplugins.KVPluginsError as refusal:
            raise SkipTest(str(refusal)) from None
        length = min(subject.long + 4, _LONGEST_PROMPT)
        limit = max_length(kvplugins.make_cache(model, subject.spec, **options_for(model, subject.spec)))
        if limit is not None and limit < length + 2 * _NEW_TOKENS:
            raise SkipTest(f"max_length is below the {length + 2 * _NEW_TOKENS} tokens of this check")
        ids = torch.randint(3, 12, (2, length), generator=torch.Generator().manual_seed(0)).to(subject.device)
        ids[1, :3] = 0
        for name, prompts, options in (
            ("greedy", ids, {}),
            ("prompt lookup", ids[:1], {"prompt_lookup_num_tokens": 3}),
        ):
            generated = generate(model, subject.spec, prompts, **options)
            for row, (sequence, logits) in enumerate(zip(generated.sequences, generated.logits)):
                expect(logits.isfinite().all(), f"the logits of {name} decoding", "finite numbers", "NaN or infinity")
                truth = model(sequence[None, 3 * row : -1], use_cache=False).logits[0, -_NEW_TOKENS:]
                for step in range(_NEW_TOKENS if exact else 1):  # the prefill is exact under any policy
                    expect_close(
                        f"the logits of {name} decoding at step {step}, row {row}", truth[step], logits[step], 2e-3
                    )
        sequences, logits, _ = generate(model, subject.spec, ids[:1], num_beams=3)
        expect(logits.isfinite().all(), "the logits of beam search", "finite numbers", "NaN or infinity")
        if exact:
            uncached = model.generate(
                ids[:1], num_beams=3, max_new_tokens=_NEW_TOKENS, eos_token_id=None, use_cache=False
            )
            expect_close("the tokens of beam search", uncached, sequences)

    return check


def _plan_real(subject: Subject) -> None:
    """The spec can be planned for the config of some real model, tiny or of full size."""
    subject.kinds()
    refusals = []
    for is_tiny in (True, False):
        for model_type, options in _MODELS.values():
            if model_type not in CONFIG_MAPPING:
                continue
            config = AutoConfig.for_model(model_type, **(_COMMON | options if is_tiny else {}))
            try:
                kvplugins.plan(config, subject.spec)
                return
            except kvplugins.KVPluginsError as refusal:
                refusals.append(refusal)
    names = ", ".join(model_type for model_type, _ in _MODELS.values())
    expect(False, f"a plan for any of {names}", "one (or name a model that the spec serves)", refusals[0])


def _calibration_repeatable(subject: Subject) -> None:
    """The same model and text give the same calibration: measuring draws no random numbers, and keeps no state."""
    subject.kinds()
    if not subject.is_calibrated:
        raise SkipTest("the policy needs no calibration")
    model = tiny_model("full", subject.device)
    try:
        kvplugins.plan(model.config, subject.spec)
    except kvplugins.KVPluginsError as refusal:
        raise SkipTest(str(refusal)) from None
    first, second = (load_file(calibrated(model, subject.spec)) for _ in range(2))
    expect_equal("the names in a second calibration", sorted(first), sorted(second))
    for name in first:
        expect_close(f"{name} in a second calibration", first[name], second[name], 1e-4)


CHECKS = {f"generate.{kind}": _check_for(kind) for kind in _MODELS}
CHECKS |= {"plan.real": _plan_real, "calibration.repeatable": _calibration_repeatable}
