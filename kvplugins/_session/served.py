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
    """`holder` is "session" or "pool", for the errors. Threads may share it."""

    def __init__(self, holder: str, model: Any, spec: str, options: Mapping[str, Any]) -> None:
        if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
            raise KVPluginsError(f"A {holder} needs a loaded model that can generate, not {type(model).__name__}.")
        self._holder = holder
        model = getattr(model, "_orig_mod", model)  # generate goes round torch.compile's wrapper too
        self._given: Any = model
        """With PEFT's wrapper, if it came in one."""
        self._refuse(peft.obstacle(model))
        self.model = peft.without_wrappers(model)
        self.spec = spec
        self.options = {name: copy.copy(x) if isinstance(x, dict) else x for name, x in options.items()}
        self.reading: Reading | None = None
        """The latest. Without one, `identify` reads every weight."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reading": None}  # it watches this process's tensors; a copy reads its own model anew

    def fork(self) -> "Served":
        twin = copy.copy(self)
        twin.reading = self.reading  # which `__getstate__` has left out
        return twin

    def identify(self) -> Identity:
        """The model's identity as it is now."""
        earlier = self.reading  # read once, since another thread may replace it
        reading = earlier.refreshed(self.model) if earlier else Reading(self.model)
        self.reading = reading
        return reading.identity

    def check_state(self) -> None:
        """Raise if the model's present adapters or mode rule out any reuse."""
        self._refuse(peft.obstacle(self._given))
        if survey.drops_the_cache(self.model):
            raise KVPluginsError(
                "In training mode with gradient checkpointing, a model ignores its cache. Call model.eval() first."
            )

    def plan(self) -> Plan:
        """The plan for the model as it is now. Raises for a model whose prefixes cannot be reused."""
        plan = build.plan(self.model, self.spec, **self.options)
        architecture = plan.architecture
        if architecture.encoder_decoder:
            self._refuse("it is an encoder-decoder, where equal decoder tokens do not mean equal content")
        if not (architecture.takes_cache or architecture.carrier):
            self._refuse("it takes no cache, and no adapter knows how to carry its state")
        self._refuse(architecture.session_obstacle)
        return plan

    def adopt_generation_config(self) -> None:
        """Hand the config of PEFT's wrapper to the model, as the wrapper's `generate` does, which we do not call."""
        self.model.generation_config = self._given.generation_config

    def runner(self, plan: Plan) -> Any:
        """What to call: the model, or if that takes no cache, a stand-in that carries its state in ours."""
        return on_our_cache(self.model) if plan.architecture.carrier else self.model

    def probe(self, plan: Plan) -> dict[str, Tensor] | None:
        """For a model with a state of its own, that state after one token. A file's must have the same shapes."""
        if not plan.architecture.carrier:
            return None
        cache = empty_prefix(plan).cache
        one_token = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        feed(self.runner(plan), cache, one_token, None, 1)
        return cache.checkpoint()

    def _refuse(self, obstacle: str | None) -> None:
        if obstacle:
            name = type(self._given).__name__
            raise KVPluginsError(f"A {self._holder} cannot serve {name}: {obstacle}. Call model.generate.")


def empty_prefix(plan: Plan) -> Prefix:
    carrier = plan.architecture.carrier
    cache = carrying_cache(plan, carrier) if carrier else build.build_cache(plan)
    return Prefix(cache)
