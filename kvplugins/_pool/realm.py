"""All that two prompts must have in common, beside their tokens, to share a prefix."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._format.session import VERSION
from .._identity.value import Identity
from .._plan import Plan
from .._policy import Score
from .._session.prefix import Prefix
from .._session.served import empty_prefix

NAME_CHARS = 24


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:NAME_CHARS]


def _name(*facts: object) -> str:
    return short_digest(json.dumps(facts).encode())


class Realm(NamedTuple):
    """A maker and a salt. Only prompts of the same realm share anything."""

    name: str
    """The names of its files begin so."""
    setup: str
    """How the model runs, as on which devices. Files do not depend on it."""


@dataclass(frozen=True, eq=False)
class Maker:
    """What makes keys: a model in one state, such as with one adapter, and its plan."""

    identity: Identity
    plan: Plan
    name: str
    """The same in every process, and on every device."""
    family: str
    """The same for all states of the model, so that `clear` finds their files."""

    @classmethod
    def of(cls, identity: Identity, plan: Plan) -> "Maker":
        calibrations = sorted(calibration.digest for calibration in plan.calibrations.values())
        policies = [layer.policy for layer in plan.layers]
        family = _name(identity.config, plan.spec, plan.overrides)
        name = _name(VERSION, repr(replace(identity, setup="")), policies, calibrations)
        return cls(identity, plan, name, family)

    @property
    def is_scored(self) -> bool:
        return any(isinstance(layer.retention, Score) for layer in self.plan.layers)

    def empty_prefix(self) -> Prefix:
        prefix = empty_prefix(self.plan)
        prefix.cache.scores_whole_prompts = True  # so that a prompt can be kept before a score has shaped it
        return prefix

    def realm(self, salt: str | None, is_long: bool) -> Realm:
        """`is_long` says that the model gives these tokens the rotation of a long sequence."""
        return Realm(f"{self.family}-{_name(self.name, salt, is_long)}", self.identity.setup)
