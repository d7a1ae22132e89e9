"""The key/value part with fixed shapes and addresses. Keys and values are `[batch, heads, tokens, dim]`.

`FixedKV` is public, so the methods that only the host calls are private: `_peek`, `_mark_position_ids`, `_overwrite`.
"""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from .._architecture import Layer
from .._attention.handles import Lazy
from .._errors import KVPluginsError
from .._format import fixed as fixed_format
from .._parts import KVPart
from .._policy import Codec, Window
from .._storage.entries import KEYS, VALUES
from .blocks import Marks
from .buffers import Buffers
from .coder import coder_for
from .counter import Count, is_traced
from .memory import tracked
from .recording import Recording
from .rings import STEP, Rings
from .step import MARK, FixedStep

_latest_steps: WeakKeyDictionary["FixedKV", ref[FixedStep]] = WeakKeyDictionary()
"""Each part's last step, while its handles live. It is no attribute, so that a part can be copied and pickled."""


class FixedKV(KVPart):
    """Room for `max_length` tokens, or for a window without sinks. Lengths are tensors, so one graph serves every step.

    An update returns a fixed number of columns, whose unused end the model's mask hides. With a `codec`, which needs
    its `layer`, old tokens are sealed and the codec attends.
    """

    def __init__(self, max_length: int, window: Window, layer: Layer | None = None, codec: Codec | None = None) -> None:
        if window.sinks or (codec and layer is None):
            raise KVPluginsError("FixedKV takes a window without sinks, and a codec only together with its layer.")
        self._rings = Rings.of(max_length, window, codec)
        self._coder = coder_for(codec, layer) if codec and layer else None
        self._buffers: Buffers | None = None
        self.reset()

    def reset(self) -> None:
        """The buffers stay, and serve the next tokens if those fit them."""
        self._before_change()
        if self._buffers:
            self._buffers.clear()
        self._in_use = False
        """Whether the buffers have served an update since they were last cleared."""
        self._is_recording = False
        self._recording: Recording | None = None
        self._real: Tensor | None = None
        self._position_ids: Tensor | None = None

    @property
    def seen(self) -> int:
        return self._buffers.seen.get() if self._buffers else 0

    def _peek(self) -> Count:
        """`seen`, but as a tensor where an int would wait for the device."""
        return self._buffers.seen.peek() if self._buffers else 0

    @property
    def held(self) -> int:
        return self.seen - self._rings.window.start(self.seen)

    @property
    def max_length(self) -> int:
        return self._rings.max_length

    # A step

    def mask_span(self, tokens: int) -> tuple[int, int]:
        seen = self._peek()
        if not isinstance(seen, Tensor):
            self._check_room(seen, tokens)
        start = self._rings.window.start(seen) if self._rings.slides else 0
        return self._rings.columns_for(tokens), start

    def mark_padding(self, real: Tensor) -> None:
        self._real = real

    def _mark_position_ids(self, position_ids: Tensor) -> None:
        self._position_ids = position_ids

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        marks = Marks(self._real, self._position_ids).mapped(lambda x: x.to(keys.device))
        self._real = self._position_ids = None
        count = keys.shape[2]
        self._check_room(self.seen, count)
        was_empty = not self._in_use
        buffers = self._buffers_for(keys, values)
        seen = buffers.seen_for(count)
        if self._is_recording and not self._rings.is_flat:
            if self._recording is None:
                self._recording = Recording(buffers)
            self._recording.note(keys, values, marks)
        self._before_change()

        if not buffers.can_append_first(count):
            result = self._held_and_new(buffers, seen, keys, values, was_empty)
            buffers.append(keys, values, marks)
            return result

        span = buffers.span(seen, count)  # before the append, so that the step reads exact what that seals
        if count:
            buffers.append(keys, values, marks)
        step = buffers.step(span, self._rings.columns_for(count))
        is_decode_step = not was_empty and 0 < count <= STEP
        if is_decode_step and not tracked(*buffers.tail.values()) and self._attends(keys):
            return self._handles(step, keys, values)
        return step.decoded("keys"), step.decoded("values")

    def _held_and_new(
        self, buffers: Buffers, seen: Count, keys: Tensor, values: Tensor, was_empty: bool
    ) -> tuple[Tensor, Tensor]:
        """What a long update returns. It must be made before the append, which writes over held tokens."""
        count = keys.shape[2]
        length = self._rings.columns_for(count)
        if was_empty:
            unused = (0, 0, 0, length - count)
            return torch.nn.functional.pad(keys, unused), torch.nn.functional.pad(values, unused)
        held = buffers.step(buffers.span(seen), length)
        columns = torch.arange(count, device=keys.device) + (seen - held.span.start)
        all_keys = held.decoded("keys").index_copy(2, columns, keys)
        all_values = held.decoded("values").index_copy(2, columns, values)
        return all_keys, all_values

    def _attends(self, keys: Tensor) -> bool:
        if self._coder is None:
            return False
        if torch.compiler.is_compiling() and _is_exporting():
            if self._rings.block_slots:
                raise KVPluginsError("A codec runs in Python, so it cannot be exported. Export with static alone.")
            return False
        return self._coder.attends_on_cpu if keys.is_cpu else self._coder.attends_elsewhere

    def _handles(self, step: FixedStep, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            # Views, since the buffers themselves must not be marked.
            all_keys, all_values = step.decoded("keys")[:], step.decoded("values")[:]
            setattr(all_keys, MARK, (step, all_values))
            return all_keys, all_values
        _latest_steps[self] = ref(step)
        shape = (*keys.shape[:2], step.length)
        key_handle = Lazy(step, "keys", keys, (*shape, keys.shape[3]))
        return key_handle, Lazy(step, "values", values, (*shape, values.shape[3]))

    def _before_change(self) -> None:
        """Handles that someone has kept must go on giving their own step's tokens."""
        if torch.compiler.is_compiling():
            return
        reference = _latest_steps.pop(self, None)
        step = reference() if reference else None
        if step is not None:
            step.outlive()

    def _check_room(self, seen: Count, tokens: int) -> None:
        limit = self._rings.max_length
        if isinstance(seen, Tensor):
            if not self._rings.slides:
                torch._assert_async(seen + tokens <= limit, "The static cache is full. Raise max_length.")
        elif seen + tokens > limit:
            raise KVPluginsError(
                f"The static cache has seen {seen} tokens and cannot take {tokens} more: "
                f"max_length is {limit}. Raise max_length."
            )

    def _buffers_for(self, keys: Tensor, values: Tensor) -> Buffers:
        """Learn shapes, dtypes and the device from the first tokens. Later ones must agree."""
        traits = (_traits(keys), _traits(values))
        buffers = self._buffers
        held = None
        if buffers is not None:
            held = (_traits(buffers.tail[KEYS]), _traits(buffers.tail[VALUES]))
        if buffers is None or held != traits:
            if self._in_use:
                raise KVPluginsError(
                    f"The cache holds keys and values of {held}, but got {traits}. "
                    "Call cache.reset() first, or make a new cache."
                )
            self._buffers = None  # its memory may be needed
            buffers = self._buffers = self._allocate(keys, values)
        self._in_use = True
        return buffers

    def _allocate(self, keys: Tensor, values: Tensor) -> Buffers:
        if keys.is_cuda and not torch.compiler.is_compiling() and is_traced(keys):
            raise KVPluginsError("A CUDA graph cannot make the cache's buffers. Run the prompt before you capture.")
        try:
            return Buffers(self._rings, self._coder, keys, values)
        except (RuntimeError, MemoryError) as error:  # torch has no type of its own for this on the CPU
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "memory" not in str(error):
                raise
            raise KVPluginsError(
                f"There is not enough memory on {keys.device} for max_length={self.max_length}: this layer alone "
                f"needs {len(keys) * self.row_bytes(keys, values):,} bytes. Lower max_length (in generate, "
                "max_new_tokens), or use a policy that grows, such as auto."
            ) from error

    def row_bytes(self, keys: Tensor, values: Tensor) -> int:
        """What one row will take, for tokens of these heads, widths, dtypes and device."""
        rings = self._rings
        token = sum(x.shape[1] * x.shape[3] * x.itemsize for x in (keys, values))
        if not (self._coder and rings.block_slots):
            return rings.tail_slots * token
        block = sum(math.prod(x.shape) * x.itemsize for x in self._coder.form(keys, values).blank.values())
        exact = rings.tail_slots + self._coder.codec.exact_first
        number = torch.int64.itemsize  # each exact token has a label or a position, and the row has a skew
        return (rings.block_slots + 1) * block + exact * (token + number) + number

    # Reading and editing

    def read(self) -> tuple[Tensor, Tensor] | None:
        if not (self._in_use and self._buffers):
            return None
        held = self._buffers.held()
        return held.decoded("keys")[:, :, : held.length], held.decoded("values")[:, :, : held.length]

    def _overwrite(self, keys: Tensor, values: Tensor) -> None:
        """Give the held tokens other numbers of the same dtypes. Only the blocks that change are encoded again."""
        assert self._buffers is not None
        if self._recording:
            raise KVPluginsError(
                "This layer is recording its past, which an edit would not reach, so a crop would undo the edit. "
                "Call cache.stop_recording() first."
            )
        self._before_change()
        self._buffers.overwrite(keys, values)

    # Going back

    def start_recording(self) -> None:
        self._is_recording = True

    def stop_recording(self) -> None:
        self._is_recording = False
        self._recording = None

    def can_crop(self, tokens: int) -> bool:
        seen = self.seen
        if tokens >= seen:
            return tokens == seen
        recorded = self._recording.tokens if self._recording else 0
        has_evicted = self._rings.window.start(seen) > 0
        return tokens <= recorded or not has_evicted

    def crop(self, tokens: int) -> None:
        recording = self._recording
        self._recording = None
        if not (tokens and self._buffers):
            return
        self._before_change()
        length = self.seen - tokens
        if length == 0:
            self._buffers.clear()
            self._in_use = False
            return
        if recording:
            recording.replay(self._buffers, max(recording.tokens - tokens, 0))
        if length < self.seen:
            self._buffers.go_back(length)

    def checkpoint(self) -> dict[str, Tensor]:
        return super().checkpoint() if self._rings.slides else {}

    # Rows and state

    def select(self, rows: Tensor) -> None:
        if self._in_use and self._buffers:
            self._before_change()
            rows = rows.to(self._buffers.device)
            self._buffers.select(rows)
            if self._recording:
                self._recording.select(rows)

    @property
    def nbytes(self) -> int:
        tensors = self._buffers.tensors() if self._buffers else []
        if self._recording:
            tensors += self._recording.tensors()
        return sum(x.nbytes for x in tensors)

    def state(self) -> dict[str, Tensor]:
        return fixed_format.to_tensors(self._buffers) if self._in_use and self._buffers else {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if not state:
            return
        keys, values = state["keys"], state["values"]
        if keys.ndim != 4 or values.ndim != 4 or keys.shape[:3] != values.shape[:3]:
            raise ValueError("the keys and values must be [batch, heads, tokens, dim], alike in all but dim")
        fixed_format.restore(self._buffers_for(keys, values), state)


def _traits(x: Tensor) -> tuple[Any, ...]:
    return [x.shape[0], x.shape[1], x.shape[3]], x.dtype, x.device


def _is_exporting() -> bool:
    # torch 2.9 traces `is_exporting()` as true in every graph, and torch 2.16 no longer has the flag.
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()
