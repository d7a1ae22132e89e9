"""What must hold on every supported release of transformers. The oracle is a forward pass without a cache.

A model that is given our cache under the wrong name still runs, on a stock one. So each test also looks at ours.
"""

import copy
import json
import pickle
from contextlib import nullcontext
from importlib.util import module_from_spec

import pytest
import torch
import transformers

import kvplugins
import pictures
from fixtures import DATA, fixed_model, fixed_tokens
from kvplugins.hf import compat
from kvplugins_cli import main
from models import (
    CACHE,
    CONFIGS,
    NEVER,
    RELEASE,
    SMALL_KIVI,
    build,
    close,
    config,
    first_release,
    generate,
    left_padded,
    long_rope_model,
    tiny,
    tokens,
)

PROMPT = torch.cat([tokens(3, seed=1), tokens(4).repeat(1, 3)], 1)  # it repeats, so that prompt lookup drafts
LOOKUP = {"prompt_lookup_num_tokens": 3, "eos_token_id": NEVER}
WINDOW, SINKS = 4, 1
FORCED = f"sliding(window={WINDOW}, sinks={SINKS})"


def uncached(model, ids, steps, prefilled=None):
    """The logits that lead to the last `steps` ids. The tokens after `prefilled` ones see only what `FORCED` holds."""
    mask = None
    if prefilled is not None:
        query, key = torch.arange(ids.shape[1] - 1).unsqueeze(1), torch.arange(ids.shape[1] - 1)
        visible = (key <= query) & ((query < prefilled) | (key < SINKS) | (key > query - WINDOW))
        mask = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)[None, None]
    return model(ids[:, :-1], attention_mask=mask, use_cache=False).logits[:, -steps:]


def check_ours(output):
    """The cache is ours, and has seen all that was fed."""
    assert isinstance(output.cache.plan.spec, str)
    assert output.cache.get_seq_length() == output.sequences.shape[1] - 1


def check_exact(model, output):
    check_ours(output)
    close(output.logits, uncached(model, output.sequences, output.logits.shape[1]))


def check_near(model, output, tolerance):
    """Near, but further than rounding: the codec has had an effect."""
    check_ours(output)
    expected = uncached(model, output.sequences, output.logits.shape[1])
    assert 1e-4 < (output.logits - expected).norm() / expected.norm() < tolerance


def refused_before(release):
    if release <= RELEASE:
        return nullcontext()
    number = "{}.{}".format(*release)
    message = f'needs transformers {number} or later, and this is .*pip install -U "transformers>={number}"'
    return pytest.raises(kvplugins.KVPluginsError, match=message)


def draft_model(name, **defaults):
    model = build(name, seed=1, num_hidden_layers=1)
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0, **defaults)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 4}, LOOKUP],
    ids=["greedy", "samples", "chunks", "lookup"],
)
@pytest.mark.parametrize("spec", ["auto", "static", "offloaded"])
@pytest.mark.parametrize(("name", "attention"), [("llama", "eager"), ("gemma3_text", "sdpa")])
def test_exact_policies_on_an_empty_and_on_a_warm_cache(name, attention, spec, options):
    model = tiny(name, attention)
    check_exact(model, generate(model, PROMPT, spec, new=4, **options))
    cache = kvplugins.make_cache(model, spec.replace("static", "static(max_length=24)"))
    model(PROMPT[:, :6], **{CACHE: cache})
    output = generate(model, PROMPT, cache=cache, new=4, **options)
    assert output.cache is cache
    check_exact(model, output)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma4_text", "llama4_text", "deepseek_v3", "gpt2"])
def test_other_models_with_full_and_sliding_layers(name):
    model = tiny(name, "eager")
    output = generate(model, PROMPT, "auto", new=3)
    stock = generate(model, PROMPT, new=3)  # Gemma 4 is wrong without a cache on 5.5.0
    check_ours(output)
    close(output.logits, stock.logits)
    for planned, layer in zip(output.cache.plan.architecture.layers, stock.cache.layers):
        if planned.parts:
            _, heads, _, key_dim = layer.keys.shape
            assert (planned.heads, planned.key_dim, planned.value_dim) == (heads, key_dim, layer.values.shape[3])
            assert planned.window == getattr(layer, "sliding_window", None)
    assert vars(output.cache).keys() - {"_is_user_defined"} == vars(kvplugins.make_cache(model)).keys()
    session = kvplugins.Session(model)
    session.logits(PROMPT[:, :9])
    close(session.logits(PROMPT), stock.logits[:, 0])


def test_an_encoder_decoder():
    model, (ids, mask) = tiny("t5"), left_padded([9, 5])
    output = generate(model, ids, "auto", 4, mask)
    check_ours(output)
    close(output.logits, generate(model, ids, None, 4, mask, use_cache=False).logits)


