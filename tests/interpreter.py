"""Teaches Triton's interpreter the 16-bit arithmetic of a GPU.

By itself it computes with the bits of a bfloat16 number as if they were an integer, and rounds twice in an `fma`.
"""

import numpy as np
import torch


def mend(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(numbers, dtype):
        if dtype != tl.bfloat16:
            return TensorHandle(numbers.astype(np.float16 if dtype == tl.float16 else np.float32), dtype)
        return TensorHandle(torch.tensor(numbers).bfloat16().view(torch.uint16).numpy(), dtype)

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def create_fma(self, *operands):
        x, y, z = (widened(operand).data.astype(np.float64) for operand in operands)
        return rounded(x * y + z, operands[2].dtype.scalar)

    def cast_impl(self, x, dtype):
        return rounded(widened(x).data, tl.bfloat16) if dtype.scalar == tl.bfloat16 else cast(self, widened(x), dtype)

    def create_dot(self, left, right, *others):
        return dot(self, widened(left), widened(right), *others)

    for method in (create_fma, cast_impl, create_dot):
        monkeypatch.setattr(InterpreterBuilder, method.__name__, method)
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", lambda _, x: rounded(np.array([x]), tl.bfloat16), raising=False)
