"""Compiles the Triton encoders for a GPU that need not be there: `python compiling_encoders.py 90`.

It prints a line of JSON for each kernel. It needs an empty TRITON_CACHE_DIR, and no TRITON_INTERPRET.
"""

import io
import json
import re
import sys
from contextlib import redirect_stdout

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from kvplugins_policies.kernels import triton_analysis, triton_fit, triton_quantize
from launching import META, meta_coder


def launches(rows, heads, blocks, dim=128, dtype=torch.bfloat16):
    """Those of `kivi` and `calibrated`, for keys and then for values."""

    def tokens(size):
        buffer = torch.empty(rows, heads, blocks * size + 7, dim, dtype=dtype, device=META)
        return buffer[:, :, 7:].unflatten(2, (blocks, size))

    found = triton_quantize.prepare(tokens(32).mT, 4, 32)[1] + triton_quantize.prepare(tokens(32), 2, 32)[1]
    positions = torch.empty(rows, 1, blocks, 128, dtype=torch.int64, device=META)
    overflow = torch.empty((), dtype=torch.int32, device=META)
    for turns in (True, False):
        coder = meta_coder(heads, dim, turns)
        analysed, more = triton_analysis.prepare(tokens(128), positions, coder, False, overflow)
        found += more
    return found + triton_fit.prepare(analysed.coordinates, positions >= 0, coder)[1]


def source_of(launch, backend):
    """The signature, constants and attributes by which Triton's own launcher would look up the compiled code."""
    kernel, keywords = launch.kernel, launch.constants | launch.options
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*launch.arguments, **keywords)
    return kernel._pack_args(backend, keywords, *bound)[1:]


def report(launch, others, target):
    backend = triton.compiler.make_backend(target)
    source = source_of(launch, backend)
    with triton.knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        compiled = triton.compile(triton.compiler.ASTSource(launch.kernel, *source), target, launch.options)
    ptx, log = compiled.asm["ptx"], printed.getvalue()
    return {
        "name": launch.kernel.__name__,
        "capability": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]),
        "shared": compiled.metadata.shared,
        "has_wide_loads": "ld.global.v4" in ptx,
        "is_one_variant": all(
            other.variant == launch.variant and source_of(other, backend) == source for other in others
        ),
    }


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        for launch, *others in zip(launches(16, 8, 256), launches(1, 1, 1), launches(3, 16, 2**20)):
            print(json.dumps(report(launch, others, GPUTarget("cuda", int(capability), 32))), flush=True)
