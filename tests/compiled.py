"""Compiles the Triton kernels for a GPU that need not be there, and reads the machine code.

Run it without TRITON_INTERPRET, with a JSON list of `[architecture, kind]`. It prints a JSON report for each.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvplugins_policies.kernels import triton_launch
from kvplugins_policies.kernels.triton_trial import Trial
from kvplugins_policies.kernels.triton_variant import Kind


def report(launch, architecture):
    """`compile_for` is what a real launch calls, so this is the same code."""
    compiled = triton_launch.compile_for(launch, GPUTarget("cuda", architecture, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w\s+)?([A-Z]\S*)([^;]*);", text)
    code = [(int(address, 16), name, operands) for address, name, operands in lines]
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared, "loops": tile_loops(code)}


def tile_loops(code):
    """The instructions of each innermost loop that uses tensor cores, counted by name."""
    loops = []
    for end, name, operands in code:
        target = re.search(r"0x([0-9a-f]+)", operands)
        if name.startswith("BRA") and target and (start := int(target[1], 16)) < end:
            body = Counter(name for address, name, _ in code if start <= address <= end)
            is_innermost = not any(start <= inner for inner in (loop[0] for loop in loops))
            if is_innermost and any(name.startswith(("HMMA", "HGMMA")) for name in body):
                loops.append((start, body))
    return [body for _, body in loops]


if __name__ == "__main__":
    for architecture, fields in json.loads(sys.argv[1]):
        kind = Kind(*fields)
        trial = Trial(kind, torch.device("cpu"))
        attending, merging = triton_launch.prepare(trial.with_filled(), trial.packing, kind, 0).launches
        print(json.dumps(report(attending, architecture) | {"merging": report(merging, architecture)}))
