import copy
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvplugins
from kvplugins._storage.engine import Engine
from models import SMALL_KIVI, assert_same_state, generate, layers_config, noise, state_of, tiny, tokens

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and uses posix_fallocate")


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI, "sliding(window=5, sinks=2)"])
@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1"])
def test_offloading_changes_no_logit(name, spec, options):
    model, ids = tiny(name), tokens(4).repeat(1, 4)
    placed = generate(model, ids, f"{spec}+offloaded", **options)
    assert placed.logits.equal(generate(model, ids, spec, **options).logits)
    assert placed.cache.disk_nbytes > 0


def test_host_memory_on_the_cpu_says_that_it_saves_nothing():
    assert "saves nothing" in str(kvplugins.plan(tiny("llama"), "offloaded(to='cpu')"))
    with pytest.warns(UserWarning, match="saves nothing"):
        placed = generate(tiny("llama"), tokens(9), "offloaded(to='cpu')")
    assert placed.logits.equal(generate(tiny("llama"), tokens(9), "auto").logits) and placed.cache.disk_nbytes == 0


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


@linux_only
def test_attention_reads_nameless_files_in_place_and_touches_no_other(tmp_path):
    (tmp_path / "keys").write_text("mine")
    descriptors = len(os.listdir("/proc/self/fd"))
    cache = kvplugins.make_cache(layers_config("full"), "offloaded", directory=tmp_path)
    address = cache.update(noise(500), noise(500), 0)[0].data_ptr()
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in mapped_files(tmp_path)]
    assert any(start <= address < end for start, end in spans)
    assert cache.nbytes == 0 and cache.disk_nbytes >= 2 * noise(500).nbytes
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("keys", "mine")]
    cache.reset()
    assert not mapped_files(tmp_path)


@linux_only
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    cache = generate(tiny("llama"), tokens(5), "offloaded").cache
    assert cache.disk_nbytes and mapped_files(tmp_path / ".cache")


@pytest.mark.thorough
@pytest.mark.slow
def test_nothing_is_left_after_kill_9(tmp_path):
    script = (
        "import os, sys, torch, transformers, kvplugins\n"
        "cache = kvplugins.make_cache(transformers.LlamaConfig(), 'offloaded', directory=sys.argv[1])\n"
        "cache.update(torch.ones(1, 2, 99, 8), torch.ones(1, 2, 99, 8), 0)\n"
        "print(cache.disk_nbytes, flush=True); os.kill(os.getpid(), 9)"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == -signal.SIGKILL and int(run.stdout) > 0 and not list(tmp_path.iterdir())


@linux_only
@pytest.mark.parametrize("files_left", [0, 1, 5])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("spec", ["offloaded", f"{SMALL_KIVI}+offloaded"])
def test_a_full_disk_leaves_every_layer_as_it_was(spec, warm, files_left, monkeypatch):
    model, ids = tiny("falcon_h1"), tokens(90)
    cache, start = kvplugins.make_cache(model, spec), 10 * warm
    if warm:
        model(ids[:, :start], cache=cache)
    before, twin, allocate = state_of(cache), copy.deepcopy(cache), os.posix_fallocate
    budget = iter(range(files_left))

    def fills_up(*args):
        if next(budget, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fills_up)
        with pytest.raises(kvplugins.KVPluginsError, match="No space left.*directory"):
            model(ids[:, start:], cache=cache)
        assert_same_state(cache, before)
        if warm:  # rows and copies share the files, so they need no room
            cache.batch_repeat_interleave(2)
            cache = copy.deepcopy(cache)
            cache.batch_select_indices(torch.tensor([1]))
            assert_same_state(cache, before)
    assert model(ids[:, start:], cache=cache).logits.equal(model(ids[:, start:], cache=twin).logits)


@linux_only
def test_an_unwritable_folder_is_a_clear_error():
    with pytest.raises(kvplugins.KVPluginsError, match="writable folder"):
        generate(tiny("llama"), tokens(5), "offloaded(directory='/proc')")


def test_without_bitsandbytes_only_nf4_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(kvplugins.KVPluginsError, match=r"pip install 'kvplugins\[bnb\]'"):
        kvplugins.plan(tiny("llama"), "nf4")
    assert generate(tiny("llama"), tokens(5), "kivi").logits.isfinite().all()


@pytest.mark.parametrize(("spec", "expected"), [("offloaded", "meta"), ("auto", "cpu")])
def test_an_offloaded_layer_keeps_its_device_when_it_loads_a_state_from_host_memory(spec, expected, monkeypatch):
    model, devices = tiny("llama"), set()
    cache = generate(model, tokens(4), spec).cache
    state = cache.state()
    monkeypatch.setattr(Engine, "device", torch.device("meta"))  # stands for a GPU
    monkeypatch.setattr(
        Engine, "load_state", lambda self, state: devices.update(x.device.type for x in state.values() if x.ndim)
    )
    cache.load_state(state)
    assert devices == {expected}
