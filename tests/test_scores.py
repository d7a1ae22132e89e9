"""The built-in scores against plain loops on an uncached forward, and with the host's other features."""

import copy
import pickle
from functools import cache

import pytest
import torch

import kvplugins
from models import SMALL_KIVI, assert_same_state, close, generate, left_padded, state_of, tiny, tokens
from scoring import Uncached, expected_logits

uncached = cache(Uncached)
METHODS = ["snapkv", "tova", "h2o", "keydiff", "knorm", "expected_attention"]
# Between them, these have every kind of state and budget.
SPECS = [
    "snapkv(keep=0.5, window=4)",
    "snapkv(budget=12, window=4, every=3, per_head='adaptive')",
    "h2o(keep=0.4, per_head='adaptive', per_layer='adaptive')",
    "h2o(budget=12, per_layer='pyramid')",
    "expected_attention(budget=12, future=16, per_layer='adaptive')",
    "keydiff(budget=12)",
]
COARSE_KIVI = "kivi(bits=4, residual=3, group_size=4, exact_first=1)"


def spec_of(method, options):
    return f"{method}({options}{', window=4' * (method == 'snapkv')})"


def distinct(length):
    """Repeats of a token tie under some scores."""
    return torch.randperm(96, generator=torch.Generator().manual_seed(0))[:length] + 4


def stepwise(model, cache, ids, prompt):
    logits = [model(ids[None, :prompt], cache=cache).logits[0]]
    return torch.cat(logits + [model(token.view(1, 1), cache=cache).logits[0] for token in ids[prompt:]])


def held(cache, layer=0):
    """`[batch, heads]`: how many tokens each holds."""
    return (cache.state()[f"{layer}.kv.positions"] >= 0).sum(2)


@pytest.mark.parametrize("per_head", ["uniform", "adaptive"])
@pytest.mark.parametrize("method", METHODS)
def test_keep_gives_the_logits_of_the_definition(method, per_head):
    model, ids = tiny("llama"), distinct(45)
    found = stepwise(model, kvplugins.make_cache(model, spec_of(method, f"keep=0.5, per_head='{per_head}'")), ids, 41)
    close(
        found, expected_logits(uncached("llama"), ids, method, {41: dict.fromkeys(range(4), 20)}, per_head != "uniform")
    )
    assert not found.allclose(uncached("llama")(ids), atol=1e-2)


@pytest.mark.parametrize("per_head", ["uniform", "adaptive"])
@pytest.mark.parametrize("method", METHODS)
def test_a_budget_gives_the_logits_of_the_definition(method, per_head):
    model, ids = tiny("llama"), distinct(33)
    cache = kvplugins.make_cache(model, spec_of(method, f"budget=10, every=5, per_head='{per_head}'"))
    evictions = {seen: dict.fromkeys(range(4), 10) for seen in (21, 26, 31)}
    close(
        stepwise(model, cache, ids, 21),
        expected_logits(uncached("llama"), ids, method, evictions, per_head != "uniform"),
    )
    assert held(cache).sum() == 2 * 12


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "gemma3_text", "lfm2"])
def test_a_score_takes_the_full_attention_layers_and_sees_a_softcap_and_sinks(name):
    changes = {"attn_logit_softcapping": 0.5} if name == "gemma2" else {}
    oracle, ids = Uncached(name, **changes), distinct(34)
    model = copy.deepcopy(oracle.model)
    model.config._attn_implementation = "eager"
    cache = kvplugins.make_cache(model, "h2o(keep=0.4, recent=0.5)")
    full = [item.layer.index for item in cache.plan.layers if item.layer.kind == "full_attention"]
    assert 0 < len(full) < len(cache.plan.layers)
    close(stepwise(model, cache, ids, 30), expected_logits(oracle, ids, "h2o", {30: dict.fromkeys(full, 12)}))


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("keep=0.5, window=4", [96, 65, 35, 4]),  # the first is cut to 100 - 4
        ("keep=0.4, window=1", [78, 53, 27, 2]),
        ("keep=0.4, window=4", [40, 40, 40, 40]),  # the last would be below the window
        ("budget=40, window=2", [78, 53, 27, 2]),
    ],
)
def test_a_pyramid_falls_from_the_first_layer_to_the_last(options, counts):
    cache = generate(tiny("llama"), tokens(100), f"snapkv({options}, per_layer='pyramid')", new=1).cache
    assert [held(cache, layer).tolist() for layer in range(4)] == [[[count] * 2] for count in counts]


