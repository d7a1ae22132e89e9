import errno
import gc
import os
import shutil
import signal
import stat
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import kvplugins
from kvplugins._format import files
from models import SMALL_KIVI, build, close, generate, tiny, tokens


def fresh(model, ids):
    return model(ids, use_cache=False).logits[:, -1]


def document(number):
    return torch.cat([torch.tensor([[100 + number]]), tokens(39, seed=number)], 1)


def asking(number, seed=50):
    return torch.cat([document(number), tokens(5, seed=seed)], 1)


def stored(folder):
    return sorted(folder.glob("*.safetensors"))


def spilling(folder, model=None, spec="auto", **options):
    return kvplugins.Pool(model or tiny("llama"), spec, max_bytes=0, spill_to=folder, **options)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        *((name, "auto") for name in ("llama", "gemma3_text", "falcon_h1", "deepseek_v4", "rwkv")),
        *(("llama", spec) for spec in (SMALL_KIVI, "h2o(budget=12)", "offloaded")),
    ],
)
def test_a_new_pool_answers_from_the_files_as_the_old_one_would(name, spec, tmp_path):
    model = tiny(name)
    pool = kvplugins.Pool(model, spec, spill_to=tmp_path)
    pool.logits(document(0))
    assert not stored(tmp_path)
    pool.flush()
    expected, restarted = generate(pool, asking(0)), kvplugins.Pool(build(name), spec, spill_to=tmp_path)
    close(generate(restarted, asking(0)).logits, expected.logits)
    assert restarted.reused == pool.reused >= 39 and restarted.stats.files_read == 1


def test_what_is_dropped_goes_to_private_files_and_comes_back(tmp_path):
    model, folder = tiny("llama"), tmp_path / "new" / "spill"
    pool = kvplugins.Pool(model, max_bytes=kvplugins.plan(model).nbytes(40), spill_to=folder)
    for number in range(3):
        pool.logits(document(number))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *stored(folder))] == [0o700, 0o600, 0o600]
    close(pool.logits(asking(0)), fresh(model, asking(0)))
    assert pool.reused == 40


def test_a_file_serves_only_its_own_salt_spec_and_weights(tmp_path):
    spilling(tmp_path).logits(document(0), salt="a")
    for pool, salt, reused in [
        (spilling(tmp_path), "b", 0),
        (spilling(tmp_path), None, 0),
        (spilling(tmp_path, spec=SMALL_KIVI), "a", 0),
        (spilling(tmp_path, build("llama", seed=1)), "a", 0),
        (spilling(tmp_path), "a", 40),
    ]:
        pool.logits(asking(0), salt=salt)
        assert pool.reused == reused


def test_a_longer_prefix_takes_the_place_of_a_shorter_and_clear_removes_only_its_own(tmp_path):
    pool = spilling(tmp_path)
    for ids in (document(0), asking(0), document(0)):
        pool.logits(ids)
    assert len(stored(tmp_path)) == 1 and pool.stats.files_written == 2
    spilling(tmp_path, spec="full").logits(document(0))
    (tmp_path / "notes.safetensors").write_text("mine")
    pool.clear()
    assert len(stored(tmp_path)) == 2
    pool.logits(asking(0))
    assert pool.reused == 0


def test_clear_removes_the_files_of_states_that_the_pool_has_not_seen(tmp_path):
    with torch.autocast("cpu"):
        spilling(tmp_path).logits(document(0))
    assert stored(tmp_path)
    spilling(tmp_path).clear()
    assert not stored(tmp_path)


def test_keys_of_weights_that_changed_unseen_never_reach_a_file(tmp_path):
    model = build("llama")
    pool = spilling(tmp_path, model)
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] = 50
    with pytest.warns(UserWarning, match=r"Call pool\.clear"):
        pool.logits(document(0))
    assert not stored(tmp_path)
    pool.clear()
    pool.logits(document(0))
    close(spilling(tmp_path).logits(asking(0)), fresh(tiny("llama"), asking(0)))
    assert pool.stats.files_written == 1


