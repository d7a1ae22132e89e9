"""`static` under a codec. The oracle is the same codec in the storage that grows, which shares no indexing with it."""

import copy
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch.nn.functional import scaled_dot_product_attention

import kvplugins
from counting import counting, meta_as_cuda
from kvplugins._fixed import coder, ops
from kvplugins_policies import kernels
from kvplugins_policies.kernels import cpu
from kvplugins_policies.kivi import Kivi
from models import build, close, generate, layers_config, left_padded, noise, numbered, tiny, tokens
from test_static import compile_decoding

COARSE = "kivi(bits=2, group_size=2, residual=1, exact_first=1)"
SLIDING = "sliding_attention"
CALIBRATED = "calibrated(residual=3)"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@cache
def calibrated():
    model = build("llama", num_hidden_layers=1)
    kvplugins.calibrate(model, text=tokens(256, seed=9), progress=False)
    return model


def of_layers(name, *kinds, attention=None):
    return build(name, attention, num_hidden_layers=len(kinds), layer_types=list(kinds))


class Graphs(list):
    """A backend that runs each graph as it is once dead code is gone, and keeps the names of its operators."""

    def backend(self):
        def keep(graph, inputs):
            self.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
            return graph.forward

        return aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)


@pytest.mark.parametrize("window", [None, 2, 9, 14])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    counts=st.lists(st.sampled_from([1, 1, 1, 2, 3, 8, 9, 17]), min_size=3, max_size=12),
    size=st.integers(1, 4),
    residual=st.integers(0, 4),
    padding=st.integers(0, 6),
)
def test_it_holds_what_growing_storage_holds(window, counts, size, residual, padding):
    config = layers_config("sliding" if window else "full", window=window)
    spec = f"kivi(bits=2, group_size={size}, residual={residual}, exact_first=2)"
    growing = kvplugins.make_cache(config, spec)
    fixed = kvplugins.make_cache(config, f"{spec}+static(max_length={sum(counts) + 9})")
    real = torch.arange(sum(counts)) >= torch.tensor([[0], [padding]])
    growing.set_attention_mask(real)
    fixed.set_attention_mask(real)
    for new in noise(sum(counts), rows=2).split(counts, 2):
        expected, found = growing.update(new, -new, 0), fixed.update(new, -new, 0)
        seen, length = growing.get_seq_length(), expected[0].shape[2]
        visible = torch.zeros(2, 1, 1, found[0].shape[2], dtype=torch.bool)
        visible[:, 0, 0, :length] = real[:, seen - length : seen]
        attended = scaled_dot_product_attention(new, *found, visible)
        for ours, theirs in zip(found, expected):
            close(ours[:, :, :length].where(visible.mT[:, :, :length], 0), theirs.where(visible.mT[:, :, :length], 0))
            assert not ours[:, :, length:].any()
        close(attended, scaled_dot_product_attention(new, *(x.clone() for x in found), visible), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kinds", "attention"),
    [
        ("gemma2", [SLIDING, "full_attention"], "eager"),  # with a softcap
        ("gpt_oss", [SLIDING], "eager"),  # with learned sinks
        ("lfm2", ["conv", "full_attention"], "sdpa"),
    ],
)
def test_one_graph_decodes_across_sealing_and_the_window_without_unpacking(name, kinds, attention):
    model, graphs, (ids, mask) = of_layers(name, *kinds, attention=attention), Graphs(), left_padded([6, 2])
    expected, exact = generate(model, ids, COARSE, 14, mask).logits, generate(model, ids, None, 14, mask).logits
    assert not torch.allclose(expected, exact, atol=1e-3)
    compile_decoding(model, fullgraph=True, backend=graphs.backend())
    for _ in range(2):  # the second cache needs no graph of its own
        close(generate(model, ids, f"{COARSE}+static", 14, mask).logits, expected, 1e-3)
    (operators,) = graphs
    stays_packed = attention != "eager" or torch.__version__ >= "2.12"
    assert ("kvplugins.attend.default" in operators) == stays_packed
    assert ("kvplugins.decode.default" in operators) != stays_packed


@pytest.mark.slow
def test_inductor():
    model, (ids, mask) = build("mistral", num_hidden_layers=1), left_padded([16, 12])
    growing, fixed = (kvplugins.make_cache(model, COARSE + rest) for rest in ("", "+static(max_length=40)"))
    compiled, whole_mask = torch.compile(model.forward, fullgraph=True), torch.nn.functional.pad(mask, (0, 24))
    for each in (growing, fixed):
        model(ids[:, :5], attention_mask=mask[:, :5], cache=each)
    for end in range(6, 17):
        expected = model(ids[:, end - 1 : end], attention_mask=mask[:, :end], cache=growing).logits
        with torch.inference_mode():
            found = compiled(ids[:, end - 1 : end].clone(), attention_mask=whole_mask, cache=fixed).logits
        close(found, expected, 1e-3)
        assert fixed.get_seq_length() == end


