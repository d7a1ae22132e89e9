"""Offloading to host memory, on a simulated accelerator whose side stream runs as late as it may."""

import pytest
import torch

import kvplugins
from kvplugins._storage import transfer
from models import SMALL_KIVI, generate, layers_config, noise, tiny, tokens

pytestmark = pytest.mark.filterwarnings("ignore:offloaded")


class Stream:
    """Queues its copies. They happen only when waited for, so a missing wait shows as NaN or stale data."""

    def __init__(self, name, machine):
        self.name, self.machine, self.queue, self.done = name, machine, [], 0

    def __enter__(self):
        self.machine.current = self

    def __exit__(self, *_):
        self.machine.current = None

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.machine.log.append(f"{self.name} waits for {event[0].name}")
        event[0].run_until(event[1])

    def synchronize(self):
        self.run_until(len(self.queue))

    def run_until(self, count):
        for target, source in self.queue[self.done : count]:
            target.data[...] = source
        self.done = max(self.done, count)


class Machine(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.log, self.current = [], None
        self.compute, self.side = Stream("compute", self), Stream("side", self)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.current is None or func not in (torch.Tensor.copy_, torch.Tensor.to):
            return func(*args, **(kwargs or {}))
        assert kwargs["non_blocking"] and args[0].movedim(2, 0).is_contiguous()
        if func is torch.Tensor.copy_:
            target, source, verb = *args, "write"
        else:
            target, source, verb = (
                torch.full_like(args[0], torch.nan if args[0].is_floating_point() else 0),
                args[0],
                "fetch",
            )
        self.log.append(f"{verb} {source.shape[2]}")
        self.current.queue.append((target, source))
        return target


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: machine.compute)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Stream", lambda device: machine.side)
        link = transfer.Link(torch.device("cpu"))
    monkeypatch.setattr(transfer, "link_between", lambda storage, compute: link)
    with machine:
        yield machine


def test_a_step_waits_for_its_layer_writes_new_tokens_and_prefetches_the_next(machine):
    cache = kvplugins.make_cache(layers_config("full", "linear", "full"), "offloaded(to='cpu')")
    for index in (0, 2):
        cache.update(noise(20), noise(20), index)
    claim, write = ["compute waits for side"], ["side waits for compute", "write 1"]
    for index, next_length in ((0, 20), (2, 21)):
        machine.log.clear()
        keys, _ = cache.update(noise(1), noise(1), index)
        assert machine.log == 2 * claim + 2 * write + 2 * [f"fetch {next_length}"]
        assert keys.equal(torch.cat([noise(20), noise(1)], 2))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_late_copies_change_no_logit(machine, spec, options):
    model, ids = tiny("gemma3_text"), tokens(4).repeat(1, 3)
    placed = generate(model, ids, f"{spec}+offloaded(to='cpu')", new=16, **options)
    assert placed.logits.equal(generate(model, ids, spec, new=16, **options).logits)
    assert "compute waits for side" in machine.log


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
