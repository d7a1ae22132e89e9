"""Results must not depend on where the input is split into forward passes, unless that is refused."""

from functools import cache

import pytest
import torch

import kvplugins
from kvplugins._session import splits
from models import build, close, generate, left_padded, long_rope_model, tiny, tokens

MAMBAS = ["mamba", "falcon_mamba", "mamba2"]


@cache
def loud(name):
    """With default weights, a tiny model's logits hardly depend on earlier tokens."""
    model = build(name)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data *= 5
    return model


def alone(model, ids, mask):
    """Each row's last logits, without its padding and without a cache."""
    return torch.cat([model(row[real == 1][None], use_cache=False).logits[:, -1] for row, real in zip(ids, mask)])


@pytest.mark.parametrize("name", MAMBAS)
def test_a_session_on_mamba_masks_padding_in_every_chunk(name, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_TOKENS", 4)
    model, (ids, mask) = loud(name), left_padded([14, 3, 9])
    close(kvplugins.Session(model).logits(ids, mask), alone(model, ids, mask), 1e-3)


@pytest.mark.parametrize("name", MAMBAS)
@pytest.mark.parametrize("split", ["warm", "chunks"])
def test_generate_on_mamba_continues_a_padded_batch(name, split):
    model, (ids, mask) = loud(name), left_padded([14, 3, 9])
    options = {"prefill_chunk_size": 4}
    if split == "warm":
        options = {"cache": kvplugins.make_cache(model)}
        model(ids[:, :8], attention_mask=mask[:, :8], **options)
    output = generate(model, ids, "auto" if split == "chunks" else None, new=1, mask=mask, **options)
    close(output.logits[:, 0], alone(model, ids, mask), 1e-3)


@pytest.mark.parametrize("name", ["bamba", "zamba", "mamba2"])
def test_a_last_column_with_padding_is_not_fed_alone(name):
    model, ids = loud(name), tokens(10, rows=2)
    mask = torch.ones_like(ids)
    mask[1, -1] = 0
    session = kvplugins.Session(model)
    session.logits(ids, mask)
    ids, mask = torch.cat([ids, tokens(2, rows=2, seed=1)], 1), torch.cat([mask, torch.ones(2, 2).long()], 1)
    positions = {} if name == "mamba2" else {"position_ids": mask.cumsum(1) - 1}
    close(session.logits(ids, mask), model(ids, attention_mask=mask, use_cache=False, **positions).logits[:, -1], 1e-3)


def test_index_streams_see_the_padding_of_direct_forward_calls():
    model, mask = loud("deepseek_v32"), left_padded([14, 11])[1]  # one block holds padding and a real token

    def logits(pad):
        cache = kvplugins.make_cache(model, "kivi(bits=2, residual=2, group_size=4, exact_first=0)")
        ids = tokens(14, rows=2).masked_fill(mask == 0, pad)
        model(ids[:, :13], attention_mask=mask[:, :13], cache=cache)
        return model(ids[:, 13:], attention_mask=mask, cache=cache).logits

    close(logits(0), logits(99))


def test_an_encoder_decoder_continues_from_its_cache():
    model, ids = loud("bart"), tokens(7)
    whole, first = generate(model, ids, new=6), generate(model, ids, "auto", new=3)
    with pytest.raises(kvplugins.KVPluginsError, match="decoder_input_ids"):
        generate(model, ids, cache=first.cache)
    rest = generate(model, ids, new=3, cache=first.cache, decoder_input_ids=first.sequences)
    close(rest.logits, whole.logits[:, 3:], 1e-3)


def test_a_rotation_that_drifts_with_the_length_is_not_reused():
    def model():  # the rotary module remembers the longest length that it has seen
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        return build("llama", max_position_embeddings=12, rope_parameters=rope, initializer_range=0.2)

    session, ids = kvplugins.Session(model()), tokens(24)
    for length, reused in [(8, 0), (12, 8), (16, 0), (24, 0)]:
        close(session.logits(ids[:, :length]), model()(ids[:, :length], use_cache=False).logits[:, -1])
        assert session.reused == reused


def test_padding_does_not_count_towards_the_rotary_switch():
    model, ids = long_rope_model(), tokens(18)
    session, mask = kvplugins.Session(model), (torch.arange(18) >= 4).long()[None]
    for length in (10, 16, 18, 15):
        close(session.logits(ids[:, :length], mask[:, :length]), alone(model, ids[:, :length], mask[:, :length]))


def test_chunks_that_would_change_the_result_are_refused():
    ids, mask = left_padded([14, 9])
    with pytest.raises(kvplugins.KVPluginsError, match="prefill_chunk_size above 1"):
        generate(tiny("bamba"), ids, "auto", mask=mask, prefill_chunk_size=1)
    with pytest.raises(kvplugins.KVPluginsError, match="Raise prefill_chunk_size"):
        generate(long_rope_model(), ids[:1], "auto", prefill_chunk_size=4)
