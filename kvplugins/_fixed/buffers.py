"""All the tensors of a fixed-shape layer, and the changes that a step, a crop and an edit make to them."""

import warnings

import torch
from torch import Tensor

from .._storage.entries import KEYS, VALUES, Entries
from .blocks import LABELS, Blocks, Marks
from .coder import Coder
from .counter import Count, Counter
from .memory import assigned, tracked, written, zeros
from .rings import STEP, Rings, Span
from .step import FixedStep


class Buffers:
    def __init__(self, rings: Rings, coder: Coder | None, keys: Tensor, values: Tensor) -> None:
        """Empty, for tokens like these."""
        self.rings = rings
        self.coder = coder
        self.seen = Counter(keys)
        self.tail = {
            KEYS: zeros(keys, (*keys.shape[:2], rings.tail_slots, keys.shape[3])),
            VALUES: zeros(values, (*values.shape[:2], rings.tail_slots, values.shape[3])),
        }
        """The exact tokens. If there are blocks, their labels too."""
        self.blocks: Blocks | None = None
        if coder and rings.block_slots:
            self.tail[LABELS] = zeros(keys, (len(keys), 1, rings.tail_slots), torch.int64)
            self.blocks = Blocks(rings, coder, keys, values)

    @property
    def device(self) -> torch.device:
        return self.tail[KEYS].device

    def tensors(self) -> list[Tensor]:
        found = list(self.tail.values())
        if self.blocks:
            found += [*self.blocks.tensors, *self.blocks.by_row.values()]
        return found

    def span(self, seen: Count, count: int = 0) -> Span:
        """The tokens that are held after `seen`, and `count` new ones."""
        sealed = self.blocks.sealed.get_like(seen) if self.blocks else 0
        return Span(self.rings, self.device, self.rings.window.start(seen), sealed, seen + count)

    def step(self, span: Span, length: int) -> FixedStep:
        """The tokens of `span`, for a model whose mask has `length` columns."""
        keys, values = self.tail[KEYS], self.tail[VALUES]
        if self.blocks is None:
            return FixedStep(span, length, self.coder, keys, values, blocks=[], first=None)
        return FixedStep(span, length, self.coder, keys, values, self.blocks.tensors, self.blocks.first)

    def held(self) -> FixedStep:
        span = self.span(self.seen.get())
        return self.step(span, span.end - span.start)

    def can_append_first(self, count: int) -> bool:
        """Whether so many new tokens leave all the held ones in place, so that attention can read both there."""
        return self.rings.is_flat or count <= STEP

    def seen_for(self, count: int) -> Count:
        """The length for an update to compute with. On CUDA, a step runs as a graph would, and so warms that up."""
        if self.seen.tensor.is_cuda and count <= STEP:
            return self.seen.tensor.clone()
        return self.seen.get()

    def append(self, keys: Tensor, values: Tensor, marks: Marks) -> None:
        new = {KEYS: keys, VALUES: values}
        count = keys.shape[2]
        seen = self.seen_for(count)
        positions = torch.arange(count, device=keys.device) + seen
        if self.blocks is None:
            self.write_tail(new, positions)
        else:
            new[LABELS] = self.blocks.label(new, positions, marks)
            if self.can_append_first(count):
                self.write_tail(new, positions)
                has_sealed = self.blocks.seal(self.tail, None, seen, count)
            else:  # they would overwrite tokens that are due to be sealed
                has_sealed = self.blocks.seal(self.tail, new, seen, count)
                self.write_tail(new, positions)
            if has_sealed and tracked(*self.tail.values()) and not torch.compiler.is_compiling():
                warnings.warn(
                    "A codec has sealed tokens that require gradients, and no gradient passes through a sealed block. "
                    "Use an exact policy such as 'auto' to train, or run under torch.no_grad().",
                    stacklevel=1,
                )
        self.seen.set(self.seen.peek() + count)

    def write_tail(self, tokens: Entries, positions: Tensor) -> None:
        """Put tokens in the slots of their positions. Of more than the tail has slots for, only the latest."""
        slots = self.rings.tail_slots
        if len(positions) > slots:
            tokens = {name: x[:, :, -slots:] for name, x in tokens.items()}
            positions = positions[-slots:]
        places = positions if self.rings.is_flat else positions % slots
        self.tail |= {name: written(self.tail[name], places, x) for name, x in tokens.items()}

    # Outside graphs

    def exact_tokens(self) -> Entries:
        """The held tokens that are not sealed, in order."""
        span = self.span(self.seen.get())
        if self.rings.is_flat:
            return {name: x[:, :, : span.end] for name, x in self.tail.items()}
        slots = torch.arange(max(span.start, span.sealed), span.end, device=self.device) % self.rings.tail_slots
        return {name: x.index_select(2, slots) for name, x in self.tail.items()}

    def clear(self) -> None:
        for name, x in self.tail.items():
            if x.requires_grad:  # a backward pass may still need it
                self.tail[name] = zeros(x, x.shape)
            else:
                x.zero_()
        if self.blocks:
            self.blocks.clear(self.tail)
        self.seen.set(0)

    def go_back(self, length: int) -> None:
        """Keep the first `length` tokens of a layer that has evicted none."""
        span = self.span(self.seen.get())
        sealed = min(span.sealed, length - length % self.rings.block_tokens)
        survivors: Entries = {}
        if self.blocks and length < span.sealed:  # what is left of the block that is cut becomes exact tokens again
            held = self.held()
            survivors[KEYS] = held.decoded("keys")[:, :, sealed:length]
            survivors[VALUES] = held.decoded("values")[:, :, sealed:length]
            survivors[LABELS] = self.blocks.labels_of(torch.arange(sealed, length, device=self.device))
        cropped = torch.arange(max(length, span.sealed), span.end, device=self.device)
        nothing = {name: x.new_zeros((*x.shape[:2], len(cropped), *x.shape[3:])) for name, x in self.tail.items()}
        self.write_tail(nothing, cropped)
        if survivors:
            self.write_tail(survivors, torch.arange(sealed, length, device=self.device))
        if self.blocks:
            self.blocks.go_back(length, sealed, self.tail)
        self.seen.set(length)

    def overwrite(self, keys: Tensor, values: Tensor) -> None:
        """Give the held tokens other numbers."""
        held = self.held()
        new = {KEYS: keys.clone(), VALUES: values.clone()}  # autograd keeps them, and the caller may write to its own
        columns = held.span.columns_of(torch.arange(held.span.start, held.span.end, device=self.device))
        before = {KEYS: held.stored("keys"), VALUES: held.stored("values")}
        after = {name: before[name].index_copy(2, columns, x) for name, x in new.items()}
        if self.blocks:
            self.blocks.overwrite(held.span, before, after)
        tails = {name: x[:, :, self.rings.block_columns :] for name, x in after.items()}
        self.tail |= {name: assigned(self.tail[name], x) for name, x in tails.items()}

    def select(self, rows: Tensor) -> None:
        self.tail = {name: assigned(x, x.index_select(0, rows)) for name, x in self.tail.items()}
        if self.blocks:
            self.blocks.select(rows)