@pytest.mark.parametrize("spec", ["auto", "static"])
def test_beams(spec):
    model, (ids, mask) = tiny("gemma3_text"), left_padded([11, 5])
    output = generate(model, ids, spec, 4, mask, num_beams=3)
    check_ours(output)
    close(output.logits, generate(model, ids, None, 4, mask, num_beams=3, use_cache=False).logits)


@pytest.mark.parametrize("chunk", [None, 5])
@pytest.mark.parametrize("spec", ["auto", "static"])
def test_padding(spec, chunk):
    model, lengths = tiny("gemma3_text"), [12, 3]
    ids, mask = left_padded(lengths)
    output = generate(model, ids, spec, 4, mask, prefill_chunk_size=chunk)
    check_ours(output)
    for row, length in enumerate(lengths):
        close(output.logits[row], uncached(model, output.sequences[row : row + 1, -length - 4 :], 4)[0])


@pytest.mark.parametrize("cached", [0, 6])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_a_chunked_prompt_for_the_decoder_of_an_encoder_decoder(name, cached):
    model, source, prompt = tiny(name), tokens(9), tokens(11, seed=1)
    prompt[0, 0] = model.config.decoder_start_token_id
    cache = kvplugins.make_cache(model)
    if cached:
        model(source, decoder_input_ids=prompt[:, :cached], cache=cache)
    output = generate(model, source, new=1, cache=cache, decoder_input_ids=prompt, prefill_chunk_size=4)
    assert cache.get_seq_length() == 11
    close(output.logits[:, 0], model(source, decoder_input_ids=prompt, use_cache=False).logits[:, -1])


def test_speculation_after_embeddings_is_right_or_refused():
    model = tiny("llama")
    embeds = model.get_input_embeddings()(PROMPT)
    for options in (LOOKUP, {"assistant_model": tiny("llama", seed=1)}):
        with pytest.raises(kvplugins.KVPluginsError, match="first drafts after inputs_embeds"):
            generate(model, PROMPT, "auto", inputs_embeds=embeds, **options)
    if RELEASE >= (5, 25):  # with no ids to look in, the first step has no drafts
        output = generate(model, None, "auto", 4, inputs_embeds=embeds, **LOOKUP)
        close(output.logits, uncached(model, torch.cat([PROMPT, output.sequences], 1), 4))


@pytest.mark.skipif(RELEASE >= (5, 23), reason="transformers divides the images among the chunks")
def test_images_in_chunks_name_the_release():
    model = pictures.vision_model("llava")
    with pytest.raises(kvplugins.KVPluginsError, match="images needs transformers 5.23"):
        generate(model, tokens(12), "auto", pixel_values=torch.zeros(1, 3, 8, 8), prefill_chunk_size=4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "spec",
    # With room for nothing but its window and its sinks, a score keeps the same tokens as a forced window.
    [FORCED, f"snapkv(budget={WINDOW - 1 + SINKS}, window={WINDOW - 1}, every=1)"],
)
def test_eviction_under_padding(spec, attention, monkeypatch):
    monkeypatch.setattr(kvplugins.installed_policies()["snapkv"], "sinks", SINKS)
    model, lengths = tiny("llama", attention), [12, 7]
    ids, mask = left_padded(lengths)
    output = generate(model, ids, spec, 4, mask)
    check_ours(output)
    for row, length in enumerate(lengths):
        close(output.logits[row], uncached(model, output.sequences[row : row + 1, -length - 4 :], 4, length)[0])


@pytest.mark.parametrize("score", ["expected_attention", "h2o", "keydiff", "knorm", "tova"])
def test_a_score_evicts_only_beyond_its_budget(score):
    model = tiny("llama")
    check_exact(model, generate(model, tokens(60), f"{score}(budget=64)", new=2))
    check_near(model, generate(model, tokens(60), f"{score}(budget=48)", new=2), 2)


def test_nf4():
    pytest.importorskip("bitsandbytes")
    model = tiny("llama")
    check_near(model, generate(model, tokens(200), "nf4", new=2), 0.5)


def test_a_selection_reads_all_within_its_budget_and_less_beyond():
    model, ids = tiny("llama"), tokens(70)
    check_exact(model, generate(model, ids, "quest(budget=128, whole_layers=0)", new=3))
    check_near(model, generate(model, ids, "quest(budget=32, whole_layers=0)", new=3), 2)


@pytest.mark.parametrize("options", [{}, LOOKUP], ids=["greedy", "lookup"])
@pytest.mark.parametrize("spec", [SMALL_KIVI, f"{SMALL_KIVI}+static"])
def test_a_codec_attends(spec, options, kernel_calls):
    model = tiny("gemma3_text")
    check_near(model, generate(model, PROMPT, spec, new=4, **options), 0.05)
    assert kernel_calls


