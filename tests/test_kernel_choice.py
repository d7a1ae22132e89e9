"""Which kernel takes a call, and what the codecs say about that."""

from dataclasses import replace

import pytest
import torch

import kvplugins
from calls import LAYER, exact_call
from kvplugins_policies import kernels
from kvplugins_policies.auto import Exact
from kvplugins_policies.kernels import cpu, gpu
from kvplugins_policies.kivi import Kivi


def test_exact_tokens_take_the_optional_fields_only_where_a_kernel_serves(monkeypatch):
    codec = Exact()
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    assert codec.understands(replace(LAYER, device="cuda")) == codec.understands(LAYER)
    monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    assert set(codec.understands(LAYER)) == {"segments", "starts", "softcap", "sink_logits"}
    assert not codec.understands(replace(LAYER, device="cuda"))
    assert not codec.understands(replace(LAYER, dtype=torch.float64))
    monkeypatch.setenv(kernels.SWITCH, "off")
    assert not codec.understands(LAYER)
    monkeypatch.delenv(kernels.SWITCH)
    monkeypatch.setattr(cpu, "library", lambda: None)
    assert not codec.understands(LAYER)


def llama_call(tokens, queries=1, **fields):
    """4 KiB for each token."""
    x = torch.empty(1, 8, tokens, 128, dtype=torch.bfloat16, device="meta")
    return exact_call(x.new_empty(1, 32, queries, 128), x, x, **fields)


def test_on_a_gpu_torch_keeps_a_short_plain_history_and_long_chunks():
    assert not gpu.is_faster(llama_call(16383))
    assert gpu.is_faster(llama_call(16384))
    assert gpu.is_faster(llama_call(16384, queries=16))
    assert not gpu.is_faster(llama_call(16384, queries=17))


def test_on_a_gpu_segments_are_read_in_place_unless_they_are_small():
    x = llama_call(1000).keys.tail
    segments = [kvplugins.Segment(keys={"tokens": x}, values={"tokens": x}, sealed=False)]
    assert not gpu.is_faster(llama_call(23, segments=segments, length=1023))
    assert gpu.is_faster(llama_call(24, segments=segments, length=1024))


@pytest.mark.parametrize("field", [{"filled": torch.zeros(2)}, {"softcap": 50.0}, {"sink_logits": torch.zeros(1)}])
def test_on_a_gpu_no_history_is_too_short_for_what_torch_cannot_fuse(field):
    assert gpu.is_faster(llama_call(1, **field))


def test_a_gpu_without_triton_warns(monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    monkeypatch.setattr(gpu, "_verdicts", {})
    gpu._warn.cache_clear()
    with pytest.warns(UserWarning, match="Triton is not installed"):
        assert gpu.attend(llama_call(1, softcap=50.0), None) is None


@pytest.mark.parametrize("codec", [Kivi(group_size=1024), Exact()])
def test_the_note_for_cuda_names_the_limits_of_the_triton_kernel(codec, monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    layer = replace(LAYER, device="cuda", key_dim=512, value_dim=512)
    assert codec.remark(layer) is None
    assert "head sizes over 512" in codec.remark(replace(layer, key_dim=513))
    assert "head sizes over 512" in codec.remark(replace(layer, value_dim=513))


@pytest.mark.parametrize(
    ("segments", "rows", "taken"), [(0, 128, True), (0, 129, False), (3, 128, True), (3, 129, False)]
)
def test_the_choice_of_kernel_does_not_depend_on_segments(segments, rows, taken, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_sets", lambda: ("portable", "AVX2"))
    x = torch.zeros(1, 1, 1, 8)
    segment = kvplugins.Segment(keys={"tokens": x}, values={"tokens": x}, sealed=False)
    call = exact_call(x.expand(1, rows, 1, 8), x, x, segments=[segment] * segments, length=segments + 1)
    assert cpu.is_faster(call) == taken


def test_torch_takes_sinks_that_need_a_gradient():
    x = torch.zeros(1, 1, 2, 8)
    call = exact_call(x, x, x, sink_logits=torch.nn.Parameter(torch.zeros(1)))
    assert kernels.attend(call, None) is not None
    with torch.enable_grad():
        assert kernels.attend(call, None) is None


def test_a_build_of_another_version_is_not_loaded():
    with pytest.raises(OSError, match="another version"):
        cpu.load(torch._C.__file__)