def test_adaptive_layers_share_the_total_by_score(install):
    class ByLayer(kvplugins.Score):
        def score(self, view):
            return view.positions + torch.tensor([0.1, 10.2, -100, 5.3])[view.layer.index]

    install(by_layer=ByLayer)
    cache = generate(tiny("llama"), tokens(40), "by_layer(keep=0.25, per_layer='adaptive')", new=1).cache
    # Layer 2 has only its fifth. The other 38 are the scores above 32.
    assert [int(held(cache, layer)[0, 0]) for layer in range(4)] == [7, 18, 2, 13]


@pytest.mark.thorough_if(when=lambda spec, attention, codec: attention == "eager")
@pytest.mark.parametrize("codec", ["", f"+{SMALL_KIVI}"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("spec", SPECS)
def test_a_padded_row_gives_what_it_gives_alone(spec, attention, codec):
    model, lengths = tiny("llama", attention), [30, 21, 3] if attention == "sdpa" else [11, 8]
    ids, mask = left_padded(lengths)
    together = generate(model, ids, spec + codec, 10, mask)
    for row, length in enumerate(lengths):
        alone = generate(model, ids[row : row + 1, -length:], spec + codec, 10)
        close(together.logits[row], alone.logits[0], 0.1 if codec else 1e-4)


@pytest.mark.parametrize("codec", ["", f"+{COARSE_KIVI}"])
@pytest.mark.parametrize("spec", [spec_of(method, "keep=0.5") for method in METHODS] + SPECS[2:3])
def test_keep_waits_for_the_whole_prompt_however_it_is_chunked(spec, codec):
    model, (ids, mask) = tiny("llama"), left_padded([31, 18])
    whole = generate(model, ids, spec + codec, 4, mask)
    chunked = generate(model, ids, spec + codec, 4, mask, prefill_chunk_size=6)
    close(chunked.logits, whole.logits, 0.05 if codec else 1e-4)
    assert held(chunked.cache).equal(held(whole.cache))


@pytest.mark.parametrize("spec", SPECS)
def test_beams_have_the_scores_that_their_tokens_get_alone(spec):
    model, ids = tiny("llama"), tokens(24)
    found = generate(model, ids, spec, 8, num_beams=3, num_return_sequences=3, output_scores=True, length_penalty=0)
    for sequence, score in zip(found.sequences, found.sequences_scores):
        logits = stepwise(model, kvplugins.make_cache(model, spec), sequence[:-1], 24)[23:]
        close(logits.log_softmax(1).gather(1, sequence[24:, None]).sum(), score, 1e-3)


@pytest.mark.thorough_if(when=lambda spec, others: "offloaded" in others)
@pytest.mark.parametrize("others", ["", f"+{COARSE_KIVI}", "+offloaded", f"+{COARSE_KIVI}+offloaded"])
@pytest.mark.parametrize("spec", SPECS)
def test_a_session_gives_what_generate_gives_and_goes_on_from_its_file(spec, others, tmp_path):
    model, (ids, mask) = tiny("llama"), left_padded([26, 19])
    session = kvplugins.Session(model, spec + others)
    first, plain = generate(session, ids, None, 5, mask), generate(model, ids, spec + others, 5, mask)
    assert first.logits.equal(plain.logits)

    session.save(tmp_path / "session")
    ids = torch.cat([first.sequences, tokens(5, rows=2, seed=3)], 1)
    mask = torch.nn.functional.pad(mask, (0, 10), value=1)
    loaded = kvplugins.Session.load(tmp_path / "session", model)
    second = generate(session, ids, None, 5, mask)
    assert generate(loaded, ids, None, 5, mask).logits.equal(second.logits)
    assert loaded.reused == 30
    close(
        second.logits, generate(model, ids, None, 5, mask, cache=plain.cache).logits, 0.3 if "kivi" in others else 1e-4
    )


@pytest.mark.parametrize("spec", SPECS[:2])
def test_a_session_does_not_pass_off_a_prompt_that_another_question_shaped(spec):
    model, document = tiny("llama"), tokens(400)
    session, exact = kvplugins.Session(model, spec), kvplugins.Session(model)
    for seed in (1, 2):
        ids = torch.cat([document, tokens(4, seed=seed)], 1)
        assert generate(session, ids).logits.equal(generate(model, ids, spec).logits)
    exact.logits(ids)
    assert session.reused == 0 and session.nbytes < 0.65 * exact.nbytes


def test_keep_leaves_a_second_turn_whole():
    model = tiny("llama")
    first = generate(model, tokens(30), "tova(keep=0.5)", new=1)
    generate(model, torch.cat([first.sequences, tokens(20)], 1), new=1, cache=first.cache)
    assert held(first.cache).tolist() == [[15 + 21] * 2]


@pytest.mark.parametrize("spec", SPECS)
def test_recorded_tokens_that_are_cropped_leave_no_trace(spec):
    model, ids = tiny("llama"), tokens(40)
    plain, drafted = kvplugins.make_cache(model, spec), kvplugins.make_cache(model, spec)
    drafted.activate_past_recording()
    for start, end in ((0, 24), (24, 26), (26, 31)):
        expected = model(ids[:, start:end], cache=plain).logits
        close(model(torch.cat([ids[:, start:end], tokens(3, seed=5)], 1), cache=drafted).logits[:, :-3], expected)
        drafted.crop(-3)
    torch.testing.assert_close(drafted.state(), plain.state(), atol=1e-4, rtol=1e-4)


def test_drafts_that_come_with_the_prompt_are_not_scored_with_it():
    model, ids = tiny("llama"), tokens(10).repeat(1, 3)
    plain = generate(model, ids, "snapkv(keep=0.5, window=4)", 1).cache
    drafted = generate(model, ids, "snapkv(keep=0.5, window=4)", 6, assistant_model=tiny("llama")).cache
    assert drafted.state()["3.kv.positions"][..., :15].equal(plain.state()["3.kv.positions"])


@pytest.mark.parametrize("spec", [*SPECS, f"{SPECS[1]}+{COARSE_KIVI}"])
def test_copies_and_pickles_go_on_alike_and_a_refused_crop_changes_nothing(spec):
    model = tiny("llama")
    cache = generate(model, tokens(30), spec, 3).cache
    before = state_of(cache)
    with pytest.raises(kvplugins.KVPluginsError, match="Cannot crop"):
        cache.crop(-3)
    twins = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    results = [stepwise(model, twin, tokens(8)[0], 1) for twin in twins]
    assert_same_state(cache, before)
    expected = stepwise(model, cache, tokens(8)[0], 1)
    assert all(result.equal(expected) for result in results)


@pytest.mark.parametrize("options", ["keep=0.1", "budget=64"])
def test_a_prompt_shorter_than_the_window_is_kept_whole(options):
    model, ids = tiny("llama"), tokens(50)
    close(generate(model, ids, f"snapkv({options})").logits, generate(model, ids).logits)


def test_a_crop_works_while_a_budget_is_far_off():
    model, ids = tiny("llama"), distinct(60)
    cropped, fresh = (kvplugins.make_cache(model, "snapkv(budget=30, window=4)") for _ in range(2))
    model(torch.cat([ids[:20], ids[50:58]])[None], cache=cropped)
    cropped.crop(-8)
    close(stepwise(model, cropped, ids[20:], 25), stepwise(model, fresh, ids, 45)[20:])


@pytest.mark.parametrize("codec", ["auto", "kivi(residual=8, group_size=8)"])
@pytest.mark.parametrize("per_head", ["uniform", "adaptive"])
def test_evicted_tokens_are_freed(install, per_head, codec):
    class FirstHead(kvplugins.Score):
        def score(self, view):
            return view.positions - 10_000 * torch.arange(2).view(1, 2, 1)

    install(first_head=FirstHead)
    model, ids = tiny("llama", head_dim=64, max_position_embeddings=2048), tokens(1200)
    cache = generate(model, ids, f"first_head(keep=0.25, per_head='{per_head}')+{codec}", 3, num_beams=2).cache
    cache.batch_select_indices([0])
    assert held(cache).tolist() == [[542, 62] if per_head == "adaptive" else [302, 302]]
    # Spare room and a codec's exact tail count for much at this length. Holes would make it 0.47 and 0.6.
    assert cache.nbytes < (0.32 if codec == "auto" else 0.45) * generate(model, ids, codec, 3).cache.nbytes


@pytest.mark.parametrize("codec", ["auto", COARSE_KIVI])
def test_a_budget_bounds_a_chunked_prefill_and_the_steps_after_it(codec):
    model, widths = tiny("llama"), []
    cache = kvplugins.make_cache(model, f"snapkv(budget=24, window=4, every=4)+{codec}")
    with model.register_forward_hook(lambda *_: widths.append(cache.layers[0].keys.shape[2])):
        generate(model, tokens(100), None, 40, cache=cache, prefill_chunk_size=25)
    assert widths[:4] == [24] * 4 and max(widths) == 27 and min(widths) >= 21


@pytest.mark.parametrize("spec", [SPECS[2], f"{SPECS[1]}+{COARSE_KIVI}"])
def test_uneven_heads_give_the_same_with_and_without_the_kernel(spec, monkeypatch, kernel_calls):
    model, ids = tiny("llama"), tokens(330, rows=2)
    fused = generate(model, ids, spec, 4)
    assert len(kernel_calls) >= 3
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")
    close(generate(model, ids, spec, 4).logits, fused.logits, 0.05 if "kivi" in spec else 1e-4)


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("llama", "tova", "give keep or budget"),
        ("llama", "tova(keep=0.5, budget=8)", "not both"),
        ("llama", "tova(keep=0)", "above 0"),
        ("llama", "tova(keep=100)", "at most 1"),
        ("llama", "tova(budget=0)", "at least 1"),
        ("llama", "tova(budget=8, every=0)", "at least 1"),
        ("llama", "tova(keep=0.5, every=8)", "a budget only"),
        ("llama", "tova(keep=0.5, per_head='pyramid')", "one of"),
        ("llama", "snapkv(budget=63)", "below the window of 64"),
        ("llama", "snapkv(keep=0.5, kernel=4)", "odd"),
        ("llama", "snapkv(keep=0.5, window=0)", "at least 1"),
        ("llama", "h2o(keep=0.5, recent=2)", "a share"),
        ("llama", "expected_attention(budget=3)", "4 sinks"),
        ("llama", "expected_attention(keep=0.5, sinks=-1)", "from 0 up"),
        ("llama", "tova(keep=0.5)+h2o(keep=0.5)", "both set the retention"),
        ("llama", "tova(keep=0.5)+static", "cannot be combined"),
        ("deepseek_v3", "snapkv(keep=0.5)", "needs queries"),
        ("deepseek_v3", "knorm(keep=0.5, per_head='adaptive')", "uneven counts"),
        ("deepseek_v3", "knorm(budget=500)+kivi", "a budget with a codec"),
        ("bloom", "knorm(keep=0.5)", "none can be evicted"),
        ("mamba", "knorm(keep=0.5)", "serves no layer"),
    ],
)
def test_planning_refuses_with_the_reason(name, spec, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.plan(tiny(name), spec)


def test_without_masks_of_the_hosts_a_budget_takes_padding_and_keep_refuses_it():
    model, (ids, mask) = tiny("deepseek_v3"), left_padded([20, 6])
    close(
        generate(model, ids, "keydiff(budget=8)", 8, mask).logits[1],
        generate(model, ids[1:, -6:], "keydiff(budget=8)", 8).logits[0],
    )
    with pytest.raises(kvplugins.KVPluginsError, match="equal length"):
        generate(model, ids, "keydiff(keep=0.5)", 2, mask)


def test_an_update_that_brought_no_queries_is_not_passed_over():
    cache, x = kvplugins.make_cache(tiny("llama"), "tova(budget=4)"), torch.randn(1, 2, 9, 16)
    cache.update(x, x, 0)
    with pytest.raises(kvplugins.KVPluginsError, match="needs queries"):
        cache.update(x, x, 0)
