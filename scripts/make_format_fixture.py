"""Writes tests/fixtures/format-N: a stopped run in the present checkpoint format, and what it goes on to.

The fixture of a released format is never made again, since it stands for the runs that users already have.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASED = (1, 2)


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from stretto.checkpoint.manifest import FORMAT
    from tests.fixtures.recipe import STOP, make_run, outcome

    target = ROOT / "tests" / "fixtures" / f"format-{FORMAT}"
    if FORMAT in RELEASED:
        raise SystemExit(f"Format {FORMAT} is released, and later versions must resume {target} as it is.")
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        stopped, whole = make_run(target / "run", stop=STOP), make_run(Path(folder))
        stopped.fit()
        whole.fit()
        expected = {"saved": outcome(stopped, target / "run"), "finished": outcome(whole, Path(folder))}
    (target / "run" / ".lock").unlink(missing_ok=True)
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
