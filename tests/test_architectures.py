import pytest
import torch
import transformers

import kvplugins
from models import CONFIGS, SMALL_KIVI, close, generate, tiny, tokens
from support_table import PAGE, row


@pytest.mark.parametrize("name", CONFIGS)
def test_auto_is_exact_and_kivi_quantizes_as_the_docs_say(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    assert row(name) in PAGE.read_text()


@pytest.mark.parametrize("name", ["rwkv", "xlstm", "minimax", "xlnet", "reformer", "openai-gpt", "xlm"])
def test_a_policy_says_that_it_cannot_apply_to_a_model_without_a_cache(name):
    with pytest.raises(kvplugins.KVPluginsError, match="takes no cache"):
        generate(tiny(name), tokens(5), "kivi")
    with pytest.raises(kvplugins.KVPluginsError, match="takes no cache"):
        kvplugins.make_cache(tiny(name))


@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI, "offloaded"])
def test_an_image_in_cross_attention_layers_stays_exact_and_is_not_cropped(spec):
    model, ids = tiny("mllama"), tokens(10)
    image = torch.randn(1, 30, model.config.get_text_config().hidden_size, generator=torch.Generator().manual_seed(0))
    stock, ours = transformers.DynamicCache(config=model.config), kvplugins.make_cache(model, spec)
    model(ids[:, :8], cross_attention_states=image, cache=stock)
    model(ids, cross_attention_states=image, cache=ours)
    ours.crop(-2)
    close(model(ids[:, 8:], cache=ours).logits, model(ids[:, 8:], cache=stock).logits, 0.1 if "kivi" in spec else 1e-4)
    cross = model.config.get_text_config().cross_attention_layers[0]
    assert ours.layers[cross].keys.equal(stock.layers[cross].keys)
