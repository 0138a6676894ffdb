"""One job on every layout of four processes, and its comparison with the same job in one process."""

from itertools import permutations

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from stretto import Access, Checkpoints, Event, Loader
from stretto.algorithms import EMA, GradientClipping
from stretto.cli.gpt import GPT, next_token_loss
from stretto.parallel import Mesh
from tests.processes import rank
from tests.support import Do, make_trainer, metrics_lines

LAYOUTS = {
    "replicate x shard": Mesh(replicate=2),
    "shard x tensor": Mesh(tensor=2),
    "replicate x tensor": Mesh(replicate=2, tensor=2),
    "ddp": "ddp",
}
MESHES = list(LAYOUTS)[:3]
EVERY_MOVE = [*permutations(MESHES, 2), *((name, "ddp") for name in MESHES)]
STEPS, SAVED_AT, SPOILT = 4, 2, 2  # The third batch has one sample, so most processes have none.


def build(kind):
    torch.manual_seed(0)
    if kind == "gpt":
        return GPT(11, context=6, layers=1, heads=2, width=8)
    import transformers

    sizes = {"hidden_size": 16, "head_dim": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    # Each half of 10 features is sharded unevenly, into 3 and 2.
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=11, num_hidden_layers=1, intermediate_size=10, tie_word_embeddings=True, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def texts(count, seed):
    draw = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 11, (3 + row % 4,), generator=draw) for row in range(count)]


def for_gpt(rows):
    inputs = pad_sequence([row[:-1] for row in [*rows, torch.ones(7, dtype=torch.long)]], batch_first=True)[:-1]
    targets = torch.full_like(inputs, -100)
    for target, row in zip(targets, rows, strict=True):
        target[: len(row) - 1] = row[1:]
    return inputs, targets


def for_transformers(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def spoil_one_process(state):
    if state.step + 1 == SPOILT and state.rank == state.world_size - 1:
        state.loss = state.loss * torch.nan


def job(kind, parallel="ddp", **changes):
    collate = for_gpt if kind == "gpt" else for_transformers
    arguments = {
        "loss": next_token_loss if kind == "gpt" else None,
        # The large eps keeps Adam from turning rounding errors in tiny gradients into whole steps.
        "optimizers": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3),
        "train_dataloader": Loader(texts(17, 0), 8, shuffle=True, collate_fn=collate),
        "eval_dataloader": Loader(texts(5, 1), 4, collate_fn=collate),
        "algorithms": [
            GradientClipping(0.3),
            EMA(0.5),
            Do(Event.AFTER_LOSS, Access(writes={"loss"}), spoil_one_process),
        ],
        "max_duration": f"{STEPS}ba",
        "eval_interval": f"{STEPS}ba",
        "log_interval": "1ba",
        "grad_accum": 2,
        "parallel": parallel,
    }
    return make_trainer(build(kind), **arguments | changes)


def outcome(trainer):
    trainer.fit()
    state = trainer.state
    return {"weights": trainer.snapshot().weights, "tokens": state.timer.counts.token, "eval": dict(state.eval_metrics)}


def train(kind, parallel, folder):
    trainer = job(kind, parallel, run_dir=folder, checkpoints=Checkpoints(keep_every=f"{SAVED_AT}ba"))
    result = outcome(trainer)
    if kind != "gpt":
        trainer.export(folder / "export")
    return result


def resume(kind, parallel, folder):
    trainer = job(kind, parallel, checkpoints=Checkpoints(start_from=min(folder.glob("checkpoints/ba*"))))
    assert trainer.state.step == SAVED_AT
    return outcome(trainer)


def on_four(kind, moves, folder):
    """What each mesh ends with, and what each of `moves` does, from the first layout's checkpoint on the second."""
    results = {name: train(kind, LAYOUTS[name], folder / kind / name) for name in MESHES}
    results |= {(old, new): resume(kind, LAYOUTS[new], folder / kind / old) for old, new in moves}
    return results if rank() in (0, 3) else None


def compare(kind, results, folder):
    """Assert that all agree with one process. Returns how many runs did, and the largest difference of a weight."""
    folder = folder / kind
    wanted = train(kind, "ddp", folder / "alone")
    runs = [each for own in results if own is not None for each in own.items()]
    runs += [((name, "alone"), resume(kind, "ddp", folder / name)) for name in MESHES]
    largest = 0.0
    for name, run in runs:
        assert run["tokens"] == wanted["tokens"] > 0, name
        assert run["eval"] == pytest.approx(wanted["eval"], rel=1e-5), name
        torch.testing.assert_close(run["weights"], wanted["weights"], rtol=0, atol=2e-6, msg=f"{name}: {{}}".format)
        largest = max(largest, *((run["weights"][key] - each).abs().max() for key, each in wanted["weights"].items()))
    lines = _logged(folder / "alone")
    assert max(line.get("gradient_norm") or 0 for line in lines) > 0.3  # So it was clipped.
    assert any(line.get("discarded_steps") for line in lines)
    for name in MESHES:
        assert _logged(folder / name) == [pytest.approx(line, rel=1e-4) for line in lines], name
        if kind != "gpt":
            loaded, alone = (type(build(kind)).from_pretrained(folder / each / "export") for each in (name, "alone"))
            torch.testing.assert_close(loaded.state_dict(), alone.state_dict(), rtol=0, atol=2e-6)
    return len(dict(runs)), float(largest)


def _logged(folder):
    kept = ("train/", "eval/", "batch", "sample", "token", "gradient_norm", "discarded_steps")
    lines = metrics_lines(folder)
    return [{key: each for key, each in line.items() if key.startswith(kept) and each is not None} for line in lines]