def test_a_pool_that_is_deleted_writes_its_files_and_frees_its_model(tmp_path):
    pool = kvplugins.Pool(model := build("llama"), spill_to=tmp_path)
    pool.logits(document(0))
    model = weakref.ref(model)
    del pool
    gc.collect()
    assert len(stored(tmp_path)) == 1 and model() is None


def test_two_pools_keep_one_budget_and_remove_the_least_recently_used(tmp_path):
    spilling(tmp_path / "one").logits(document(0))
    budget = int(3.5 * stored(tmp_path / "one")[0].stat().st_size)
    pools = [spilling(tmp_path, max_disk_bytes=budget) for _ in range(2)]
    for step, (number, reused) in enumerate([(0, 0), (1, 0), (2, 0), (0, 39), (3, 0), (0, 39), (2, 39), (1, 0)]):
        pools[step % 2].logits(document(number))
        assert pools[step % 2].reused == reused
        assert sum(path.stat().st_size for path in stored(tmp_path)) <= budget
    pools[0].logits(tokens(250))
    assert len(stored(tmp_path)) == 3  # one that is larger than the budget pushes nothing out


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)


def put_another_salts_in_its_place(path):
    spilling(path.parent / "other").logits(document(0), salt="other")
    shutil.copy(stored(path.parent / "other")[0], path)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_text(""),
        put_another_salts_in_its_place,
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_file_is_a_miss_with_one_warning(damage, restarts, tmp_path):
    pool = spilling(tmp_path)
    for _ in range(2):
        pool.logits(document(0))
    damage(stored(tmp_path)[0])
    pool = spilling(tmp_path) if restarts else pool
    with pytest.warns(UserWarning, match="removed a damaged file"):
        close(pool.logits(asking(0)), fresh(tiny("llama"), asking(0)))
    assert pool.reused == 0
    with warnings.catch_warnings(action="error"):
        pool.logits(asking(0, seed=51))
    assert pool.reused == 40


def test_a_folder_that_is_removed_costs_only_reuse(tmp_path):
    pool = spilling(tmp_path / "spill")
    pool.logits(document(0))
    shutil.rmtree(tmp_path / "spill")
    with warnings.catch_warnings(action="error"):
        for reused in (0, 39):
            pool.logits(document(0))
            assert pool.reused == reused


def test_a_full_disk_costs_only_reuse(tmp_path, monkeypatch):
    def fill_up(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pool = spilling(tmp_path)
    pool.logits(document(0))
    monkeypatch.setattr(files, "save_file", fill_up)
    with pytest.warns(UserWarning, match="No space left on device"):
        close(pool.logits(asking(0)), fresh(tiny("llama"), asking(0)))
    assert pool.reused == 40
    assert [path for path in tmp_path.iterdir() if "lock" not in path.name] == stored(tmp_path) != []


CHILD = """
import os, sys, torch, kvplugins
from kvplugins._format import files
from models import tiny, tokens
pool = kvplugins.Pool(tiny("llama"), spill_to=sys.argv[1])
pool.logits(tokens(40, seed=1))
if not os.fork():  # it is killed in the middle of a file, holding the folder's lock
    pool.logits(tokens(40, seed=2))
    files.save_file = lambda tensors, path, metadata: (open(path, "w").close(), os.kill(os.getpid(), 9))
    pool.flush()
print(os.wait()[1], sum("draft" in name for name in os.listdir(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_exit_writes_the_files_and_a_kill_leaves_nothing_in_the_way(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", CHILD, tmp_path], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [str(int(signal.SIGKILL)), "1"], done.stderr
    assert not list(tmp_path.glob("*draft*"))
    pool = spilling(tmp_path)
    for seed, reused in [(1, 39), (2, 0)]:
        close(pool.logits(tokens(40, seed=seed)), fresh(tiny("llama"), tokens(40, seed=seed)))
        assert pool.reused == reused
