"""Checks that split batches and speed-ups give transformers' models the plain gradient. Run it from a checkout.

    python scripts/sweep_transformers.py
    python scripts/sweep_transformers.py CLIPModel segmentation --processes 2

Each model is tiny and random, so nothing is downloaded. The error is the norm of the difference between the Trainer's
gradient and plain torch's, over the norm of the latter. Each case runs at grad_accum=2, on one process and on two. It
then runs unsplit, with rows that share prefixes and are padded on the right, and on the left. Each line ends with the
speed-ups that were used. The exit status is 1 if any case is wrong, gets a warning, or crashes.
"""

import argparse
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.hugging_face.zoo import CASES, FAILURES, KINDS, RIGHT, judge, judge_on

SIDES = ["right", "left"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases or kinds, as they are printed; all of them by default")
    parser.add_argument("--processes", type=int, nargs="*", choices=(1, 2), default=[1, 2], help="both by default")
    parser.add_argument("--padding", nargs="*", choices=SIDES, default=SIDES, help="both by default")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES and name not in KINDS]:
        parser.error(f"no case or kind is called {', '.join(unknown)}. The kinds are: {', '.join(KINDS)}.")
    chosen = {name: kind for name, (kind, *_) in CASES.items() if not options.names or {name, kind} & {*options.names}}

    totals = Counter(dict.fromkeys((RIGHT, *FAILURES), 0))
    sweeps = {f"Processes: {count}": partial(judge_on, count, list(chosen)) for count in options.processes}
    sweeps |= {f"Padding: {side}": partial(map, partial(judge, padding=side), chosen) for side in options.padding}
    for title, sweep in sweeps.items():
        print(title, flush=True)
        for (name, kind), result in zip(chosen.items(), sweep(), strict=True):
            totals[result.verdict] += 1
            line = f"{kind:24} {name:42} {result.error:8.1e}  {result.verdict:8} {', '.join(result.speedups)}"
            print(f"{line}\n{result.detail}".rstrip(), flush=True)
    classes = {name.partition(":")[0] for name in chosen}
    counts = ", ".join(f"{count} {verdict}" for verdict, count in totals.items())
    print(f"{len(chosen)} cases of {len(classes)} classes, in {totals.total()} runs: {counts}")
    return int(any(totals[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