def test_a_draft_model_makes_the_main_one_take_tokens_back(fed):
    model = tiny("gemma3_text")
    shapes = fed(model)
    output = generate(model, PROMPT, "auto", assistant_model=draft_model("llama"))
    assert sum(length for _, length in shapes) > output.sequences.shape[1]
    check_exact(model, output)
    assert not output.cache.can_crop(6)  # the windows have let go of what they recorded
    with pytest.raises(kvplugins.KVPluginsError, match="takes a negative number"):
        output.cache.crop(3)


def test_a_window_does_not_grow_while_no_draft_is_rejected():
    model, held = tiny("mistral"), []
    cache = kvplugins.make_cache(model)
    with model.register_forward_pre_hook(lambda *_: held.append(cache.can_crop(2))):
        generate(model, torch.arange(4, 24)[None], cache=cache, new=3, **LOOKUP)
    assert len(held) > 1 and not any(held)


def test_a_draft_model_with_a_cache_of_ours():
    model, draft = tiny("gemma3_text"), draft_model("mistral", cache_implementation="plugin:sliding")
    with refused_before((5, 16)):
        check_exact(model, generate(model, PROMPT, "auto", assistant_model=draft))


def test_guidance_gets_a_second_cache():
    model, given = tiny("llama"), []
    options = {"guidance_scale": 2.0, "output_scores": True, "new": 3}
    with model.register_forward_pre_hook(lambda _, args, kwargs: given.append(kwargs[CACHE]), with_kwargs=True):
        output = generate(model, PROMPT, "auto", **options)
    assert len({id(cache) for cache in given}) == 2 and all(cache.plan.spec == "auto" for cache in given)
    close(output.scores, generate(model, PROMPT, use_cache=False, **options).scores)


def test_a_model_that_drops_its_cache_gets_all_tokens_again():
    model = long_rope_model()
    output = generate(model, tokens(10), "auto")
    check_ours(output)
    close(output.logits[:, -3:], uncached(model, output.sequences, 3))


@pytest.mark.parametrize("argument", ["cache", "past_key_values"])
def test_a_cache_of_ours_goes_by_either_name(argument):
    model, ids = tiny("llama"), tokens(9)
    cache, expected = kvplugins.make_cache(model), model(ids, use_cache=False).logits
    model(ids[:, :8], **{argument: cache})
    cache.crop(-3)
    close(model(ids[:, 5:7], **{argument: cache}).logits, expected[:, 5:7])
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        output = model.generate(
            ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True, **{argument: twin}
        )
        assert output.past_key_values is twin and twin.get_seq_length() == 9
        close(output.logits[0], expected[:, -1])
    if CACHE != "cache":  # later releases decide this themselves
        with pytest.raises(kvplugins.KVPluginsError, match="both"):
            model(ids[:, 7:], cache=cache, past_key_values=transformers.DynamicCache())
    assert cache.get_seq_length() == 7


def test_static_steps_compile_to_one_graph():
    model, graphs = build("gemma3_text", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]), []
    settings = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g.forward)
    settings._compile_all_devices = True
    check_exact(model, generate(model, tokens(6), "static", new=5, compile_config=settings))
    assert len(graphs) == 1


def test_static_on_a_model_that_older_releases_cannot_mask():
    model = tiny("llama4_text")
    with refused_before((5, 20)):
        check_exact(model, generate(model, PROMPT, "static", new=2))


def test_flash_attention_is_kept_off_the_empty_slots():
    settings = config("llama")
    settings._attn_implementation = "flash_attention_2"
    inputs = {"inputs_embeds": torch.zeros(1, 3, 64), "attention_mask": None}
    inputs[CACHE] = kvplugins.make_cache(config("llama"), "static(max_length=8)")
    with refused_before((5, 13)):
        assert transformers.masking_utils.create_causal_mask(config=settings, **inputs).shape == (1, 3)


@pytest.mark.parametrize("holder", [kvplugins.Session, kvplugins.Pool])
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}, LOOKUP])
def test_reuse(holder, options):
    model = tiny("gemma3_text")
    held, first = holder(model), PROMPT[:, :6]
    close(held.logits(first), model(first, use_cache=False).logits[:, -1])
    output = held.generate(PROMPT, max_new_tokens=3, return_dict_in_generate=True, output_logits=True, **options)
    assert held.reused == 6
    close(torch.stack(output.logits, 1), uncached(model, output.sequences, len(output.logits)))
    if holder is kvplugins.Session:  # it keeps its cache to itself
        assert output.past_key_values is None