def test_calibrated_in_one_graph():
    model, graphs, (ids, mask) = copy.deepcopy(calibrated()), Graphs(), left_padded([256, 200])
    expected = generate(model, ids, CALIBRATED, 7, mask).logits
    close(generate(model, ids, f"{CALIBRATED}+static", 7, mask).logits, expected, 1e-3)
    compile_decoding(model, fullgraph=True, backend=graphs.backend())
    for _ in range(2):
        close(generate(model, ids, f"{CALIBRATED}+static", 7, mask).logits, expected, 1e-3)
    assert len(graphs) == 1


def test_a_whole_compiled_forward_sees_its_padding():
    model, (ids, mask) = build("mistral", num_hidden_layers=1), left_padded([14, 9])
    growing, fixed = (kvplugins.make_cache(model, COARSE + rest) for rest in ("", "+static(max_length=20)"))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False)
    for start, end in ((0, 12), (12, 13)):
        inputs = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        close(compiled(**inputs, cache=fixed).logits[:, -1], model(**inputs, cache=growing).logits[:, -1], 1e-3)


def test_buffers_that_a_graph_made_in_inference_mode_can_be_read():
    model = of_layers("lfm2", "conv", "full_attention")
    cache = kvplugins.make_cache(model, f"{COARSE}+static(max_length=20)")
    with torch.inference_mode():
        torch.compile(model, fullgraph=True, backend="eager")(tokens(3), cache=cache)
        model(tokens(1), cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [4, 4]


def test_a_graph_that_overflows_raises():
    cache, x = kvplugins.make_cache(layers_config("full"), f"{COARSE}+static(max_length=6)"), noise(5)
    cache.update(x, x, 0)
    step = torch.compile(lambda x: cache.update(x, x, 0), fullgraph=True, backend="aot_eager")
    assert step(x[:, :, :1])[0][:, :, 5].equal(x[:, :, 0])
    with pytest.raises(RuntimeError, match="Raise max_length"):
        step(x[:, :, :1])


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "falcon_h1"])
def test_other_ways_of_generating(name, options):
    ids = tokens(5).repeat(1, 3)
    expected = generate(tiny(name), ids, COARSE, 10, **options).logits
    close(generate(tiny(name), ids, f"{COARSE}+static", 10, **options).logits, expected, 1e-3)


@pytest.mark.parametrize("spec", ["static(max_length=4096)", "kivi(residual=8, group_size=8)+static(max_length=4096)"])
def test_the_kernel_gets_only_the_filled_part(spec, kernel_calls):
    model = tiny("llama")
    cache = kvplugins.make_cache(model, spec)
    model(tokens(200), cache=cache)
    model(tokens(1), cache=cache)
    assert len(kernel_calls) == len(cache.layers) and 201 <= max(kernel_calls) <= 201 + 16


def test_a_codec_that_declines_in_a_graph_gets_plain_attention(monkeypatch):
    model = of_layers("gemma2", SLIDING, attention="eager")
    expected = generate(model, tokens(6), COARSE, 5).logits
    monkeypatch.setattr(Kivi, "attend", lambda self, attention: None)
    monkeypatch.setattr(cpu, "attend", None)
    compile_decoding(model, fullgraph=True, backend="eager")
    close(generate(model, tokens(6), f"{COARSE}+static", 5).logits, expected, 1e-3)


