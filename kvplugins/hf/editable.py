"""The base classes of a layer that give its tensors the names that stock layers have: to read, write to or assign.

Where the storage itself cannot be handed out, the caller gets a *draft*: a copy that reports each write, which we then
make in the part (see `_editing/`). A *role* is "keys" or "values". Both are `[batch, heads, tokens, dim]`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._architecture import PartName
from .._editing.assign import assign
from .._editing.watched import Draft
from .._errors import KVPluginsError
from .._parts import KVPart
from .._plan import LayerPlan
from .._policy import Retention
from .._storage.engine import Engine
from .status import Status

_ROLES = ("keys", "values")
_MAX_STATE_SLOTS = 16


class EditableTokens:
    """`keys` and `values`."""

    def __init__(self, plan: LayerPlan, parts: dict[PartName, Any], status: Status) -> None:
        self.plan, self.parts, self.status = plan, parts, status
        self.drafts: WeakValueDictionary[object, Draft] | None = None
        """Those handed out since the layer last changed, by role or by state slot. None if there are none."""
        self._assigned: dict[str, Tensor | None] = {}
        """By role: new keys that wait for values of the same extent, or the reverse."""
        self._recording = False

    @property
    def kv(self) -> KVPart | None:
        return self.parts.get("kv")

    @property
    def keys(self) -> Tensor | None:
        return self._get("keys")

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._set("keys", keys)

    @property
    def values(self) -> Tensor | None:
        return self._get("values")

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._set("values", values)

    def forget_drafts(self) -> None:
        """The layer is about to change, so writes to what was handed out no longer concern it."""
        if self.drafts is not None:
            for draft in self.drafts.values():
                draft.on_write = None
            self.drafts = None

    def _forget_draft(self, name: object) -> None:
        """The same for one tensor, which is being replaced."""
        if self.drafts is None:
            return
        draft = self.drafts.pop(name, None)
        if draft is not None:
            draft.on_write = None

    def keep_drafts_that_fit(self, cropped: int) -> None:
        """After a crop. A write to an earlier draft still counts if it is clear what it means, or else is refused."""
        kv, drafts = self.kv, self.drafts
        if drafts is None:
            return
        # Under a score, even a crop of 0 may let a waiting eviction happen.
        if not cropped and not isinstance(self.plan.retention, Retention):
            return
        holds_every_token = kv is not None and kv.held == kv.seen
        for name, draft in list(drafts.items()):
            if holds_every_token and name in _ROLES:  # the draft begins with just the tokens that remain
                continue
            draft.on_write = _refuse_after_crop
            drafts[object()] = drafts.pop(name)  # the next read makes a new one, and `forget_drafts` still finds this

    def _watched(self, name: object, read: Callable[[], Tensor | None], write: Callable[[Tensor], None]) -> Any:
        """The draft of this name. A new one copies what `read` gives, and calls `write` when it is written to."""
        if self.drafts is None:
            self.drafts = WeakValueDictionary()
        draft = self.drafts.get(name)
        if draft is None:
            stored = read()
            if stored is None:
                return None
            draft = self.drafts[name] = Draft(stored, write)
        return draft.handed_out()

    def _stored(self, role: str) -> Tensor | None:
        held = self.kv.read() if self.kv else None
        if held is None:
            return None
        keys, values = held
        return keys if role == "keys" else values

    def _get(self, role: str) -> Tensor | None:
        self.status.only_appended = False  # the caller may write to it
        if role in self._assigned:
            return self._assigned[role]
        if torch.compiler.is_compiling() or (isinstance(self.kv, Engine) and self.kv.lends_its_storage):
            return self._stored(role)
        watched = self._watched(role, partial(self._stored, role), partial(self._write_draft, role))
        return None if watched is None else self._without_cropped(watched)

    def _without_cropped(self, draft: Tensor) -> Tensor:
        assert self.kv is not None
        return draft if draft.shape[2] <= self.kv.held else draft[:, :, : self.kv.held]

    def _write_draft(self, role: str, draft: Tensor) -> None:
        self._write(role, self._without_cropped(draft))

    def _set(self, role: str, x: Tensor | None) -> None:
        if self.kv is None:
            raise KVPluginsError(f"Layer {self.plan.layer.index} is {self.plan.layer.kind}, and has no {role}.")
        is_valid_tensor = isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()
        if x is not None and not is_valid_tensor:
            raise KVPluginsError(f"layer.{role} must be None or a floating-point tensor, [batch, heads, tokens, dim].")
        self._forget_draft(role)
        self._write(role, x)

    def _write(self, role: str, x: Tensor | None) -> None:
        """Store it if the other role has the same extent. Otherwise it waits until that is assigned too."""
        assert self.kv is not None
        self.status.only_appended = False
        assigned = self._assigned | {role: x}
        keys = assigned["keys"] if "keys" in assigned else self._stored("keys")
        values = assigned["values"] if "values" in assigned else self._stored("values")
        if _extent(keys) != _extent(values):
            self._set_assigned(assigned)
            return
        self._set_assigned({})
        if not isinstance(self.kv, Engine) and self.kv.held < self.kv.seen:
            self._refuse_while_recording()
        with self.status.changing():
            if keys is None or values is None:
                self.kv.crop(self.kv.seen)
            else:
                # A stock layer holds what it is given, graph and all, even if it is given it under no_grad.
                with torch.set_grad_enabled(keys.requires_grad or values.requires_grad):
                    assign(self.kv, (keys, values))
                self.status.rows = len(keys)

    def _refuse_while_recording(self) -> None:
        if self._recording:
            raise KVPluginsError(
                "This layer is recording its past, which an edit would not reach, so a crop would undo the edit. "
                "Call cache.stop_recording() first."
            )

    def _set_assigned(self, assigned: dict[str, Tensor | None]) -> None:
        if assigned and not self._assigned:
            self.status.half_assigned += 1
        elif self._assigned and not assigned:
            self.status.half_assigned -= 1
        self._assigned = assigned


class EditableState(EditableTokens):
    """`conv_states` and `recurrent_states`. A layer can have several of each, in numbered *slots*."""

    @property
    def conv_states(self) -> dict[int, Tensor | None]:
        return self._slots("conv")

    @property
    def recurrent_states(self) -> dict[int, Tensor | None]:
        return self._slots("recurrent")

    def _slots(self, kind: str) -> dict[int, Tensor | None]:
        """The drafts of one kind of state, "conv" or "recurrent"."""
        part = self.parts["state"]
        read = part.conv if kind == "conv" else part.recurrent
        used = [at for at in range(_MAX_STATE_SLOTS) if part.conv(at) is not None or part.recurrent(at) is not None]
        if not used:  # an empty layer shows one slot, which holds None
            used = [0]

        def write(slot: int, x: Tensor) -> None:
            held = read(slot)
            if held is None or not isinstance(x, Tensor) or held.shape != x.shape:
                raise KVPluginsError(f"{kind}_states[{slot}] can only become a tensor of the shape that it has.")
            self._refuse_while_recording()
            held.copy_(x)

        def replace(slot: int, x: Tensor) -> Tensor:
            write(slot, x)
            self._forget_draft((kind, slot))
            return watched(slot)

        def watched(slot: int) -> Any:
            return self._watched((kind, slot), partial(read, slot), partial(write, slot))

        return _Slots({slot: watched(slot) for slot in used}, replace)


def _refuse_after_crop(draft: Tensor) -> None:
    raise KVPluginsError("This tensor was read before the layer was cropped. Read it again, and write to that.")


def _extent(x: Tensor | None) -> object:
    """What keys and values must have in common: batch, heads, tokens and device."""
    return None if x is None else (x.shape[:3], x.device)


class _Slots(dict[int, Tensor | None]):
    """State by slot, where an assignment reaches the layer."""

    def __init__(self, states: dict[int, Tensor | None], replace: Callable[[int, Any], Tensor]) -> None:
        super().__init__(states)
        self._replace = replace

    def __setitem__(self, slot: int, state: Tensor | None) -> None:
        super().__setitem__(slot, self._replace(slot, state))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for slot, state in dict(*args, **kwargs).items():
            self[slot] = state

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
