import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stretto import Checkpoints, ComposableScheduler, ConfigError
from stretto.callbacks import EarlyStopping
from stretto.cli.run_folder import goal_of
from tests.support import make_trainer


def improving(plateau=None, **arguments):
    """A run in which every evaluation is better than the last."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(4, 1), torch.randn(32, 4)
    data, optimizer = [(inputs, inputs.sum(1, keepdim=True))], torch.optim.SGD(model.parameters(), 0.02)
    if plateau is not None:
        mode, options = plateau
        arguments["schedulers"] = ComposableScheduler(
            ReduceLROnPlateau(optimizer, mode, patience=0), "epoch", **options
        )
    metrics = {
        "r2": torchmetrics.R2Score(),
        "error": torchmetrics.MeanAbsoluteError(),
        "all": torchmetrics.MetricCollection({"r2": torchmetrics.R2Score(), "mse": torchmetrics.MeanSquaredError()}),
        "plain": F.l1_loss,
        "l1_loss": F.l1_loss,
    }
    own = {"train_dataloader": data, "eval_dataloader": {"val": data}, "metrics": metrics, "max_duration": "3ep"}
    return make_trainer(model, loss=F.mse_loss, optimizers=optimizer, **own | arguments)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("r2", "max"), ("error", "min"), ("all/r2", "max"), ("all/mse", "min"), ("loss", "min"), ("l1_loss", "min")],
)
def test_a_loss_or_a_metric_that_says_needs_no_mode(tmp_path, name, mode):
    result = f"eval/val/{name}"
    trainer = improving(
        (mode, {"monitor": result}),
        run_dir=tmp_path,
        checkpoints=Checkpoints(best=result),
        callbacks=EarlyStopping(result, patience="1ep"),
    )
    assert trainer.fit().batch == 3
    assert trainer.evaluate(weights="best") == trainer.evaluate()
    assert trainer.state.optimizers[0].param_groups[0]["lr"] == 0.02
    assert goal_of(trainer.state.settings["checkpoints"]) == (result, mode)


def test_any_other_result_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match='mode="min" to Checkpoints'):
        improving(run_dir=tmp_path, checkpoints=Checkpoints(best="eval/val/plain"))
    with pytest.raises(ConfigError, match='mode="min" to ComposableScheduler'):
        improving(("min", {"monitor": "eval/val/plain"}))
    trainer = improving(callbacks=EarlyStopping("eval/val/plain"))
    with pytest.raises(ConfigError, match='mode="min" to EarlyStopping'):
        trainer.fit()
    assert trainer.state.step == 0


def test_a_mode_that_is_given_wins():
    assert improving(callbacks=EarlyStopping("eval/val/r2", mode="min", patience="1ep")).fit().batch == 2
    assert improving(("max", {"monitor": "eval/val/plain"})).fit().batch == 3
    assert improving(("min", {"monitor": "eval/val/plain", "mode": "min"})).fit().batch == 3


@pytest.mark.parametrize(("mode", "name", "right"), [("max", "loss", "min"), ("min", "r2", "max")])
def test_a_plateau_scheduler_that_faces_the_wrong_way_is_refused(mode, name, right):
    with pytest.raises(ConfigError, match=f'Build it with mode="{right}"'):
        improving((mode, {"monitor": f"eval/val/{name}"}))


def test_a_trainer_that_only_evaluates_takes_the_mode_from_the_run(tmp_path):
    trained = improving(run_dir=tmp_path, checkpoints=Checkpoints(best="eval/val/plain", mode="max"))
    trained.fit()
    reader = improving(run_dir=tmp_path, checkpoints=Checkpoints(best="eval/val/plain"), train_dataloader=None)
    assert reader.evaluate(weights="best") == trained.evaluate(weights="best") != trained.evaluate()
