import copy

import pytest
import torch
import transformers

import kvplugins
from models import close, config, generate, left_padded, tiny

CODEC = "kivi(bits=4, group_size=8, residual=0, exact_first=0)"
OPTIONS = {"cross_attention": CODEC}


def with_decoded_cross_attention(cache):
    """A stock cache that holds the same numbers."""
    stock = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    for name in ("self_attention_cache", "cross_attention_cache"):
        for index, layer in enumerate(getattr(cache, name).layers):
            getattr(stock, name).update(layer.keys.clone(), layer.values.clone(), index)
    stock.is_updated = dict(cache.is_updated)
    return stock


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_later_steps_read_the_encoded_keys_under_the_encoders_mask(name, attention, kernel_calls):
    model, (ids, mask) = tiny(name, attention), left_padded([40, 25])
    cache, start = kvplugins.make_cache(model, **OPTIONS), torch.tensor([[2], [2]])
    inputs = {"input_ids": ids, "attention_mask": mask}
    close(model(**inputs, decoder_input_ids=start, cache=cache).logits, model(**inputs, decoder_input_ids=start).logits)
    stock, exact = with_decoded_cross_attention(cache), kvplugins.make_cache(model)
    model(**inputs, decoder_input_ids=start, cache=exact)
    assert cache.nbytes < exact.nbytes / 2
    for new in (torch.tensor([[5], [6]]), torch.tensor([[7, 8, 9], [9, 8, 7]])):
        found, expected, lossless = (
            model(**inputs, decoder_input_ids=new, cache=x).logits for x in (cache, stock, exact)
        )
        close(found, expected, 1e-3)
        assert not found.allclose(lossless, atol=1e-5)
    assert kernel_calls[:2] == [40, 40]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_generate_with_a_fine_codec_is_close_to_stock(options):
    model, (ids, mask) = tiny("bart"), left_padded([40] if "prompt_lookup_num_tokens" in options else [40, 25])
    cache_config = {"cross_attention": "kivi(bits=8, group_size=8, residual=0)"}
    found = generate(model, ids, "auto", mask=mask, cache_config=cache_config, **options)
    close(found.logits, generate(model, ids, mask=mask, **options).logits, 0.1)
    assert not found.cache.plan.exact


def test_rows_copies_and_reset():
    model, (ids, mask) = tiny("bart"), left_padded([40, 25])
    cache = generate(model, ids, "auto", mask=mask, cache_config=OPTIONS).cache
    before, twin = cache.cross_attention_cache.layers[1].values.clone(), copy.deepcopy(cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert cache.to("cpu").cross_attention_cache.layers[1].values.equal(before[[1, 0, 0]])
    cache.reset()
    assert cache.nbytes == 0 and twin.cross_attention_cache.layers[1].values.equal(before)
    again = generate(model, ids[:1], cache=cache).logits
    close(again, generate(model, ids[:1], "auto", cache_config=OPTIONS).logits)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["exact", "codec"])
def test_the_plan_counts_whispers_cross_attention(options):
    model = transformers.WhisperForConditionalGeneration(config("whisper", max_source_positions=48)).eval()
    audio = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    cache = kvplugins.make_cache(model, **options)
    model(audio, decoder_input_ids=torch.arange(5)[None], cache=cache)
    assert kvplugins.plan(model.config, **options).nbytes(5) == pytest.approx(cache.nbytes, rel=0.02)


@pytest.mark.parametrize(
    ("name", "spec", "cross", "message"),
    [
        ("llama", "auto", "kivi", "an option for encoder-decoders"),
        ("bart", "auto", "kivi+sliding(window=8)", "a codec alone"),
        ("bart", "auto", "kivi+offloaded", "a codec alone"),
        ("bart", "auto", "linear", "serves no layer"),
        ("bart", "auto", "calibrated", "not measured there"),
        ("bart", "auto", True, "spec is a string"),
        ("bart", "static(max_length=9)", "kivi", "cannot be compiled"),
    ],
)
def test_what_cannot_work_is_refused(name, spec, cross, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.plan(config(name), spec, cross_attention=cross)
