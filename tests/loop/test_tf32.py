from functools import partial

import pytest
import torch

from stretto import Event
from stretto.parallel import Precision, autocast
from tests.gpu import each_device
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp

MATMUL = torch.backends.cuda.matmul


def switches():
    return MATMUL.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cudnn.allow_tf32


@each_device
def test_it_is_on_in_every_pass_and_nowhere_else(device, monkeypatch):
    monkeypatch.setattr("stretto.run.build.resolve_precision", lambda name, device: Precision(name))  # As on CUDA.
    model, seen, before = mlp(), set(), switches()
    model.register_forward_hook(lambda *_: seen.add(("train" if model.training else "eval", MATMUL.allow_tf32)))
    model[0].weight.register_hook(lambda _: seen.add(("backward", MATMUL.allow_tf32)))
    between = Watch(Event.BATCH_END, lambda state: switches())
    trainer = make_trainer(model, precision="tf32", device=device, callbacks=[between], audit="off")
    trainer.fit(), trainer.evaluate(batches()), trainer.predict(batches())
    assert seen == {("train", True), ("backward", True), ("eval", True)}
    assert {*between.seen, switches()} == {before} and not MATMUL.allow_tf32


@pytest.mark.parametrize("own", ["none", "ieee", "tf32"])
def test_the_users_own_setting_comes_back_after_a_failure(own, request):
    request.addfinalizer(partial(setattr, MATMUL, "fp32_precision", MATMUL.fp32_precision))
    MATMUL.fp32_precision = own
    with pytest.raises(KeyError, match="tf32"), autocast(Precision.TF32, torch.device("cuda")):
        raise KeyError(MATMUL.fp32_precision)
    assert MATMUL.fp32_precision == own


def test_off_cuda_it_is_fp32():
    plain, wanted = make_trainer(), make_trainer(precision="tf32")
    plain.fit(), wanted.fit()
    assert wanted.state.precision == "fp32"
    assert_same_bits(wanted.state.model, plain.state.model)
