"""`make gpu`, rehearsed on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"


@pytest.mark.thorough
@pytest.mark.slow
def test_the_rehearsal_reaches_every_target_offline():
    env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPT, "--tiny", "--minutes", "30"]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("```text\n") and " 0 failed" in run.stdout
    targets = re.findall(r"\d\.\d\dx \(target ([\d.]+): (?:met|MISSED)\)", run.stdout)
    assert set(targets) == {"0.7", "1.05", "1.1", "1.3", "1.5", "2.8", "6"}
