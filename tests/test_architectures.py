import pytest
import transformers

import kvplugins
from models import CONFIGS, generate, tiny, tokens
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
