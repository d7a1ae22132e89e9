"""Offloading, on a simulated accelerator whose copies run as late as they may."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvplugins
from kvplugins._storage import transfer
from late_device import CPU, Machine
from models import SMALL_KIVI, generate, layers_config, noise, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:offloaded")


@pytest.fixture
def machine(monkeypatch):
    with Machine(monkeypatch) as machine:
        yield machine


def stored(machine, length):
    """Pinned room for so many tokens of `noise`."""
    return machine.pinned((length, 1, 2, 16), torch.float32).movedim(0, 2)


def in_a_thread(machine, work):
    """Run `work` in a new thread, which computes on a stream of its own."""

    def run():
        with machine, machine.running_on(machine.new_stream("other")):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def test_a_step_waits_for_its_layer_writes_new_tokens_and_prefetches_the_next(machine):
    cache = kvplugins.make_cache(layers_config("full", "linear", "full"), "offloaded(to='cpu')")
    for index in (0, 2):
        cache.update(noise(20), noise(20), index)
    for index, next_length in ((0, 20), (2, 21)):
        machine.log.clear()
        keys, _ = cache.update(noise(1), noise(1), index)
        prefetch = ["side waits for compute", "side waits for compute", f"fetch {next_length}"]
        assert machine.log == 2 * ["compute waits for side"] + 2 * ["write 1"] + 2 * prefetch
        assert keys.equal(torch.cat([noise(20), noise(1)], 2))
    assert not machine.recorded  # so the memory of a fetched layer can be reused at once


def test_another_thread_fetches_on_its_own_stream_and_sees_all_writes(machine):
    link, host = transfer.StreamLink(CPU), stored(machine, 9)
    link.write(host[:, :, :5], noise(9)[:, :, :5])
    in_a_thread(machine, lambda: link.write(host[:, :, 5:], noise(9)[:, :, 5:]))
    assert in_a_thread(machine, lambda: link.fetch(host)()).equal(noise(9))
    assert link.fetch(host)().equal(noise(9))
    assert [stream.name for stream in machine.streams].count("side") == 2


def test_the_host_waits_only_for_the_writes_of_the_buffer_that_it_reads(machine):
    links, hosts = [transfer.StreamLink(CPU) for _ in range(2)], [stored(machine, 3) for _ in range(2)]
    for link, host in zip(links, hosts):
        link.write(host, noise(3))
    links[0].drain()
    assert hosts[0].equal(noise(3)) and hosts[1].isnan().all()


def test_the_allocator_learns_of_a_prefetch_that_is_dropped_or_used_on_another_stream(machine):
    link, host = transfer.StreamLink(CPU), stored(machine, 3)
    link.fetch(host)
    assert machine.recorded == ["side"]
    in_a_thread(machine, link.fetch(host))
    assert machine.recorded == ["side", "other"]


def test_a_prefetch_from_inference_mode_serves_a_call_with_gradients(machine):
    link, host = transfer.StreamLink(CPU), stored(machine, 3)
    link.write(host, noise(3))
    with torch.inference_mode():
        claim = link.fetch(host)
    with torch.enable_grad():
        query = torch.ones(16, requires_grad=True)
        (claim() * query).sum().backward()
    torch.testing.assert_close(query.grad, noise(3).sum((0, 1, 2)))


def test_a_pool_shares_offloaded_prefixes_among_threads(machine):
    model, ids = tiny("llama"), tokens(90)
    pool = kvplugins.Pool(model, "offloaded(to='cpu')", max_bytes=1 << 24)
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    pool.generate(ids[:, :80], **options)
    found = in_a_thread(
        machine, lambda: pool.generate(ids, output_logits=True, return_dict_in_generate=True, **options)
    )
    torch.testing.assert_close(torch.stack(found.logits, 1), generate(model, ids, new=3).logits, atol=1e-4, rtol=1e-4)
    assert pool.stats.reused_tokens >= 80


@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_files_are_copied_only_while_the_host_waits(machine, spec):
    model, ids = tiny("gemma3_text"), tokens(12)
    placed = generate(model, ids, f"{spec}+offloaded(to='disk')", num_beams=2)
    assert placed.logits.equal(generate(model, ids, spec, num_beams=2).logits)
    assert machine.blocking_copies and not machine.log


@pytest.mark.parametrize(
    ("storage", "compute", "kind"),
    [
        ("cpu", "cuda:1", transfer.StreamLink),
        ("cpu", "mps:0", transfer.Link),
        ("cuda:1", "cuda:0", transfer.Link),
        ("cpu", "cpu", type(None)),
    ],
)
def test_only_host_memory_and_cuda_use_streams(storage, compute, kind):
    assert type(transfer.link_between(torch.device(storage), torch.device(compute))) is kind


@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI, "h2o(budget=9, per_head='adaptive')"])
def test_plain_copies_need_no_stream_and_change_no_logit(spec, monkeypatch):
    """As on MPS. Without a simulated machine, any use of a stream, an event or pinning raises here."""
    monkeypatch.setattr(transfer, "link_between", lambda storage, compute: transfer.Link(compute))
    model, ids = tiny("gemma3_text"), tokens(20)
    placed = generate(model, ids, f"{spec}+offloaded", num_beams=2)
    assert placed.logits.equal(generate(model, ids, spec, num_beams=2).logits)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_late_copies_change_no_logit(machine, spec, options):
    model, ids = tiny("gemma3_text"), tokens(4).repeat(1, 3)
    placed = generate(model, ids, f"{spec}+offloaded(to='cpu')", new=16, **options)
    assert placed.logits.equal(generate(model, ids, spec, new=16, **options).logits)
    assert "compute waits for side" in machine.log and not machine.blocking_copies


@pytest.mark.parametrize(
    "spec", ["quest(budget=8)", f"quest(budget=8)+{SMALL_KIVI}", "h2o(budget=9, per_head='adaptive')"]
)
def test_late_copies_change_no_logit_of_a_score_or_a_selection(machine, spec):
    model, ids = tiny("llama"), tokens(20)
    placed = generate(model, ids, f"{spec}+offloaded(to='cpu')", new=8, num_beams=2)
    assert placed.logits.equal(generate(model, ids, spec, new=8, num_beams=2).logits)


def test_a_selection_fetches_no_whole_layer(machine):
    model = tiny("llama")
    cache = generate(model, tokens(60), "quest(budget=16, whole_layers=0)+offloaded(to='cpu')", new=1).cache
    machine.log.clear()
    for _ in range(6):
        model(tokens(1), cache=cache)
    fetched = [int(entry.split()[1]) for entry in machine.log if entry.startswith("fetch")]
    assert fetched and max(fetched) <= 8  # only the latest keys, to sum up a block


@pytest.mark.parametrize("role", ["keys", "values"])
def test_decoding_a_layer_that_was_not_prefetched_fetches_only_the_role_asked_for(machine, role):
    cache = kvplugins.make_cache(tiny("llama"), "quest(budget=16, whole_layers=0)+offloaded(to='cpu')")
    given = {"keys": noise(23, seed=1), "values": noise(23, seed=2)}
    cache.update(given["keys"][:, :, :22], given["values"][:, :, :22], 0)
    handles = dict(zip(given, cache.update(given["keys"][:, :, 22:], given["values"][:, :, 22:], 0)))
    machine.log.clear()
    assert handles[role].plain().equal(given[role])
    assert [entry for entry in machine.log if entry.startswith("fetch")] == ["fetch 23"]
