import pytest
import torch

from stretto.step import dynamo


@pytest.fixture(autouse=True)
def no_generated_code(monkeypatch):
    """`compile=True` traces as usual, but skips Inductor, which is the slow part."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend="aot_eager", **rest))
    monkeypatch.setattr(dynamo, "check_compiler", lambda device: None)