def test_a_released_session_file():
    model = fixed_model("gemma3_text", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    session = kvplugins.Session.load(DATA / "sessions" / "v1-window.safetensors", model)
    ids, _ = fixed_tokens(31)
    close(session.logits(ids), model(ids, use_cache=False).logits[:, -1])
    assert session.reused == 28


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [("deepseek_v3", "5.5.0", "5.15.0"), ("deepseek_v32", "5.25.0", "5.26.0")],
)
def test_a_session_file_is_refused_across_a_change_of_what_the_model_caches(name, same, other, tmp_path, monkeypatch):
    model = tiny(name)
    if tuple(map(int, other.split(".")[:2])) <= RELEASE:
        same, other = other, same
    session = kvplugins.Session(model)
    session.logits(PROMPT)
    for version in (same, other):
        monkeypatch.setattr("kvplugins._format.model.RELEASE", version)
        session.save(tmp_path / version)
    kvplugins.Session.load(tmp_path / same, model)
    with pytest.raises(kvplugins.KVPluginsError, match=f"under transformers {other}"):
        kvplugins.Session.load(tmp_path / other, model)


def test_the_commands(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "text").write_text("The harbour opened at six, and its owner kept a list of every boat.\n" * 3)

    def run(command, *arguments):
        with pytest.raises(SystemExit) as stopped:
            main([command, *map(str, arguments)])
        out, err = capsys.readouterr()
        assert stopped.value.code == 0, out + err
        return out

    assert "kivi+sliding" in run("plan", folder("gemma3_text"), "--policy", "kivi")
    assert "bytes) in memory" in run("generate", folder(), "--prompt", "Hi", "--max-new-tokens", 2)
    assert "No divergence" in run("diff", folder(), "--text", "text", "--steps", 2, "--mode", "batch")
    assert " 0 failed" in run("conformance", "full", "-k", "model.logits", "--model", folder())
    assert "1 passed, 0 failed" in run("conformance", "auto", "-k", "generate.sliding")
    sizes = "--tokens", 40, "--scored", 8, "--passages", 1
    report = run("compare", folder(), "-p", "auto", SMALL_KIVI, "--text", "text", "--no-stock", "--json", *sizes)
    exact, lossy, stock = json.loads(report)["results"]
    assert exact["kl"] < 1e-6 < lossy["kl"] and stock["nbytes"] > 0
    assert stock["perplexity"] == pytest.approx(exact["perplexity"], rel=1e-3)


def test_calibration(tmp_path):
    model = build("llama", num_hidden_layers=1)
    spec = "calibrated(bits=6)"
    file = kvplugins.calibrate(model, policy=spec, text=tokens(1024)[0], output=tmp_path / "file", progress=False)
    check_near(model, generate(model, tokens(250), spec, new=3, cache_config={"calibration": str(file)}), 0.3)


@pytest.mark.parametrize(
    "name", ["jamba", "mamba2", "lfm2", "falcon_h1", "recurrent_gemma", "rwkv", "glm_moe_dsa", "deepseek_v4", "doge"]
)
def test_a_model_that_needs_a_later_release_is_refused_from_its_config(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    with refused_before(first_release(name)):
        assert kvplugins.plan(config(name)).spec == "auto"


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm_moe_dsa"])
def test_such_a_model_is_right_or_refused_before_it_runs(name, fed):
    torch.manual_seed(0)
    model = getattr(transformers, CONFIGS[name]["auto"]).from_config(config(name)).eval()
    shapes = fed(model)
    for call in (
        lambda: check_exact(model, generate(model, PROMPT, "auto", new=3, prefill_chunk_size=5)),
        lambda: close(kvplugins.Session(model).logits(PROMPT), model(PROMPT, use_cache=False).logits[:, -1]),
    ):
        with refused_before((5, 25)):
            call()
    assert bool(shapes) == (RELEASE >= (5, 25))
    assert type(generate(model, PROMPT, new=2).cache) is transformers.DynamicCache


def test_recurrent_layers_take_back_a_whole_draft():
    model = tiny("qwen3_5_text")
    check_exact(model, generate(model, PROMPT, "auto", new=4, assistant_model=draft_model("llama")))


@pytest.mark.parametrize(("version", "is_enough"), [("4.57.6", False), ("5.9.0", False), ("5.25.0.dev0", True)])
def test_releases_are_compared_as_numbers(version, is_enough, monkeypatch):
    monkeypatch.setattr(compat.transformers, "__version__", version)
    refusal = pytest.raises(kvplugins.KVPluginsError, match=f"serve needs transformers 5.25 .* this is {version}")
    with nullcontext() if is_enough else refusal:
        compat.require(compat.SERVE)


def test_the_import_refuses_a_release_before_the_first(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.4.0")
    with pytest.raises(kvplugins.KVPluginsError, match='pip install -U "transformers>=5.5"'):
        compat.__spec__.loader.exec_module(module_from_spec(compat.__spec__))
