"""Scores the conformance suite: the planted faults that it catches, and the sound plugins that it passes.

    python benchmarks/conformance.py [first] [second] [own] [installed] [-k NAME]

`first` and `second` are the sets in tests/planted, `own` has the faults of tests/broken*.py, and `installed` the
installed policies. Each plugin gets the whole suite, up to its first failure. Needs the extra `dev`.
"""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples" / "whole_part")]
GROUPS = ("first", "second", "own", "installed")


def first_failure(spec):
    """The check that fails and its message, or None."""
    import kvplugins
    from kvplugins_conformance import cases

    try:
        found = cases(spec)
    except kvplugins.KVPluginsError as refusal:
        return "(refused)", str(refusal)
    for case in sorted(found, key=lambda case: case.check == "state.process"):  # the slowest goes last
        if (result := case.result()).status == "failed":
            return result.check, result.message
    return None


def score(title, specs, should_fail):
    right = 0
    for name, spec in specs.items():
        start = time.perf_counter()
        check, message = first_failure(spec) or ("passes", "")
        is_right = (check != "passes") == should_fail
        right += is_right
        summary = " ".join(message.split("To reproduce:")[0].split())[: 150 if is_right else 700]
        print(f"{'ok' if is_right else 'WRONG':5} {time.perf_counter() - start:3.0f} s {name}: {check} {summary}")
    print(f"{title}: {right} of {len(specs)} {'caught' if should_fail else 'pass'}\n")
    return right == len(specs)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("-k", action="append", help="only plugins whose names contain this; may be repeated")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)!r}")

    import torch
    import transformers

    import broken
    import broken_scores  # noqa: F401 (it adds to broken.BROKEN)
    import kvplugins
    import planted

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    sys.path.append(str(broken.entry_point(Path(folder), "planted", "broken_kinds")))  # for state.process too
    installed = kvplugins.installed_policies()
    ours = [name for name in installed if name not in broken.BROKEN and name not in planted.register_policies()]
    runs = [("own", "faults", {name: name for name in broken.BROKEN}, True)]
    runs += [("installed", "policies", {name: name for name in ours}, False)]
    for prefix in planted.SETS:
        runs.append((prefix, "faults", planted.specs(prefix, "FAULTS"), True))
        runs.append((prefix, "sound plugins", planted.specs(prefix, "SOUND"), False))
    verdicts = []
    for group, what, specs, should_fail in runs:
        chosen = {name: spec for name, spec in specs.items() if any(text in name for text in arguments.k or [""])}
        if group in arguments.groups and chosen:
            verdicts.append(score(f"{group} {what}", chosen, should_fail))
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(folder))
