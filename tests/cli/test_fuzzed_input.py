"""Seeded fuzzing of everything that is parsed: each input is read faithfully, or refused with a StrettoError.

Each fuzzer runs in a process whose memory and processor time the kernel caps, so a blow-up fails and doesn't hang.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stretto import StrettoError, Time
from stretto.checkpoint.manifest import Manifest
from stretto.cli.run_file.document import apply_override, to_yaml
from stretto.cli.run_file.parsing import parse
from stretto.cli.run_file.problems import Problems, Where
from stretto.time import parse_time
from tests.cli.commands import RUN
from tests.cli.test_run_file_text import plain

ODD = [
    "",
    " ",
    "\t",
    "\n",
    "\0",
    "é",
    "٣",
    "²",
    "\udc80",
    "\u2028",
    "\x85",
    "-",
    "_",
    "9" * 5000,
    "e999999999",
    "[" * 99,
]
YAML = [*".=[]{}:,#&*!|>'\"%@?\\", ": ", "- ", "<<: ", "*loader", "&a ", "!!", "---", "%YAML 1.", "\\U", "null", "1e-3"]


def mutated(draw, text, pieces):
    for _ in range(draw.randint(1, 3)):
        start = draw.randint(0, len(text))
        text = text[:start] + draw.choice(pieces + ODD) + text[start + draw.choice([0, 0, 1, 4]) :]
    return text


def tree(text, *overrides):
    problems = Problems()
    root = parse(text, Where("run.yaml", 1), problems)
    for override in overrides:
        apply_override(root, override, problems)
    problems.raise_any()
    return root


def assert_survives_saving(root):
    try:
        again = tree(to_yaml(root))
    except StrettoError as error:
        raise AssertionError(f"{plain(root)!r} was saved as a file that can't be read") from error
    assert repr(plain(again)) == repr(plain(root))


def override(draw):
    seed = draw.choice(["a.lr=1e-3", "b[0].c={d: [1, 'e']}", "b.1=[x, y]", "f=runs/a b", 'a.name="g"'])
    root = tree("{a: {lr: 1}, b: [{c: 2}], kept: 3}", mutated(draw, seed, YAML))
    assert plain(root)["kept"] == 3
    assert_survives_saving(root)


def run_file(draw):
    assert_survives_saving(tree(mutated(draw, RUN[RUN.index("schedulers") : RUN.index("max_duration")], YAML)))


def time(draw):
    seed = draw.choice(["10ep", "3e4tok", "0.05dur", "1h20m40s", "1_000ba", "1.5e+9sp", "90sec"])
    read = parse_time(mutated(draw, seed, [*"0123456789.e+hms", "ep", "dur", "min", "nan", "inf", "e-999"]), "every")
    assert 0 < read.value <= 1e50 and Time.from_timestring(str(read)) == read


def manifest(draw):
    entry = {"bytes": 7, "sha256": "0" * 64}
    original = Manifest(4, 1, {"eval/loss": 0.5}, {"state.json": entry, "process-00000.json": entry})
    pieces = [*'{}[]",:0', " ", " ", "NaN", "1e999", "null", "../", "[" * 10**5]
    data = mutated(draw, original.to_bytes().decode(), pieces).encode(errors="surrogatepass")
    assert Manifest.from_bytes(data, "fuzz") == original


ROUNDS = {override: 1500, run_file: 400, time: 10_000, manifest: 5000}


def fuzz(name):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    attempt, outcomes = globals()[name], Counter()
    for seed in range(ROUNDS[attempt]):
        try:
            attempt(random.Random(seed))
            outcomes["read"] += 1
        except StrettoError as error:
            assert len(str(error)) < 2000, f"Seed {seed} gives a message that nobody can read."
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}")
            raise
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize("name", [each.__name__ for each in ROUNDS])
def test_fuzzed_input_is_read_faithfully_or_refused(name):
    command = [sys.executable, "-c", f"from tests.cli.test_fuzzed_input import fuzz; fuzz({name!r})"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout)
    assert outcomes["read"] > 20 and outcomes["refused"] > 20