def test_what_an_update_returned_outlasts_later_ones():
    cache = kvplugins.make_cache(layers_config("sliding", window=3), "static", max_length=99)
    returned = [cache.update(numbered([token]), numbered([token]), 0)[0] for token in range(1, 30)]
    assert [x.flatten().tolist() for x in returned[1:4]] == [[1, 2, 0], [1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize("window", [None, 9])
def test_an_edit_encodes_only_the_blocks_that_it_changes(window):
    config = layers_config("sliding" if window else "full", window=window)
    cache, x = kvplugins.make_cache(config, f"{COARSE}+static(max_length=32)"), noise(21)
    cache.update(x, x, 0)
    before = cache.layers[0].values.clone()
    cache.layers[0].values[:, :, -4:] = 3
    after = cache.layers[0].values
    assert after[:, :, :-6].equal(before[:, :, :-6]) and (after[:, :, -4:] == 3).all()


@pytest.mark.parametrize("spec", [COARSE, CALIBRATED])
def test_a_session_file_continues(spec, tmp_path):
    model, ids, spec = calibrated(), tokens(150), f"{spec}+static(max_length=200)"
    session = kvplugins.Session(model, spec)
    close(session.logits(ids[:, :140]), model(ids[:, :140]).logits[:, -1])  # one pass, which reads no block
    session.save(tmp_path / "prefix.kv")
    loaded = kvplugins.Session.load(tmp_path / "prefix.kv", model)
    assert loaded.logits(ids).equal(session.logits(ids))


def test_a_state_that_does_not_fit_is_refused():
    cache, x = kvplugins.make_cache(layers_config("full"), f"{COARSE}+static(max_length=32)"), noise(21)
    cache.update(x, x, 0)
    state = cache.state()
    for name in state:
        with pytest.raises(kvplugins.KVPluginsError, match="does not fit"):
            cache.load_state(state | {name: state[name][..., :0] if state[name].ndim else state[name] + 1})


def test_the_plan_gives_the_bytes():
    model = tiny("gemma3_text")
    cache = kvplugins.make_cache(model, f"{COARSE}+static(max_length=500)")
    model(tokens(3, rows=2), cache=cache)
    assert cache.nbytes == 2 * cache.plan.nbytes(500) and not cache.plan.exact


def test_a_codec_is_not_exported():
    model = build("llama", num_hidden_layers=1)
    cache = kvplugins.make_cache(model, f"{COARSE}+static(max_length=16)")
    model(tokens(5), cache=cache)
    with pytest.raises(kvplugins.KVPluginsError, match="cannot be exported"):
        torch.export.export(model, (tokens(1),), {"cache": cache})


@pytest.mark.parametrize("as_cuda", [False, True])
@pytest.mark.parametrize(
    ("name", "kinds", "codec"), [("lfm2", ["conv", "full_attention"], "auto"), ("gemma3_text", [SLIDING], COARSE)]
)
def test_no_step_waits_for_the_device(name, kinds, codec, as_cuda, monkeypatch):
    """On CUDA a step runs as a graph would, and so gives the device the same work whether it seals or not."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(kernels, "attend", lambda call, packing: None)
    monkeypatch.setattr(kernels, "quantize", lambda x, *_: {"codes": x})
    monkeypatch.setattr(kernels, "dequantize", lambda parts, *_: parts["codes"])
    monkeypatch.setattr(ops, "encode", ops._encode)  # on meta tensors, an operator only makes its result's shape
    monkeypatch.setattr(ops, "attend", ops._attend)
    model, ids, writes = of_layers(name, *kinds).to("meta"), tokens(5).to("meta"), set()
    cache = kvplugins.make_cache(model, f"{codec}+static(max_length=20)")
    monkeypatch.setattr(coder, "_forms", {})  # the stand-in codec's must not outlast this test
    model(ids[:, :1], cache=cache)
    for end in (2, 3, 4):
        with meta_as_cuda() if as_cuda else nullcontext(), counting() as counts:
            model(ids[:, :1], attention_mask=torch.ones_like(ids[:, :end]), cache=cache)
        assert not counts.waits
        writes.add(counts.launches.count("index_copy_"))
    assert cache.get_seq_length() == 4
    assert len(writes) == (1 if as_cuda or codec == "auto" else 2)


def test_after_a_graph_the_next_mask_does_not_read_the_device():
    model = build("mistral", num_hidden_layers=1).to("meta")
    cache, ids = kvplugins.make_cache(model, f"{COARSE}+static(max_length=64)"), tokens(5).to("meta")
    model(ids[:, :1], cache=cache)
    step = torch.compile(model, fullgraph=True, backend="eager")
    for end in (2, 3):
        mask = torch.ones_like(ids[:, :end])
        inputs = model.prepare_inputs_for_generation(ids[:, :end], 1, cache=cache, attention_mask=mask)
        assert step(**inputs).logits.shape[:2] == (1, 1)
    with pytest.raises(RuntimeError, match="meta"):  # so the host really did not know the length
        cache.get_seq_length()


def test_a_chunked_prefill_makes_its_buffers_outside_the_graph():
    model, graphs = build("llama", num_hidden_layers=1), Graphs()
    options = transformers.CompileConfig(backend=graphs.backend(), mode=None, fullgraph=True)
    options._compile_all_devices = True
    found = generate(model, tokens(12), "static", 2, prefill_chunk_size=4, compile_config=options)
    close(found.logits, generate(model, tokens(12), None, 2).logits)
    assert len(graphs) == 2  # a chunk and a step
    assert not any("new_zeros" in name for operators in graphs for name in operators)
