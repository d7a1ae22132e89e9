"""Specs under PEFT's `generate`. The oracle is the same PEFT model on the stock cache."""

import pytest
import torch

import kvplugins
from models import SMALL_KIVI, build, close, generate, left_padded, tokens
from test_entries import never_runs

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORA = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
VIRTUAL = {"num_virtual_tokens": 3}
METHODS = {
    "lora": (peft.LoraConfig, LORA),
    "alora": (peft.LoraConfig, LORA | {"alora_invocation_tokens": tokens(12, 2)[0, 8:10].tolist()}),
    "prompt": (peft.PromptTuningConfig, VIRTUAL),
    "p-tuning": (peft.PromptEncoderConfig, VIRTUAL | {"encoder_hidden_size": 8}),
    "prefix": (peft.PrefixTuningConfig, VIRTUAL),
    "cartridge": (peft.CartridgeConfig, VIRTUAL),
    "shadow": (peft.ShadowConfig, {}),
}


def tuned(method, name="llama"):
    config, options = METHODS[method]
    task = "SEQ_2_SEQ_LM" if name == "t5" else "CAUSAL_LM"
    return peft.get_peft_model(build(name), config(task_type=task, **options)).eval()


@pytest.mark.parametrize("lengths", [[12, 12], [12, 7]])
@pytest.mark.parametrize(
    ("method", "name", "beams"),
    [
        ("lora", "llama", 2),
        ("alora", "llama", 1),
        ("shadow", "llama", 1),
        ("prompt", "llama", 2),
        ("prompt", "t5", 1),
        ("p-tuning", "mistral", 1),
    ],
)
def test_the_policy_runs(method, name, beams, lengths):
    model, (ids, mask) = tuned(method, name), left_padded(lengths)
    stock, exact, lossy = (
        generate(model, ids, spec, 9, mask, num_beams=beams).logits[:, : 9 if beams == 1 else 2]
        for spec in (None, "full", SMALL_KIVI)
    )
    close(exact, stock)
    assert not lossy.equal(exact)
    assert (lossy - stock).abs().median() < 0.02 * stock.abs().median()


def test_a_batch_of_mixed_adapters():
    model = tuned("lora")
    model.add_adapter("other", peft.LoraConfig(**LORA))
    options = {"adapter_names": ["default", "other", "__base__"], "num_beams": 2}
    ids = tokens(9).repeat(3, 1)
    close(generate(model.eval(), ids, "full", **options).logits, generate(model, ids, **options).logits)


@pytest.mark.parametrize(("method", "name"), [("prefix", "llama"), ("prefix", "t5"), ("cartridge", "llama")])
def test_a_learned_prefix_is_refused(method, name):
    model = tuned(method, name)
    close(generate(model, tokens(5), "auto").logits, generate(model, tokens(5)).logits)
    never_runs(model)
    for options in ({"spec": "kivi"}, {"cache": kvplugins.make_cache(model.get_base_model())}):
        with pytest.raises(kvplugins.KVPluginsError, match="prefix tuning"):
            generate(model, tokens(5), **options)


def test_a_disabled_prefix_is_no_obstacle():
    model = tuned("prefix")
    with model.disable_adapter():
        assert generate(model, tokens(5), "kivi").cache.plan.spec == "kivi"


def test_a_default_on_the_peft_model():
    model = tuned("prompt")
    model.generation_config = type(model.generation_config)(cache_implementation="plugin:kivi")
    assert generate(model, tokens(5)).cache.plan.spec == "kivi"


def test_what_would_misplace_virtual_tokens_is_refused():
    model = tuned("prompt")
    first = generate(model, tokens(5), "auto")
    never_runs(model)
    for options in (
        {"spec": "static"},
        {"spec": "kivi", "prefill_chunk_size": 2},
        {"spec": "kivi", "prompt_lookup_num_tokens": 2},
        {"cache": first.cache},
    ):
        with pytest.raises(kvplugins.KVPluginsError, match="virtual tokens"):
            generate(model, torch.cat([first.sequences, tokens(9)], 1), **options)


def test_x_lora_runs_without_a_cache_so_a_spec_is_refused(tmp_path):
    adapters = {name: str(tmp_path / name) for name in "01"}
    for path in adapters.values():
        tuned("lora").save_pretrained(path)
    base = build("llama", use_cache=False)
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=base.config.hidden_size, adapters=adapters)
    model = never_runs(peft.get_peft_model(base, config))
    with pytest.raises(kvplugins.KVPluginsError, match="X-LoRA"):
        generate(model, tokens(5), "kivi")
