"""The history of a layer under a `Selection`."""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import KVPluginsError, UnfinishedError
from .._format import layer as layer_format
from .._storage.buffer import Home
from .._storage.chain import Chain
from .._storage.choices import Choices
from .._storage.entries import KEYS, Entries, take
from .._storage.history import History, Marks
from .selector import Selector

_SLAB_ELEMENTS = 1 << 22  # so many numbers are summarized at once, which bounds the temporary memory


class SelectingHistory(History):
    """Every token stays, and each block has a summary on the layer's device.

    A row's blocks start at its first real token, so that they do not depend on its padding. Block `i` of a row with
    `p` of padding thus begins at column `p % size + i * size`. It is summarized once it is complete for any `p`.
    """

    def __init__(self, like: Entries, choices: Choices) -> None:
        super().__init__(like, choices)
        assert choices.selection is not None
        self._rule = choices.selection
        self._size = choices.selection.block_tokens
        keys = like[KEYS]
        home = Home(device=keys.device, placement=None, layer_index=choices.layer.index, tokens_per_entry=self._size)
        block = keys.new_ones(*keys.shape[:2], 1, self._size, keys.shape[3])  # its summary shows the shapes
        self._summaries = Chain(self._summarize(block), home)

    def will_select(self, count: int, prompt_end: int) -> bool:
        """Whether the coming update is a decode step that has more tokens than the budget. Others read all."""
        return count == 1 and self.seen >= max(self._rule.budget, prompt_end)

    def selector(self) -> Selector:
        return Selector(self._rule, self._summaries.on_device(), self.padding.before(self.seen, self._summaries.rows))

    def note_appended(self, tokens: Entries, count: int, marks: Marks) -> None:
        super().note_appended(tokens, count, marks)
        try:
            self._catch_up()
        except KVPluginsError as error:
            raise UnfinishedError(*error.args) from error

    @property
    def _complete_blocks(self) -> int:
        return max(self.seen // self._size - 1, 0)

    def _catch_up(self) -> None:
        """Summarize the blocks that have become complete."""
        size = self._size
        done = self._summaries.length
        count = self._complete_blocks - done
        if not count:
            return
        keys = self.snapshot(self.seen - done * size, fetch=False).decoded("keys").detach()
        offsets = torch.tensor(self.padding.before(self.seen, len(keys)), device=self._device).view(-1, 1, 1) % size
        self._summaries.reserve(count)
        step = max(_SLAB_ELEMENTS // (keys[:, :, 0].numel() * size), 1)
        for start in range(0, count, step):
            columns = offsets + torch.arange(start * size, min(start + step, count) * size, device=self._device)
            is_padding = self.padding.ranks(columns + done * size) < 0
            blocks = take(keys, columns).masked_fill_(is_padding.unsqueeze(3), 0).unflatten(2, (-1, size))
            self._summaries.append(self._summarize(blocks))

    def _summarize(self, blocks: Tensor) -> Entries:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            summaries = self._rule.summarize(blocks)
        parts = summaries.values() if isinstance(summaries, dict) else ()
        if not (parts and all(isinstance(x, Tensor) and x.shape[:3] == blocks.shape[:3] for x in parts)):
            raise KVPluginsError(
                f"{type(self._rule).__name__}.summarize must return a dict of tensors that keep the first three axes "
                f"of its input, [batch, heads, blocks] = {tuple(blocks.shape[:3])}."
            )
        return summaries

    def take_back(self, tokens: int, was_recorded: bool) -> None:
        super().take_back(tokens, was_recorded)
        self._summaries.drop(back=self._summaries.length - self._complete_blocks)

    def overwrite(self, tokens: Entries) -> None:
        super().overwrite(tokens)
        self._summaries.drop(back=self._summaries.length)
        self._catch_up()

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._summaries.select(rows.tolist())

    def fork(self) -> "SelectingHistory":
        twin = super().fork()
        twin._summaries = self._summaries.fork()
        return twin

    def record(self) -> layer_format.Record:
        return replace(super().record(), summaries=self._summaries.copy())

    def restore(self, record: layer_format.Record) -> None:
        super().restore(record)
        layer_format.expect_like("summaries", record.summaries, self._summaries.read(), self._complete_blocks)
        self._summaries.append(record.summaries)

    def allocations(self, on_disk: bool) -> list[Tensor]:
        found = super().allocations(on_disk)
        if not on_disk:
            for piece in self._summaries.pieces:
                found += piece.buffer.tensors.values()
        return found
