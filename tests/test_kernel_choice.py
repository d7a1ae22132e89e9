"""Which kernel takes a call, and what the codecs say about that."""

from dataclasses import replace

import pytest
import torch

import kvplugins
from calls import LAYER, cut, exact_call, random_call
from kvplugins_policies import kernels
from kvplugins_policies.auto import Exact
from kvplugins_policies.kernels import cpu, gpu
from kvplugins_policies.kivi import Kivi


def test_exact_tokens_take_the_optional_fields_only_where_the_c_kernel_serves(monkeypatch):
    codec = Exact()
    assert set(codec.understands(LAYER)) == {"segments", "starts", "softcap", "sink_logits"}
    assert not codec.understands(replace(LAYER, device="cuda"))
    assert not codec.understands(replace(LAYER, dtype=torch.float64))
    monkeypatch.setenv(kernels.SWITCH, "off")
    assert not codec.understands(LAYER)
    monkeypatch.delenv(kernels.SWITCH)
    monkeypatch.setattr(cpu, "library", lambda: None)
    assert not codec.understands(LAYER)


def test_the_triton_kernel_declines_the_optional_fields(monkeypatch):
    monkeypatch.setattr(gpu, "is_trusted", lambda *args: pytest.fail("it went on to the kernel"))
    call, packing = random_call(3, small=True)
    for other in (cut(call, 0), replace(call, softcap=50.0), replace(call, sink_logits=torch.zeros(1))):
        assert gpu.attend(other, packing) is None


def test_the_note_for_cuda_names_the_limits_of_the_triton_kernel(monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    layer = replace(LAYER, device="cuda", key_dim=256, value_dim=256)
    assert Kivi(group_size=128).remark(layer) is None
    assert "groups over 128" in Kivi(group_size=129).remark(layer)
    assert "head sizes over 256" in Kivi().remark(replace(layer, key_dim=257))
    assert "head sizes over 256" in Kivi().remark(replace(layer, value_dim=257))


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
