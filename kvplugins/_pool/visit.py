"""One row's way through a pool: take the best prefix, compute the rest, and leave what later prompts may want."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .._architecture import long_from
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
from .tree import key_of, length_of

_FIRST_RUNG = 64  # tokens before the end of a prompt; each further checkpoint is 4 times as far
_READ_PER_SAVED = 16  # reading so many tokens from a file takes well under the time of computing one


@contextmanager
def visiting(holdings: Holdings, served: Served, maker: Maker, prompt: Prompt, salt: str | None) -> Iterator["Visit"]:
    """`prompt` is one row without padding. If the call fails, only its own fork is lost."""
    is_long = long_from(maker.plan.architecture, prompt.mask) is not None
    claim = Claim(maker.realm(salt, is_long), key_of(prompt.tokens))
    try:
        yield Visit(holdings, served, maker, prompt, claim)
    finally:
        holdings.release(claim)


class Visit:
    """Making one takes the best prefix, and computes up to the last checkpoint that the prompt should leave."""

    def __init__(self, holdings: Holdings, served: Served, maker: Maker, prompt: Prompt, claim: Claim) -> None:
        self._holdings, self._served, self._maker, self._claim = holdings, served, maker, claim
        self._base: Prefix | None = None
        """The latest kept prefix that the working one continues, number for number."""
        last = Splits(maker.plan.architecture, prompt).last
        entry, _, branch = holdings.find(claim, last)
        self.turn = Turn(served, entry.prefix.fork() if entry else maker.empty_prefix(), prompt)
        self.turn.resume()
        if holdings.spill:
            loaded, branch_on_disk = self._load(last)
            branch = max(branch, branch_on_disk)
            if loaded:
                entry, self.turn = loaded, Turn(served, loaded.prefix.fork(), prompt)
                self.turn.resume()
        if entry and len(entry.prefix) == len(self.prefix):
            self._base = entry.prefix
        if branch >= MIN_SHARED_TOKENS:
            self.turn.checkpoint_at(branch)
            if not (entry and entry.is_branch and len(entry.prefix) == len(self.prefix)):
                self._keep(is_branch=True)
        self._climb()

    @property
    def prefix(self) -> Prefix:
        return self.turn.prefix

    def come_close(self) -> None:
        """Compute all but the last token, and keep that."""
        self.turn.approach(closely=True)
        self._keep()
        self._holdings.stop_computing(self._claim)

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
        is_long = len(self.turn.prompt) - self.prefix.reused >= LONG_TOKENS
        keeps_reply = not (request.branches or self._maker.is_scored)
        # Once generate has the prompt, a checkpoint would be one too many, and drafts would come with it.
        shares_early = self.prefix.needs_checkpoints or speculates(request.config, request.options)
        if not keeps_reply or (is_long and shares_early):
            self.come_close()
            after_prompt = None
        else:
            self.turn.approach(closely=False)
            after_prompt = self._share_prompt if is_long else None
        output = self.turn.generate(request, self._maker.identity, after_prompt)
        if keeps_reply:
            self._keep()
        return output

    def _share_prompt(self) -> None:
        self._keep()
        self._holdings.stop_computing(self._claim)

    def _climb(self) -> None:
        """Leave checkpoints at growing distances from the end, for a question that will differ from this one."""
        if not self.turn.splits.can_share:
            return
        last, distances, distance = self.turn.splits.last, [], _FIRST_RUNG
        while 2 * distance <= last - len(self.prefix):
            distances.append(distance)
            distance *= 4
        for distance in reversed(distances):
            self.turn.checkpoint_at(last - distance)

    def _load(self, last: int) -> tuple[Entry | None, int]:
        """A file that gives enough more than memory did, if there is one; and where the prompt leaves the files."""
        spill, claim, held = self._holdings.spill, self._claim, self.prefix
        assert spill is not None
        stored, length, branch = spill.match(claim.realm, claim.key, last, not held.needs_checkpoints)
        if stored is None or length - len(held) < max(MIN_SHARED_TOKENS, length_of(stored.key) // _READ_PER_SAVED):
            return None, branch
        if (prefix := spill.load(stored, claim.realm, self._served, self._maker)) is None:
            return None, 0
        if self._maker.plan.exact:  # then it does not matter who computed the tokens that both have
            prefix.put_away(held)
        entry = Entry(claim.realm, self._maker.identity, prefix)
        self._holdings.put(entry, claim)
        with self._holdings.counting() as stats:
            stats.files_read += 1
        return entry, branch

    def _keep(self, is_branch: bool = False) -> None:
        serves_no_other_length = self.turn.splits.long_from and self._maker.plan.architecture.rope_drifts
        if not len(self.prefix) or not self.turn.is_reusable or serves_no_other_length:
            return
        if self._served.identify() != self._maker.identity:
            self.turn.is_reusable = False
            return
        kept = self.prefix.fork()
        kept.put_away(self._base)
        self._base = kept
        self._holdings.put(Entry(self._claim.realm, self._maker.identity, kept, is_branch), self._claim)
