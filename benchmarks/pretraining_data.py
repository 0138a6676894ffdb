"""The speed, waste and memory of the pretraining datasets. Times are the CPU's, on one thread; memory is Linux's count.

python benchmarks/pretraining_data.py banking77/train.csv
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from side_by_side import resident_megabytes

from stretto import Loader
from stretto.data import Mixture, Packed, TokenFiles, open_feed


@contextmanager
def measured(name):
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before, started = resident_megabytes(), time.process_time()
    yield
    print(f"{name}: {time.process_time() - started:.3f} s, peak +{resident_megabytes('VmHWM') - before:.1f} MB")


def token_files():
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(4):
            np.random.default_rng(shard).integers(50257, size=10**7, dtype="uint16").tofile(f"{folder}/{shard}.bin")
        for length in (256, 1024):
            files = TokenFiles(f"{folder}/*.bin", length)
            for name, dataset in {
                "TokenFiles": files,
                "mixed": Mixture({"a": files, "b": files}, {"a": 3, "b": 1}),
            }.items():
                started, batches = time.process_time(), islice(Loader(dataset, 32, shuffle=True), 1000)
                rate = sum(inputs.numel() for inputs, _ in batches) / (time.process_time() - started)
                print(f"{name}, 32 shuffled rows of {length}: {rate / 1e6:.0f}M tokens a second")


def packing(path):
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import banking77

    texts = [text for (text,) in banking77.read(path, ["text"])]
    for name, split in {"bytes": str.encode, "words": str.split}.items():
        documents = [[1] * len(split(text)) for text in texts]
        used = torch.stack([row["input_ids"] for row in Packed(documents, 256)])
        print(f"Packed, {len(texts)} texts as {name} in rows of 256: {(used == 0).float().mean():.2%} padding")


def packing_memory(mean, length, vocabulary=50257, total=22_000_000):
    dtype = np.min_scalar_type(vocabulary)

    def documents():
        draw, left = np.random.default_rng(0), total
        tokens = draw.integers(vocabulary, size=2 * mean, dtype=dtype)
        while left:
            size = min(int(draw.integers(1, 2 * mean)), left)
            left -= size
            yield tokens[:size]

    megabytes = total * dtype.itemsize / 1e6
    with measured(f"Packed, {megabytes:.0f} MB of {dtype} in documents of about {mean:,} and rows of {length:,}"):
        Packed(documents(), length)


def resuming():
    loader = Loader(Mixture({"a": range(10**9), "b": range(10**7)}, {"a": 3, "b": 1}), 1000)
    feed = open_feed(loader, seed=0, name="mixture")
    feed.start_epoch(0)
    feed.draw()
    first = feed.state_dict()
    assert not any(each["owed"] for each in first["sources"].values())  # So the first batch's blend repeats for ever.
    for batches in (1, 10**3, 10**6):
        sources = {name: each | {"samples": each["samples"] * batches} for name, each in first["sources"].items()}
        with measured(f"A Mixture resumed at sample {1000 * batches:,}, with its first batch"):
            feed = open_feed(loader, seed=0, name="mixture")
            feed.load_state_dict(first | {"samples": 1000 * batches, "batches": batches, "sources": sources})
            feed.draw()


def shuffling():
    for rows in (10**9, 10**8, 2**25):
        with measured(f"A shuffle of {rows:,} rows, with 1,000 batches of 256"):
            assert sum(map(len, islice(Loader(range(rows), 256, shuffle=True), 1000))) == 256_000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, help="a CSV file with a column called text")
    texts = parser.parse_args().texts
    torch.set_num_threads(1)
    resuming()
    shuffling()
    token_files()
    packing(texts)
    # Each in a new process, which has no freed memory to use again.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in ((12, 256), (200, 1024), (5000, 2048), (200, 1024, 128256)):
            pool.submit(packing_memory, *case).result()
