"""Trains small models on each mesh of four processes, resumes each checkpoint on every other layout, and compares all
with one process. `python scripts/mesh_matrix.py [gpt] [llama] [qwen3]`
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.parallel import meshes
from tests.processes import run_on


def on_four(kinds: list[str], folder: Path) -> list[object]:
    return [meshes.on_four(kind, meshes.EVERY_MOVE, folder) for kind in kinds]


if __name__ == "__main__":
    kinds = sys.argv[1:] or ["gpt", "llama", "qwen3"]
    with tempfile.TemporaryDirectory() as name:
        outcomes = run_on(4, on_four, kinds, Path(name), timeout=1800)
        for kind, results in zip(kinds, zip(*outcomes, strict=True), strict=True):
            count, largest = meshes.compare(kind, results, Path(name))
            print(f"{kind}: {count} runs agree with one process; weights differ by at most {largest:.1e}")
