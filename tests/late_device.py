"""A simulated CUDA device, in the CPU's memory, whose asynchronous copies run only when something waits for them.

Their targets hold NaN until then, so a missing wait shows in the result. It also enforces the rules of torch's
`aten/src/ATen/native/cuda/Copy.cu`: a copy is one asynchronous transfer only if both sides are dense, with the same
strides and dtype, and the host's side is pinned.
"""

import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch

from kvplugins._storage import transfer
from kvplugins_policies.offloaded import Offloaded

CPU = torch.device("cpu")


class Event(NamedTuple):
    stream: "Stream"
    position: int

    def synchronize(self):
        self.stream.run_until(self.position)


class Stream:
    def __init__(self, name, machine):
        self.name, self.machine, self.queue, self.done = name, machine, [], 0
        self.has_waited_for = set()

    def record_event(self):
        return Event(self, len(self.queue))

    def wait_stream(self, other):
        self.has_waited_for.add(other)
        self.wait_event(other.record_event())

    def wait_event(self, event):
        if event.stream is not self:
            self.machine.log.append(f"{self.name} waits for {event.stream.name}")
        if event.stream.name == "side":  # computation is not simulated: it runs at once, and needs the data now
            event.synchronize()
        else:
            self.queue.append(event.synchronize)

    def run_until(self, position):
        while self.done < position:
            self.done += 1
            self.queue[self.done - 1]()


class Machine(torch.overrides.TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.log, self.streams, self.blocking_copies = [], [], 0
        self.recorded = []
        """The names of the streams that `record_stream` was given."""
        self._default, self._thread, self._pinned = self.new_stream("compute"), threading.local(), {}
        allocate = Offloaded.allocate

        def pin_or_map(policy, shape, dtype, device):
            return allocate(policy, shape, dtype, device) if policy.on_disk else self.pinned(shape, dtype)

        monkeypatch.setattr(Offloaded, "allocate", pin_or_map)
        monkeypatch.setattr(transfer, "link_between", lambda storage, compute: transfer.StreamLink(compute))
        monkeypatch.setattr(transfer, "_side_streams", transfer._SideStreams())
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: self.new_stream("side"))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.running_on)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: x.untyped_storage().data_ptr() in self._pinned)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: self.recorded.append(stream.name))

    @property
    def current(self):
        return getattr(self._thread, "stream", self._default)

    def new_stream(self, name):
        self.streams.append(Stream(name, self))
        return self.streams[-1]

    @contextmanager
    def running_on(self, stream):
        before, self._thread.stream = self.current, stream
        yield
        self._thread.stream = before

    def pinned(self, shape, dtype):
        x = _spoiled(torch.empty(shape, dtype=dtype))
        self._pinned[x.untyped_storage().data_ptr()] = x
        return x

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Host and device are one here, so only the caller tells which copies cross between them.
        if func in (torch.Tensor.copy_, torch.Tensor.to) and sys._getframe(1).f_globals is vars(transfer):
            assert args[0].is_contiguous()
            if func is torch.Tensor.copy_:
                assert args[1].is_contiguous() and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype)
            if kwargs.get("non_blocking"):
                return self._enqueue(*args)
            self.blocking_copies += 1
        return func(*args, **kwargs)

    def _enqueue(self, target, source):
        stream = self.current
        if stream.name == "side":
            assert source.is_pinned()
            assert stream.has_waited_for, "the computation may still use the memory of a new target"
            stream.has_waited_for.clear()
            self.log.append(f"fetch {len(source)}")
        else:
            assert target.is_pinned()
            self.log.append(f"write {len(source)}")
            source = source.clone()  # later work on this stream cannot overtake the copy
        _spoiled(target.data)
        stream.queue.append(lambda: target.data.copy_(source))
        return target


def _spoiled(x):
    return x.fill_(torch.nan if x.is_floating_point() else 99)
