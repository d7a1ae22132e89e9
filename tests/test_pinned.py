"""The host memory of `offloaded` on accelerators, with a stand-in for CUDA's runtime."""

import mmap
import os
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from calls import LAYER
from kvplugins._parts import storage_bytes
from kvplugins_policies import _pinned
from kvplugins_policies.offloaded import Offloaded

GPU = torch.device("cuda:1")
LARGE = (1, 2, 2049, 128)  # just over 1 MiB in 16 bits


class Runtime:
    """Holds its caller to the rules of `cudaHostRegister`. `taken` is all the pinned bytes, by address."""

    def __init__(self):
        self.taken, self.device, self.is_copying, self.error, self.last_error = {}, None, False, 0, 0

    @contextmanager
    def on(self, device):
        self.device = device
        yield
        self.device = None

    def cudaHostRegister(self, address, size, flags):
        assert self.device == GPU and flags == 1 and address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
        assert all(address + size <= start or start + length <= address for start, length in self.taken.items())
        self.last_error = self.error
        if not self.error:
            self.taken[address] = size
        return self.error

    def cudaHostUnregister(self, address):
        assert self.device == GPU and not self.is_copying
        del self.taken[address]
        return 0

    def synchronize(self, device):
        self.is_copying = self.is_copying and device != GPU

    def launch(self, *args, device):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")


@pytest.fixture
def runtime(monkeypatch):
    runtime, empty = Runtime(), torch.empty

    def rounding_empty(*args, pin_memory=False, **kwargs):
        x = empty(*args, **kwargs)
        if pin_memory:  # as in ATen/core/CachingHostAllocator.h
            runtime.taken[x.data_ptr()] = next(1 << power for power in range(64) if 1 << power >= x.nbytes)
        return x

    monkeypatch.setattr(torch, "empty", rounding_empty)
    monkeypatch.setattr(torch, "ones", runtime.launch)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda error: None)
    monkeypatch.setattr(torch.cuda, "device", runtime.on)
    monkeypatch.setattr(torch.cuda, "synchronize", runtime.synchronize)
    return runtime


def allocate(shape, device=GPU):
    return Offloaded(to="cpu").allocate(shape, torch.bfloat16, device)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 2, 33, 16), LARGE])
def test_the_bytes_that_are_counted_are_those_that_are_pinned(runtime, shape):
    x = allocate(shape)
    assert x.shape == shape and x.is_contiguous()
    assert runtime.taken == {x.data_ptr(): storage_bytes([x])}


def test_a_large_block_wastes_less_than_a_page(runtime):
    x = allocate(LARGE)
    assert _pinned.LARGE_BYTES < x.nbytes <= sum(runtime.taken.values()) < x.nbytes + mmap.PAGESIZE


def test_a_large_block_is_released_after_its_last_view_and_its_last_copy(runtime):
    view = allocate(LARGE).data[:, :, 5:]
    assert runtime.taken
    runtime.is_copying = True
    del view
    assert not runtime.taken


def test_a_forked_process_leaves_cuda_alone(runtime, monkeypatch):
    x = allocate(LARGE)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    del x
    assert runtime.taken


def test_a_refusal_to_register_warns_and_leaves_no_error_for_the_model(runtime):
    runtime.error = 801
    with pytest.warns(UserWarning, match="error 801.*twice as much"):
        x = allocate(LARGE)
    assert runtime.taken == {x.data_ptr(): 2 << 20} and storage_bytes([x]) == 2 << 20 and not runtime.last_error


def test_mps_gets_files_by_default_and_no_pinned_memory(runtime):
    layer = replace(LAYER, device="mps")
    assert Offloaded().for_layer(layer).on_disk and not Offloaded().for_layer(replace(LAYER, device="cuda")).on_disk
    assert "saves nothing" in Offloaded(to="cpu").remark(layer)
    with pytest.warns(UserWarning, match="saves nothing"):
        assert allocate(LARGE, torch.device("mps")).is_cpu
    assert not runtime.taken
