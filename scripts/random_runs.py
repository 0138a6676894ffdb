"""Checks Stretto's promises on configurations drawn from a range of seeds. Run it from a checkout.

    python scripts/random_runs.py 0 500
    python scripts/random_runs.py 0 50 --processes 2
    python scripts/random_runs.py 0 50 --compile aot_eager

A configuration that fails is printed. Pass that text to `--replay`, as it is or cut down, to run it alone.
"""

import argparse
import gc
import os
import sys
import traceback
from collections import Counter
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.together.configurations import Configuration, draw
from tests.together.promises import Refused, check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", default=500, help="the seed after the last")
    parser.add_argument("--processes", type=int, choices=(1, 2, 4), default=1, help="with 4, every run is on a mesh")
    parser.add_argument("--compile", choices=("aot_eager", "inductor"), help="aot_eager traces but generates no code")
    parser.add_argument("--replay", metavar="'Configuration(...)'")
    options = parser.parse_args()
    if options.replay:
        configurations = [eval(options.replay, {"Configuration": Configuration})]
    else:
        seeds = range(options.first, options.end)
        configurations = [draw(seed, processes=options.processes, compile=options.compile) for seed in seeds]

    outcomes, promises, features = Counter(passed=0, refused=0, failed=0), Counter(), Counter()
    for configuration in configurations:
        gc.collect()
        gc.freeze()  # Or every full collection would walk the millions of objects that the libraries have made.
        try:
            checked = check(configuration)
            promises.update(checked.promises)
            features.update(checked.features)
            outcomes["passed"] += 1
        except Refused as refusal:
            outcomes["refused"] += 1
            print(f"Seed {configuration.seed} was refused. {str(refusal).splitlines()[0]}", flush=True)
        except Exception:
            outcomes["failed"] += 1
            print(f"Seed {configuration.seed} FAILED.\n{traceback.format_exc()}{configuration!r}\n", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    for promise, count in promises.most_common():
        print(f"  {count} kept {promise}")
    print("The configurations that passed used:")
    for feature, count in sorted(features.items(), key=lambda item: item[0].lower()):
        print(f"  {count} {feature}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
