"""One call on a prefix: back to what it shares with the prompt, then on to the end. Sessions and pools both use it.

Say the prefix holds `A B C D`, and the prompt is `A B X Y Z`. `resume` goes back to `A B`. `approach` may feed `X Y`
and take a checkpoint. `logits` or `generate` feeds the rest.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._architecture import rope_switch_length
from .._errors import Unservable
from .._identity.value import Identity
from .._plan import Plan
from ..hf.attach import own_generate
from ..hf.forward import feed
from ..hf.options import speculates
from .arguments import Request
from .matching import common_length
from .prefix import Prefix
from .prompt import PADDING, Prompt
from .served import Served
from .splits import Splits

MIN_SHARED_TOKENS = 4  # fewer do not pay for a forward pass of their own
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")


def check_request(request: Request, plan: Plan) -> None:
    """The one check of `generate`'s arguments that needs the plan. `arguments.py` has the others."""
    if plan.architecture.carrier and speculates(request.config, request.options):
        raise Unservable("speculation", "This model's own state cannot take drafted tokens back. Drop the speculation.")


class Turn:
    """Making one only checks the prompt. Then come `resume`, `approach`, and `logits` or `generate`."""

    def __init__(self, served: Served, prefix: Prefix, prompt: Prompt) -> None:
        self._served = served
        self.prefix = prefix
        self.prompt = prompt
        self._plan = prefix.cache.plan
        self.splits = Splits(self._plan.architecture, prompt)
        prefix.cache.check_attention_mask(prompt.mask)
        prefix.cache.check_room(len(prompt))
        self._rows = torch.arange(len(prompt.ids), device="cpu")
        """The held row that each row of the prompt continues."""
        self.is_reusable = True
        """Whether a later prompt may continue what the prefix now holds."""

    def resume(self) -> int:
        """Go back to the latest point from which the prompt can go on. Return the columns that it had in common."""
        prefix = self.prefix
        prefix.recover()
        held_is_long = self._is_long(prefix.tokens)
        self._rows, common = prefix.match(self.prompt.tokens)
        common = self.splits.at_or_before(common)
        prefix.roll_back(common)
        if not self.splits.can_start_at(len(prefix), held_is_long):
            prefix.roll_back(0)
        prefix.reused = len(prefix)
        return common

    def approach(self, closely: bool, branch: int = 0) -> None:
        """Feed the prompt until one forward pass is left.

        That pass is as short as can be, usually one token, with `closely` or if the prefix needs checkpoints. `branch`
        is where this prompt left the earlier one. The next may leave there too, so it gets a checkpoint.
        """
        prefix = self.prefix
        if self._is_scored_in_parts:
            prefix.select(self._rows)
            self._advance(self.splits.whole_chunks(len(prefix)))
            return
        self._feed_what_rows_share()
        prefix.select(self._rows)
        self.checkpoint_at(branch)
        if closely or prefix.needs_checkpoints:
            self._advance(self.splits.last)
        else:
            self._advance(self.splits.whole_chunks(len(prefix)))

    def checkpoint_at(self, column: int) -> None:
        """Feed up to there and take a checkpoint, if a crop would not lead back and the pass is worth it."""
        column = self.splits.at_or_before(column)
        if self.prefix.needs_checkpoints and column >= len(self.prefix) + MIN_SHARED_TOKENS:
            self._advance(column)

    def logits(self) -> Tensor:
        """Run the final pass, and return the next-token logits, `[batch, vocab]`."""
        is_scored = self._is_scored_in_parts  # the pass may change that
        logits = self._feed(len(self.prompt))[:, -1].clone()
        if is_scored:
            self.prefix.take_checkpoint()
        return logits

    def generate(self, request: Request, made_by: Identity, after_prompt: Callable[[], None] | None = None) -> Any:
        """Have the model's `generate` run the final pass and write the reply, which the prefix then holds too.

        `made_by` is the identity that the model must keep for that to be reusable. `after_prompt` is called when the
        prefix holds just the prompt, if there is such a time.
        """
        prefix, prompt = self.prefix, self.prompt
        options = dict(request.options)
        changes: list[bool] = []
        if any(options.get(name) for name in _CALLBACKS):  # one may change the model, and change it back
            _after_each_step(options, lambda: changes.append(self._served.identify() != made_by))
        if self._is_scored_in_parts:
            after_prompt = prefix.take_checkpoint  # such a prompt has no checkpoint before its last token
        if after_prompt and not request.branches:
            _after_each_step(options, lambda: self._if_at_prompt_end(after_prompt))
        # Branches grow on a copy, and the prefix stays at their common prompt.
        cache = copy.deepcopy(prefix.cache) if request.branches else prefix.cache
        options |= prompt.inputs_for(len(prefix), len(prompt))
        with prefix.doing("feeding"):
            generate = own_generate(self._served.runner(self._plan))
            output = generate(input_ids=prompt.ids, attention_mask=prompt.mask, cache=cache, **options)
            sequences = output if isinstance(output, Tensor) else output.sequences
            if not request.branches:
                reply = sequences[:, len(prompt) : cache.get_seq_length()].cpu()
                prefix.fed(torch.cat([prompt.tokens, reply], 1))
                prefix.take_checkpoint()
        if self._is_long(prefix.tokens) and not self._is_long(prompt.tokens):
            self.is_reusable = False  # the earlier keys may have the short rotation
        if sequences.shape[1] > len(prompt) + 1 and (any(changes) or self._served.identify() != made_by):
            self.is_reusable = False  # the model changed between two steps
        return output

    @property
    def _is_scored_in_parts(self) -> bool:
        """Whether a score would see each pass of the prompt by itself. Then it is split as little as can be."""
        return self.prefix.cache.will_score and not self.prefix.cache.scores_whole_prompts

    def _is_long(self, tokens: Tensor) -> bool:
        """Whether the model gives these tokens the rotation of a long sequence."""
        return rope_switch_length(self._plan.architecture, tokens != PADDING) is not None

    def _if_at_prompt_end(self, action: Callable[[], None]) -> None:
        cache = self.prefix.cache
        if cache.get_seq_length() == len(self.prompt) and not any(layer.record_past for layer in cache.layers):
            self.prefix.fed(self.prompt.tokens)
            action()

    def _feed_what_rows_share(self) -> None:
        """Compute the beginning that all rows have in common on one row, which all of them then continue."""
        tokens = self.prompt.tokens
        if len(tokens) == 1 or not self.splits.can_share:
            return
        shared = self.splits.at_or_before(int(common_length(tokens, tokens[:1]).min()))
        if shared >= len(self.prefix) + MIN_SHARED_TOKENS:
            self.prefix.select(self._rows[:1])
            self._advance(shared, rows=1)
            self._rows = torch.zeros_like(self._rows)

    def _advance(self, end: int, rows: int | None = None) -> None:
        """Feed all rows, or the first so many, towards `end`, and take a checkpoint there."""
        for stop in self.splits.stops(len(self.prefix), end):
            self._feed(stop, rows)
        self.prefix.take_checkpoint()

    def _feed(self, stop: int, rows: int | None = None) -> Tensor:
        prefix, prompt = self.prefix, self.prompt
        ids, mask = prompt.ids[:rows, :stop], prompt.mask[:rows, :stop]
        inputs = prompt.inputs_for(len(prefix), stop, rows)
        new = stop - len(prefix)
        with prefix.doing("feeding"):
            runner = self._served.runner(self._plan)
            logits = feed(runner, prefix.cache, ids, mask, new, prompt_end=len(prompt), inputs=inputs)
            prefix.fed(prompt.tokens[:rows, :stop])
        return logits


def _after_each_step(options: dict[str, Any], action: Callable[[], None]) -> None:
    """Add `action` to `generate`'s options as a stopping criterion. Those run last, just before the next pass."""

    def criterion(ids: Tensor, *args: Any, **others: Any) -> Tensor:
        action()
        return ids.new_zeros(len(ids), dtype=torch.bool)

    options["stopping_criteria"] = [*(options.get("stopping_criteria") or ()), criterion]
