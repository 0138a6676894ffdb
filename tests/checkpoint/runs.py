"""A small run for the tests of storage, and ways to stop it, damage it and run it in another process."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager, suppress
from functools import cache

from torch.utils.data import TensorDataset

from stretto import Checkpoints, Loader
from tests.processes import fork_server
from tests.support import Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples, weights


def make_run(run_dir, steps=6, *, every="2ba", keep=3, **arguments):
    """Dropout, BatchNorm, AdamW and shuffled epochs of four steps."""
    defaults = {
        "train_dataloader": Loader(TensorDataset(*samples()), 8, shuffle=True),
        "max_duration": f"{steps}ba",
        "log_interval": "1ba",
        "run_dir": run_dir,
        "checkpoints": run_dir and Checkpoints(every=every, keep=keep),
    }
    return make_trainer(mlp(dropout=0.2, batch_norm=True), **(defaults | arguments))


@cache
def unbroken(steps=6):
    trainer = make_run(None, steps)
    trainer.fit()
    return weights(trainer.state.model)


def assert_resumes(run_dir, steps=6, **arguments):
    """Run again, compare with the unbroken run, and return the step that it resumed from."""
    trainer = make_run(run_dir, steps, **arguments)
    start = trainer.state.step
    trainer.fit()
    assert_same_bits(trainer.state.model, unbroken(steps))
    if "://" not in str(run_dir):
        assert [line["batch"] for line in metrics_lines(run_dir)] == list(range(1, steps + 1))
        assert facts(run_dir)["status"] == "finished"
    return start


def after_step(step, action):
    return Watch("batch_end", lambda state: action(state) if state.step == step else None)


def wait_for_saves():
    for thread in threading.enumerate():
        if thread.name == "stretto-checkpoint":
            thread.join()


def folder(run_dir, step):
    return run_dir / "checkpoints" / f"ba{step:012d}"


def saved_steps(run_dir):
    return [int(path.name[2:14]) for path in sorted((run_dir / "checkpoints").iterdir())]


def facts(run_dir):
    return json.loads((run_dir / "run.json").read_text())


def flip(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def signed(content):
    """A manifest with a true checksum, as docs/reference/checkpoint-format.md defines it."""
    content = {key: value for key, value in content.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return json.dumps(content | {"checksum": digest}).encode()


def forge(checkpoint, name, data):
    """Replace a file so that the checkpoint still verifies."""
    (checkpoint / name).write_bytes(data)
    content = json.loads((checkpoint / "manifest.json").read_text())
    content["files"][name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (checkpoint / "manifest.json").write_bytes(signed(content))


@contextmanager
def live_run(run_dir, pause_at):
    """A run with loader workers, in a process group of its own, paused in a step until the pipe is written to."""
    context = fork_server()
    pipe, far_end = context.Pipe()
    process = context.Process(target=_train, args=(run_dir, pause_at, far_end))
    process.start()
    far_end.close()
    try:
        yield process, pipe, pipe.recv()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _train(run_dir, pause_at, pipe):
    def pause(state):
        pipe.send([worker.pid for worker in multiprocessing.active_children()])
        pipe.recv()

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    loader = Loader(list(zip(*samples(), strict=True)), 8, shuffle=True, num_workers=2)
    try:
        make_run(run_dir, train_dataloader=loader, callbacks=[after_step(pause_at, pause)]).fit()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
