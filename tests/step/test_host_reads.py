"""The Trainer reads no tensor's value between log flushes.

A dispatch mode sees operators whose result depends on values, but not `tolist` or `numpy`, which bypass the
dispatcher. Patched methods see those, but not reads made from C++. So both watch at once.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stretto import Callback, Event
from stretto.algorithms import GradientClipping
from stretto.schedules import Cosine
from tests.optim.reference import with_bad_batch
from tests.support import Watch, batches, make_trainer, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")

READS = {
    "item": lambda tensor: tensor.item(),
    "tolist": lambda tensor: tensor.tolist(),
    "numpy": lambda tensor: tensor.numpy(),
    "cpu": lambda tensor: tensor.cpu(),
    "to": lambda tensor: tensor.to("cpu"),
    "__bool__": bool,
    "__float__": float,
    "__complex__": complex,
    "__int__": int,
    "__index__": lambda tensor: range(tensor.long()),
    "__format__": lambda tensor: f"{tensor:.2f}",
    "__repr__": repr,
    "__array__": np.asarray,
    "__dlpack__": np.from_dlpack,
}
OPERATORS = {
    "aten._local_scalar_dense.default": lambda tensor: torch.ones(1).add(1, alpha=tensor),
    "aten.equal.default": lambda tensor: torch.equal(tensor, tensor),
    "aten.nonzero.default": torch.nonzero,
    "aten.masked_select.default": lambda tensor: tensor.masked_select(tensor > 0),
    "aten.index.Tensor": lambda tensor: tensor[None][tensor[None] > 0],
}


class ValueDependentOperators(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note, self.generator_state = note, torch.get_rng_state()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
            operator.tags
        ) and not self.compares_generators(operator, args):
            self.note(str(operator))
        return operator(*args, **kwargs or {})

    def compares_generators(self, operator, args):
        """Switching random streams compares generator states, which torch keeps on the host for every device."""
        like = self.generator_state
        return operator is torch.ops.aten.equal.default and (args[0].dtype, args[0].shape) == (like.dtype, like.shape)


@contextmanager
def host_reads(trainer):
    """Yields a list of each read's name, and the number of steps that were complete when it was made."""
    reads = []
    loaded = {tensor.untyped_storage().data_ptr() for batch in trainer.state.train_dataloader for tensor in batch}

    def note(name):
        reads.append((name, trainer.state.step))

    def watched(name, method):
        def call(tensor, *args, **kwargs):
            # Counting targets looks at the loader's own memory, which is on the host whatever the device.
            own_memory = name == "__dlpack__" and tensor.untyped_storage().data_ptr() in loaded
            stays = name == "to" and not any(isinstance(each, str) for each in (*args, *kwargs.values()))
            if not own_memory and not stays:
                note(name)
            return method(tensor, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch, ValueDependentOperators(note):
        for name in READS:
            patch.setattr(Tensor, name, watched(name, getattr(Tensor, name)))
        yield reads


def reads_of(model=None, **arguments):
    trainer = make_trainer(model, **arguments)
    with host_reads(trainer) as reads:
        trainer.fit()
    return reads


class LogsTensors(Callback):
    def after_step(self, state, logger):
        logger.log_metrics({"applied": state.step_applied, "twice": state.loss * 2, "step": state.step})


@pytest.mark.parametrize(("name", "read"), (READS | OPERATORS).items())
def test_the_watch_catches_a_planted_read(name, read):
    planted = Watch(Event.AFTER_STEP, lambda state: read(state.loss))
    assert (name, 1) in reads_of(callbacks=planted, audit="off", max_duration="2ba")


@pytest.mark.usefixtures("no_fingerprint")
def test_a_hundred_bf16_steps_logged_every_fifty_read_twice(tmp_path):
    reads = reads_of(precision="bf16", max_duration="100ba", log_interval="50ba", run_dir=tmp_path, progress=True)
    final_checkpoint = ("__dlpack__", 100)
    assert [read for read in reads if read != final_checkpoint] == [("tolist", 50), ("tolist", 100)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("kind", "options"), [("Adam", {}), ("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})]
)
@pytest.mark.usefixtures("no_fingerprint")
def test_nothing_is_read_between_flushes(kind, options, precision, tmp_path):
    reads = reads_of(
        mlp(batch_norm=True, dropout=0.1),
        optimizers=lambda model: getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options),
        train_dataloader=with_bad_batch(batches(7), 1),
        precision=precision,
        grad_accum=2,
        algorithms=GradientClipping(1.0),
        schedulers=Cosine(warmup="2ba"),
        callbacks=LogsTensors(),
        audit="off",
        log_interval="1ep",
        run_dir=tmp_path,
    )
    after_gradient_check = {(name, step) for name, step in reads if step}
    assert after_gradient_check == {("tolist", 8), ("__dlpack__", 8)}  # The flush, and the final checkpoint.


def test_noting_token_ids_reads_only_the_loaded_batch():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Flatten())
    pairs = [(torch.arange(4)[:, None], torch.zeros(4).long())] * 3
    assert reads_of(model, train_dataloader=pairs) == [("tolist", 3)]


def test_the_default_audit_reads_only_around_each_plug_ins_first_three_calls():
    reads = reads_of(algorithms=GradientClipping(1.0), callbacks=LogsTensors(), max_duration="10ba")
    assert [(name, step) for name, step in reads if step >= 3] == [("tolist", 10)]


def test_another_optimizer_costs_one_read_a_step():
    reads = reads_of(optimizers=lambda model: torch.optim.SGD(model.parameters(), fused=False))
    assert [step for name, step in reads if name == "__bool__"] == [0, 1, 2, 3]
    assert {name for name, _ in reads} == {"__bool__", "aten._local_scalar_dense.default", "tolist"}
