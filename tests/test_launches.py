"""What an update asks of an accelerator, whatever kernels there are: no waiting, few launches, and bounded memory."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch

import kvplugins
from counting import counting, meta_as_cuda
from kvplugins._storage import coding, numbering
from kvplugins._storage.numbering import Numbering
from kvplugins._storage.padding import Padding
from kvplugins._storage.scratch import needs_scratch
from kvplugins_policies.calibrated import encoding
from kvplugins_policies.kernels import gpu_encoding
from kvplugins_policies.kivi import Kivi
from launching import LAYER, META, MetaCalibrated, counted_updates


@pytest.fixture(autouse=True)
def torch_path(monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")


def test_counting_tells_launches_from_views_and_allocations():
    x = torch.empty(4, 4, device=META)
    with counting() as counts:
        x.mT[1:].unsqueeze(0).expand(2, -1, -1).float()
        x.new_empty(3)[:0].fill_(1)
        torch.ones(3) + 1
        x.mT.contiguous().add_(1)
    assert (counts.launches, counts.waits, counts.largest) == (["clone", "add_"], [], 64)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: torch.ones(4).to(x.device),
        lambda x: x.copy_(torch.ones(4)),
    ],
)
def test_counting_sees_each_way_to_wait(wait):
    with counting() as counts, suppress(RuntimeError):  # a meta tensor has nothing to give
        wait(torch.empty(4, device=META))
    assert counts.waits


@pytest.mark.parametrize("padding", [0, 20])
@pytest.mark.parametrize("codec", [Kivi(), MetaCalibrated()])
@pytest.mark.parametrize("window", [None, kvplugins.Window(300, sinks=2)])
def test_no_update_waits_and_a_step_that_seals_nothing_only_copies(codec, padding, window, monkeypatch):
    monkeypatch.setattr(numbering, "_MAX_PENDING", 8)
    options = {"rows": 2, "heads": 2, "dim": 4, "padding": padding, "window": window}
    counted_updates(codec, [1], **options)  # the first use copies tables
    counts = counted_updates(codec, [200, 110, *[1] * 14], **options)
    assert [count.waits for count in counts] == [[]] * 16
    steps = sorted(len(count.launches) for count in counts[2:])
    assert steps[-1] > 50  # one of them sealed
    assert window or steps[7] == 2


@dataclass(frozen=True)
class Noting(kvplugins.Codec):
    """Notes how many blocks it is given. Without `scratch`, it is like a kernel that writes its result directly."""

    scratch: bool
    calls: list = field(default_factory=list)

    def encode(self, x, site):
        self.calls.append(x.shape[2])
        return {"x": (x.float() * 2).half() if self.scratch else x.new_empty(x.shape, dtype=torch.uint8)}

    def decode(self, parts, site):
        return parts["x"]


def test_only_a_codec_that_takes_no_temporary_memory_gets_a_prefill_at_once():
    direct, hungry = Noting(scratch=False), Noting(scratch=True)
    for codec in (direct, hungry):
        counted_updates(codec, [8192 + 16])
    assert direct.calls == [1, 1, 1, 1, 512, 512]  # for the shapes, for the measurement, and all
    assert hungry.calls == [1, 1, 1, 1, *[32] * 32]


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (lambda x: x.new_empty(3).view(torch.int16)[1:], False),
        (lambda x: x.new_empty(3).copy_(x.mT[0]), False),
        (lambda x: x.new_empty(3).copy_(x.mT.contiguous()[0]), True),
        (lambda x: [x.new_empty(9), x.new_empty(3)][1], True),
        (lambda x: x.sort().values, True),
        (lambda x: x.to_sparse().to_dense(), True),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scratch_is_any_memory_but_the_allocated_results(function, needs, mode):
    with mode():
        assert needs_scratch(lambda tokens: {"y": function(tokens["x"])}, {"x": torch.ones(3, 3)}) == needs


def test_the_torch_quantizer_takes_no_more_memory_for_a_longer_prefill():
    short, long = (counted_updates(Kivi(), [length])[0].largest for length in (1024, 2048))
    assert short == long == 4 * 2**23


@pytest.mark.parametrize("unusable", [1, 3, 4, 6, 8, 12, 13])
def test_counting_the_unusable_tokens_fills_in_as_marking_them_does(unusable):
    x = torch.arange(1.0, 13).view(1, 1, 12, 1)
    marked = coding.filled_in({"x": x.unflatten(2, (3, 4))}, (torch.arange(12) >= unusable).view(1, 1, 3, 4))["x"]
    assert coding.start_filled_in(x, unusable, 4).equal(marked.flatten(2, 3))
    if unusable == 6:
        assert marked.flatten().tolist() == [0, 0, 0, 0, 7, 7, 7, 8, 9, 10, 11, 12]


@pytest.mark.parametrize("earliest", [1, 3, 5, 6])
def test_pending_position_ids_are_read_as_settled_ones_are(earliest, monkeypatch):
    monkeypatch.setattr(numbering, "_MAX_PENDING", 3)
    ids = torch.tensor([[0, 1, 9, 10, 11, 30, 31, 5], [0, 0, 1, 2, 7, 8, 9, 10]])
    padding = Padding(torch.tensor([[True], [False]]))
    known = Numbering().extended(0, ids[:, :3], padding).settled(padding)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    for seen in range(3, 8):
        known = known.extended(seen, ids[:, seen : seen + 1], padding)
    assert len(known.pending) == 3 and known.can_stay_pending(8) and not known.can_stay_pending(9)
    positions = torch.arange(earliest, 8).view(1, 1, -1)
    for read in (known, known.settled(padding)):
        assert read.of(positions, padding.ranks(positions), earliest)[:, 0].equal(ids[:, earliest:])


def test_without_triton_encoding_says_so_once(monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", "on")
    monkeypatch.setitem(sys.modules, "kvplugins_policies.kernels.triton_quantize", None)
    monkeypatch.setattr(gpu_encoding, "_warned", set())
    monkeypatch.setattr(gpu_encoding, "_preparer", gpu_encoding._preparer.__wrapped__)
    site = kvplugins.Site(role="keys", layer=LAYER, width=8, dtype=torch.float32)
    with meta_as_cuda(), pytest.warns(UserWarning, match="triton is not usable") as warned:
        shapes = [Kivi().encode(torch.empty(1, 1, 1, 32, 8, device=META), site)["codes"].shape for _ in range(2)]
    assert len(warned) == 1 and shapes == [(1, 1, 1, 4, 32)] * 2


def test_a_device_reports_too_many_runs_with_its_next_block_and_once(recwarn):
    overflow = encoding._Overflow(torch.device("cpu"))
    overflow.flag = torch.ones_like(overflow.flag)  # apart from the host's copy, as on a device
    warnings_so_far = []
    for _ in range(4):
        overflow.report()
        warnings_so_far.append(sum("more than 7 gaps" in str(warning.message) for warning in recwarn))
    assert warnings_so_far == [0, 1, 1, 1] and not overflow.flag
