"""Each distinct request of a remote run fails in turn. The run ends with the same files, at once or when run again."""

import json
import random
import re
import traceback
from functools import cache
from itertools import count

import pytest
import torch
from safetensors.torch import load
from torch import nn
from torch.nn import functional as F

from stretto import Callback, CheckpointError, Checkpoints, Rollback, Trainer
from stretto.cli.export import export
from tests.checkpoint.object_store import WRITES, Bucket
from tests.checkpoint.runs import wait_for_saves

DATA = [(torch.full((2, 1), index / 10), torch.ones(2, 1)) for index in range(12)]
ERRORS = (PermissionError, TimeoutError, ConnectionResetError, RuntimeError)  # Clients have types of their own too.


class AskAtBadBatch(Callback):
    def batch_start(self, state, logger):
        wait_for_saves()  # So that every attempt makes the same requests in the same order.

    def after_step(self, state, logger):
        if torch.equal(state.inputs, DATA[3][0]):
            state.request_rollback()


def make(url, steps):
    """Step 1 is the best and step 2 a milestone. Step 4 rolls back to step 2, which abandons step 3."""
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    model.base = nn.Parameter(torch.zeros(2**14), requires_grad=False)  # Large enough for a frozen file.
    return Trainer(
        model=model,
        loss=F.mse_loss,
        optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        train_dataloader=DATA,
        max_duration=f"{steps}ba",
        evaluators={"step": lambda model, state, logger: float(state.step)},
        eval_interval="1ba",
        callbacks=[AskAtBadBatch()],
        run_dir=f"{url}/run",
        checkpoints=Checkpoints(
            "1ba", keep=1, keep_every="2ba", best="eval/step", mode="min", rollback=Rollback("1ba", "2ba")
        ),
        device="cpu",
        audit="off",
        progress=False,
        stall=None,
    )


STAGES = {
    "begin": lambda url: make(url, 3).fit(),
    "resume and roll back": lambda url: make(url, 4).fit(),
    "resume and prune": lambda url: make(url, 6).fit(),
    "export the best": lambda url: make(url, 6).export(f"{url}/best.safetensors", best=True),
    "export the best by command": lambda url: export(f"{url}/run", f"{url}/command.safetensors", best=True),
    "export the newest by command": lambda url: export(f"{url}/run", f"{url}/newest.safetensors"),
}


@cache
def unbroken():
    """For each stage, the objects before it, the numbers of the requests to fail, and the objects after it.

    Those are all the writes, and each read unless the same chain of calls has read that kind of key before.
    """

    def note(method, key):
        calls = [(each.f_code, line) for each, line in traceback.walk_stack(None) if each.f_globals is not globals()]
        if (kind := (method, re.sub(r"\d", "", key), *calls)) not in seen or method in WRITES:
            numbers.append(len(bucket.requests))
        seen.add(kind)

    stages, seen = {}, set()
    with Bucket() as bucket:
        for name, stage in STAGES.items():
            before, numbers, bucket.requests, bucket.before = dict(bucket.objects), [], [], note
            stage(bucket.url)
            stages[name] = before, numbers, dict(bucket.objects)
    return stages


def lasting(objects):
    """The files without their clock times. A second attempt has another claim, and may set the first's log aside."""

    def content(key, data):
        if key.endswith(".safetensors"):
            return sorted(tensor.numpy().tobytes() for tensor in load(data).values())
        if key.endswith(".jsonl"):
            return [json.loads(line) | {"seconds": None} for line in data.splitlines()]
        if key.endswith("rollback.json"):
            return json.loads(data) | {"time": None}
        if key.endswith("run.json"):
            return (facts := json.loads(data))["status"], [record["skip_until"] for record in facts["rollbacks"]]
        return None

    kept = [key for key in objects if not key.startswith(("run/owner/", "run/set-aside/"))]
    files = {re.sub("frozen-[0-9a-f]+", "frozen", key): content(key, objects[key]) for key in kept}
    assert len(files) == len(kept), "There are several frozen files."
    return files


def fail_request(bucket, number, rng):
    """Half of the writes that fail have had their effect. Returns a list that gets the request."""
    failed, numbers, is_late, error = [], count(), rng.random() < 0.5, rng.choice(ERRORS)

    def before(method, key):
        if next(numbers) == number:
            failed.append((method, key))
            if is_late and method in WRITES:
                bucket.after = after
            else:
                raise error("The request failed")

    def after(method, key):
        bucket.after = lambda method, key: None
        raise error("The answer was lost")

    bucket.before = before
    return failed


def test_the_unbroken_run_saves_prunes_rolls_back_and_exports():
    files = lasting(unbroken()["export the newest by command"][2])
    manifests = sorted(key.removesuffix("/manifest.json") for key in files if key.endswith("manifest.json"))
    current = [f"run/checkpoints/ba{step:012d}" for step in (1, 2, 4, 5, 6)]
    assert manifests == [*current, "run/rollbacks/001/ba000000000003"]
    assert [line["batch"] for line in files["run/metrics.jsonl"]] == [1, 2, 3, 4, 5, 6]
    frozen = files["run/checkpoints/frozen.safetensors"]
    for name, folder in (("best", current[0]), ("command", current[0]), ("newest", current[-1])):
        assert files[f"{name}.safetensors"] == sorted(files[f"{folder}/weights-00000.safetensors"] + frozen)


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.slow
def test_no_single_failed_request_changes_the_files(name):
    before, numbers, after = unbroken()[name]
    expected, rng = lasting(after), random.Random(0)
    for number in numbers:
        with Bucket(before) as bucket:
            failed = fail_request(bucket, number, rng)
            try:
                STAGES[name](bucket.url)
            except CheckpointError:
                STAGES[name](bucket.url)
            assert failed and lasting(bucket.objects) == expected, f"request {number}: {failed}"
