"""The model that a session or a pool serves: whether it can be served, what it is now, and how it runs."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._identity.reading import Reading
from .._identity.value import Identity
from .._plan import Plan
from ..hf import build, peft, survey
from ..hf.carried import carrying_cache, on_our_cache
from ..hf.forward import feed
from .prefix import Prefix


class Served:
    """`holder` is what errors call the session or the pool. Threads may share it."""

    def __init__(self, holder: str, model: Any, spec: str, options: Mapping[str, Any]) -> None:
        if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
            raise KVPluginsError(f"A {holder} needs a loaded model that can generate, not {type(model).__name__}.")
        self._holder = holder
        model = getattr(model, "_orig_mod", model)  # generate goes round torch.compile's wrapper too
        self._given: Any = model
        self._refuse(peft.obstacle(model))
        self.model = peft.without_wrappers(model)
        self.spec = spec
        self.options = {name: copy.copy(x) if isinstance(x, dict) else x for name, x in options.items()}
        self.reading: Reading | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reading": None}  # it watches this process's tensors; a copy reads its own model anew

    def fork(self) -> "Served":
        twin = copy.copy(self)
        twin.reading = self.reading
        return twin

    def identify(self) -> Identity:
        earlier = self.reading
        reading = self.reading = earlier.refreshed(self.model) if earlier else Reading(self.model)
        return reading.identity

    def check_state(self) -> None:
        """Raise if the model's present adapters or mode rule out any reuse."""
        self._refuse(peft.obstacle(self._given))
        if survey.drops_the_cache(self.model):
            raise KVPluginsError(
                "In training mode with gradient checkpointing, a model ignores its cache. Call model.eval() first."
            )

    def plan(self) -> Plan:
        """For the model as it is now."""
        plan = build.plan(self.model, self.spec, **self.options)
        architecture = plan.architecture
        if architecture.encoder_decoder:
            self._refuse("it is an encoder-decoder, where equal decoder tokens do not mean equal content")
        if not (architecture.takes_cache or architecture.carrier):
            self._refuse("it takes no cache, and no adapter knows how to carry its state")
        self._refuse(architecture.session_obstacle)
        return plan

    def adopt_generation_config(self) -> None:
        """As the `generate` of PEFT's wrapper does, which we go round."""
        self.model.generation_config = self._given.generation_config

    def runner(self, plan: Plan) -> Any:
        """The model, or a stand-in for one that takes no cache."""
        return on_our_cache(self.model) if plan.architecture.carrier else self.model

    def probe(self, plan: Plan) -> dict[str, Tensor] | None:
        """The state after one token, if the model has its own."""
        if not plan.architecture.carrier:
            return None
        cache = empty_prefix(plan).cache
        feed(self.runner(plan), cache, torch.zeros(1, 1, dtype=torch.long, device=self.model.device), None, 1)
        return cache.checkpoint()

    def _refuse(self, obstacle: str | None) -> None:
        if obstacle:
            name = type(self._given).__name__
            raise KVPluginsError(f"A {self._holder} cannot serve {name}: {obstacle}. Call model.generate.")


def empty_prefix(plan: Plan) -> Prefix:
    carrier = plan.architecture.carrier
    return Prefix(carrying_cache(plan, carrier) if carrier else build.build_cache(plan))
