"""These fail when torch changes something private about torch.compile. None of them generates code."""

import pytest
import torch
from torch._inductor import config, cpp_builder

from stretto import ConfigError
from stretto.torch_private import compiler
from stretto.torch_private.compiler import check_compiler


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(config.cpp, "cxx", ("no-such-compiler",))
    cpp_builder.cpp_compiler_search.cache_clear()
    with pytest.raises(ConfigError, match="needs a C.. compiler"):
        check_compiler(torch.device("cpu"))


def test_inductor_knows_the_options():
    def double(value):
        return 2 * value

    compiled = compiler.compile_apart(double, cuda_graphs=True)  # torch refuses an unknown option here.
    assert compiler.is_compiler_loaded()
    with torch.compiler.set_stance("force_eager"):
        assert compiled(3) == 6


def test_the_limit_on_graphs_can_be_raised_and_the_compiler_is_seen_at_work(monkeypatch):
    at_work, limit = [], 3
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", limit)  # Importing timm sets it to a million.

    def backend(graph, inputs):
        at_work.append(compiler.is_compiler_at_work())
        return graph

    compiled = torch.compile(lambda value: compiler.detached([value]), backend=backend, dynamic=False, fullgraph=True)
    with compiler.with_room_for(2):
        for size in range(limit + 1):
            assert not compiled(torch.ones(size, requires_grad=True))[0].requires_grad
    assert at_work == [True] * (limit + 1) and not compiler.is_compiler_at_work()
