"""`make gpu`: the accelerator tests, then benchmarks on a random model of Llama 8B's shapes, as one report.

It downloads nothing. Each part has a share of the time, and runs in another process, so that one that hangs or crashes
costs only its own lines. `--tiny` rehearses it all on the CPU, where the figures mean nothing.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
TESTS = ["tests/test_accelerator.py", "tests/test_kernel_triton.py", "tests/test_triton_encoding.py"]
# What one part leaves of its share goes to the later ones.
SHARES = {"machine": 20, "tests": 120, "bandwidth": 20, "short": 40, "long": 25, "largest_batch": 55, "compiled": 180}
MOST_FAILURES_SHOWN = 10


def run_tests(options, seconds):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        workers = [] if options.tiny else ["-n", str(min(os.cpu_count() or 1, 8))]
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *workers]
        command += TESTS[:1] if options.tiny else [*TESTS, "-m", "not slow"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            try:
                _, errors = run.communicate(timeout=max(seconds - 10, 1))
            except subprocess.TimeoutExpired:
                _, errors = interrupted(run)
        if not results.exists():
            return [f"FAILED: pytest gave no results. {errors.strip()[-300:]}"]
        cases = list(ElementTree.parse(results).iter("testcase"))
    failed = [(case, problem) for case in cases for problem in case if problem.tag in ("failure", "error")]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = sum(bool(case.get("name")) for case in cases) - len(failed) - skipped
    lines = [f"{passed} passed, {len(failed)} failed, {skipped} skipped"]
    for case, problem in failed[:MOST_FAILURES_SHOWN]:
        lines.append(f"FAILED: {case.get('name')}: {' '.join(problem.get('message', '').split())[:200]}")
    if not failed and (run.returncode or not (passed or options.tiny)):
        lines.append("FAILED: the tests did not all run. Give them more time with --minutes.")
    return lines


def interrupted(run):
    """As by Ctrl-C, after which pytest still writes its results."""
    run.send_signal(2)
    try:
        return run.communicate(timeout=10)
    except subprocess.TimeoutExpired:
        run.kill()
        return "", "It did not stop in time."


def in_worker(name, options):
    try:
        import gpu_parts

        return gpu_parts.run(name, options)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return [f"FAILED: {' '.join(repr(error).split())[:400]} ({Path(frame.filename).name}:{frame.lineno})"]


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def stop(worker):
    for process in multiprocessing.active_children():
        process.kill()
    worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(SHARES)}")
    parser.add_argument("--minutes", type=float, default=7.75, help="the most that it may take")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(SHARES):
        parser.error(f"no part {min(unknown)}")

    shares = {name: share for name, share in SHARES.items() if name in ("machine", *(options.parts or SHARES))}
    start, worker, report, used_share = time.monotonic(), new_worker(), [], 0
    with tempfile.TemporaryDirectory() as options.folder:
        for name, share in shares.items():
            print(f"Running {name}...", file=sys.stderr, flush=True)
            used_share += share / sum(shares.values())
            seconds = start + 60 * options.minutes * used_share - time.monotonic()
            try:
                if name == "tests":
                    lines = run_tests(options, seconds)
                else:
                    lines = worker.submit(in_worker, name, options).result(seconds)
            except TimeoutError:
                lines = [f"FAILED: not done in {seconds:.0f} s. Run this part alone, or raise --minutes."]
            except Exception as error:
                lines = [f"FAILED: {error!r}"]
            report += ["", f"[{name}]", *lines]
            if name != "tests" and any(line.startswith("FAILED") for line in lines):
                if name == "machine":
                    break
                stop(worker)  # after a fault on the device, nothing more works in that process
                worker = new_worker()
        stop(worker)
    print("\n".join(["```text", f"kvplugins on a GPU, in {time.monotonic() - start:.0f} s", *report, "```"]))
    return int(any(line.startswith("FAILED") for line in report))


if __name__ == "__main__":
    sys.exit(main())
