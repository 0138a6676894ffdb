"""How soon a compiled run takes its second step, from empty caches: compile="blocks" beside compile=True."""

import os
import subprocess
import sys
import tempfile
import time

LAYERS, WIDTH = 12, 64


def fit(way: str) -> None:
    import torch
    import transformers

    from stretto import Trainer

    torch.manual_seed(0)
    sizes = {"vocab_size": 1000, "n_layer": LAYERS, "n_embd": WIDTH, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None, **sizes)
    model, ids = transformers.GPT2LMHeadModel(config), torch.randint(1000, (4, 32))
    start = seconds()
    Trainer(
        model=model,
        optimizers=torch.optim.AdamW(model.parameters()),
        train_dataloader=[{"input_ids": ids, "labels": ids}] * 2,
        max_duration="1ep",
        compile=way if way == "blocks" else True,
        progress=False,
    ).fit()
    print(seconds() - start)


def seconds() -> float:
    """CPU time, with that of the compilers."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def from_cold(way: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        places = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), cache)
        environment = os.environ | places | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        return float(subprocess.check_output([sys.executable, __file__, way], env=environment).split()[-1])


if __name__ == "__main__" and sys.argv[1:]:
    fit(sys.argv[1])
elif __name__ == "__main__":
    print(f'compile="blocks": {(blocks := from_cold("blocks")):.0f} s of CPU', flush=True)
    print(f"compile=True: {(whole := from_cold('whole')):.0f} s. The ratio is {blocks / whole:.2f}")
