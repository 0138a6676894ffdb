"""The examples that need no pretrained model, on a few made-up images."""

import gzip
import importlib
import struct
from pathlib import Path

import pytest
import torch

from tests.support import metrics_lines


@pytest.fixture
def fashion_gan(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("fashion_gan")


def test_the_gans_measure_is_a_half_for_one_distribution_and_one_for_two(fashion_gan):
    real, fake = torch.randn(2, 1000, 4, generator=torch.Generator().manual_seed(0))
    assert fashion_gan.told_apart(real, fake).item() == pytest.approx(0.5, abs=0.05)
    assert fashion_gan.told_apart(real, fake + 100) == 1


def test_the_gan_example_trains_both_parts_and_logs_samples(fashion_gan, tmp_path, capsys):
    for split in ("train", "t10k"):
        for name, shape in {"images-idx3": (8, 28, 28), "labels-idx1": (8,)}.items():
            header = struct.pack(f">2x2B{len(shape)}I", 8, len(shape), *shape)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + bytes(torch.Size(shape).numel()))
            )
    fashion_gan.main(["--data", str(tmp_path), "--run-dir", str(tmp_path / "run"), "--duration", "10ba"])
    assert "Generated images told from test images: 100.0%" in capsys.readouterr().out
    assert {"train/critic/loss", "train/generator/loss", "eval/told_apart"} <= metrics_lines(tmp_path / "run")[
        -1
    ].keys()
    assert len(list((tmp_path / "run" / "media" / "samples").iterdir())) == 10
