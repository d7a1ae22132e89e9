"""One row's way through a pool: take the best prefix, compute the rest, and leave what later prompts may want.

A visit may leave up to three entries: the *branch*, where its prompt parts from earlier ones; the prompt; and the
prompt with its reply, which then takes the place of the prompt alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .._architecture import rope_switch_length
from .._session.arguments import Request
from .._session.prefix import Prefix
from .._session.prompt import Prompt
from .._session.served import Served
from .._session.splits import Splits
from .._session.turn import MIN_SHARED_TOKENS, Turn
from ..hf.options import speculates
from .holdings import LONG_TOKENS, Claim, Holdings
from .realm import Maker
from .shelf import Entry
from .spill import Spill
from .tree import key_of, length_of

_NEAREST_CHECKPOINT = 64  # tokens before the end of a prompt; each further checkpoint is 4 times as far
_READ_PER_SAVED = 16  # reading so many tokens from a file takes well under the time of computing one


@contextmanager
def visiting(holdings: Holdings, served: Served, maker: Maker, prompt: Prompt, salt: str | None) -> Iterator["Visit"]:
    """`prompt` is one row without padding. If the call fails, only its own fork is lost."""
    is_long = rope_switch_length(maker.plan.architecture, prompt.mask) is not None
    claim = Claim(maker.realm(salt, is_long), key_of(prompt.tokens))
    try:
        visit = Visit(holdings, served, maker, prompt, claim)
        visit.begin()
        yield visit
    finally:
        holdings.release(claim)


class Visit:
    """Get one from `visiting`, which has begun it. Then call `come_close`, `logits` or `generate`."""

    turn: Turn
    """On the visit's own fork of the best prefix."""

    def __init__(self, holdings: Holdings, served: Served, maker: Maker, prompt: Prompt, claim: Claim) -> None:
        self._holdings = holdings
        self._served = served
        self._maker = maker
        self._prompt = prompt
        self._claim = claim
        self._base: Prefix | None = None
        """The latest kept prefix that the working one continues, with the very same keys and values."""

    def begin(self) -> None:
        """Take the best prefix, and compute up to the last checkpoint that the prompt should leave."""
        last = Splits(self._maker.plan.architecture, self._prompt).last
        entry, _, branch = self._holdings.find(self._claim, last)
        self._resume_from(entry)
        if self._holdings.spill:
            loaded, branch_on_disk = self._load(self._holdings.spill, last)
            branch = max(branch, branch_on_disk)
            if loaded:
                entry = loaded
                self._resume_from(entry)
        if entry and len(entry.prefix) == len(self.prefix):
            self._base = entry.prefix
        if branch >= MIN_SHARED_TOKENS:
            self.turn.checkpoint_at(branch)
            is_kept = entry is not None and entry.is_branch and len(entry.prefix) == len(self.prefix)
            if not is_kept:
                self._keep(is_branch=True)
        self._leave_checkpoints()

    @property
    def prefix(self) -> Prefix:
        return self.turn.prefix

    def come_close(self) -> None:
        """Compute all but the last token, and keep that."""
        self.turn.approach(closely=True)
        self._share_prompt()

    def logits(self) -> Tensor:
        if self._maker.is_scored:
            self.come_close()
            return self.turn.logits()
        self.turn.approach(closely=False)
        logits = self.turn.logits()
        self._keep()
        return logits

    def generate(self, request: Request) -> Any:
        """Under a score, only the prompt is kept: the score's choice would serve no other question."""
        keeps_reply = not (request.branches or self._maker.is_scored)
        # Other threads may be waiting for a prompt with so many new tokens, so it is kept before its reply is done.
        is_awaited = len(self._prompt) - self.prefix.reused >= LONG_TOKENS
        # Usually that happens after generate's first pass. But a checkpoint there would be one too many, and under
        # speculation that pass has drafted tokens too.
        must_share_before = self.prefix.needs_checkpoints or speculates(request.config, request.options)
        after_prompt = None
        if not keeps_reply or (is_awaited and must_share_before):
            self.come_close()
        else:
            self.turn.approach(closely=False)
            if is_awaited:
                after_prompt = self._share_prompt
        output = self.turn.generate(request, self._maker.identity, after_prompt)
        if keeps_reply:
            self._keep()
        return output

    def _resume_from(self, entry: Entry | None) -> None:
        prefix = entry.prefix.fork() if entry else self._maker.empty_prefix()
        self.turn = Turn(self._served, prefix, self._prompt)
        self.turn.resume()

    def _share_prompt(self) -> None:
        self._keep()
        self._holdings.stop_computing(self._claim)

    def _leave_checkpoints(self) -> None:
        """Leave checkpoints at growing distances from the end, for a question that will differ from this one."""
        if not self.turn.splits.can_share:
            return
        last = self.turn.splits.last
        distances = []
        distance = _NEAREST_CHECKPOINT
        while 2 * distance <= last - len(self.prefix):
            distances.append(distance)
            distance *= 4
        for distance in reversed(distances):
            self.turn.checkpoint_at(last - distance)

    def _load(self, spill: Spill, last: int) -> tuple[Entry | None, int]:
        """Read the best file, if it gives enough more than memory did. Also return the `branch` among the files."""
        claim, held = self._claim, self.prefix
        stored, length, branch = spill.match(claim.realm, claim.key, last, is_croppable=not held.needs_checkpoints)
        if stored is None:
            return None, branch
        saved_tokens = length - len(held)
        if saved_tokens < max(MIN_SHARED_TOKENS, length_of(stored.key) // _READ_PER_SAVED):
            return None, branch
        prefix = spill.load(stored, claim.realm, self._served, self._maker)
        if prefix is None:
            return None, 0
        if self._maker.plan.exact:  # then it does not matter who computed the tokens that both have
            prefix.put_away(held)
        entry = Entry(claim.realm, self._maker.identity, prefix)
        self._holdings.put(entry, claim)
        with self._holdings.counting() as stats:
            stats.files_read += 1
        return entry, branch

    def _keep(self, is_branch: bool = False) -> None:
        """Give the pool a fork of the prefix as it is now, unless no later prompt could use that."""
        is_long = self.turn.splits.rope_switch_length is not None
        serves_no_other_length = is_long and self._maker.plan.architecture.rope_drifts
        if not len(self.prefix) or not self.turn.is_reusable or serves_no_other_length:
            return
        if self._served.identify() != self._maker.identity:
            self.turn.is_reusable = False
            return
        kept = self.prefix.fork()
        kept.put_away(self._base)
        self._base = kept
        self._holdings.put(Entry(self._claim.realm, self._maker.identity, kept, is_branch), self._claim)
