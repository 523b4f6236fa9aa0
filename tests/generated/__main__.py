"""Runs many generated programs, and groups their faults."""

import argparse
import os
import re
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict

from .compare import can_run, default_targets
from .programs import source
from .workers import run


def summary(found):
    """Counts for each target, then each kind of fault with its seeds, the shortest program first."""
    for target in dict.fromkeys(outcome.target for outcome in found):
        own = [outcome for outcome in found if outcome.target == target]
        features = Counter(feature for outcome in own for feature in outcome.features)
        verb = "pass" if can_run(target) else "compile"
        uses = "".join(f", {count} use {feature}" for feature, count in sorted(features.items()))
        yield f"{target}: {sum(outcome.fits and not outcome.fault for outcome in own)} of {len(own)} {verb}{uses}"
        if too_large := [str(outcome.seed) for outcome in own if not outcome.fits]:
            yield f"  too large for this chip: seeds {' '.join(too_large)}"
    groups = defaultdict(list)
    for outcome in found:
        if outcome.fault:
            groups[outcome.fault].append(outcome)
    for fault, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        group.sort(key=lambda outcome: len(source(outcome.seed)))
        yield f"\n{len(group)} x {fault}"
        for target in dict.fromkeys(outcome.target for outcome in group):
            seeds = [str(outcome.seed) for outcome in group if outcome.target == target]
            yield f"  {target}: seeds {' '.join(seeds[:20])}{' ...' * (len(seeds) > 20)}"
        yield textwrap.indent(group[0].detail[:1500].rstrip(), "    ")


def seed_list(text):
    ranges = ([int(end) for end in part.split(":")] for part in text.split(","))
    return [seed for ends in ranges for seed in (range(*ends) if len(ends) > 1 else ends)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument(
        "--seeds", type=seed_list, default="0:100", help="seeds and ranges, such as 0:500 or 3,17,40:50"
    )
    parser.add_argument(
        "--targets", help='separated by commas, such as "sim,sim -arch=sm_80"; each is compared with cpu'
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--timeout", type=int, default=180, help="seconds for one program on one target")
    parser.add_argument("--seconds", type=float, default="inf", help="start no more programs after this long")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a seed's program, and stop")
    options = parser.parse_args()
    if options.show is not None:
        print(source(options.show), end="")
        return 0
    targets = (
        [each.strip() for each in re.split(r",(?=\s*(?:cpu|sim|cuda))", options.targets)]
        if options.targets
        else default_targets()
    )
    found = []
    with tempfile.TemporaryDirectory(prefix="tilewright-generated-") as folder:
        os.environ.setdefault("TILEWRIGHT_CACHE_DIR", folder)
        others = [each for each in targets if each != "cpu"]
        for outcome in run(options.seeds, others, options.jobs, options.timeout, options.seconds):
            found.append(outcome)
            if outcome.fault:
                print(f"seed {outcome.seed} on {outcome.target}: {outcome.fault}", file=sys.stderr, flush=True)
    print("\n".join(summary(found)))
    return int(any(outcome.fault for outcome in found))


if __name__ == "__main__":
    sys.exit(main())
