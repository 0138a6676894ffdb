import pytest
import torch

from stretto import ComposableScheduler, ConfigError
from tests.cli.commands import RUN
from tests.cli.test_train import built, scripted, trained
from tests.support import assert_same_bits


def by_layer(project, model):
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters()}]
    return {"optimizers": torch.optim.AdamW(groups, lr=0.01)}


def two_with_one_scheduled(project, model):
    first, second = (torch.optim.SGD(model[index].parameters(), lr=0.5) for index in (0, 3))
    scheduler = ComposableScheduler(torch.optim.lr_scheduler.StepLR(second, 2), "batch")
    return {"optimizers": [first, second], "schedulers": scheduler}


SGD = "{_target_: torch.optim.SGD, params: {_ref_: model.%d.parameters()}, lr: 0.5}"
SAME = {
    "groups": (
        "optimizers.params=[{params: {_ref_: model.0.parameters()}, lr: 0.5}, {params: {_ref_: model.3.parameters()}}]",
        by_layer,
    ),
    "a scheduler's optimizer": (
        f"optimizers=[{SGD % 0}, {SGD % 3}];schedulers={{_target_: ComposableScheduler, interval: batch}};"
        "schedulers.scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 2};"
        "schedulers.scheduler.optimizer={_ref_: optimizers.1}",
        two_with_one_scheduled,
    ),
    "a shared optimizer": (
        "optimizers={_ref_: x-adam};"
        "x-adam={_target_: torch.optim.AdamW, params: {_ref_: model.parameters()}, lr: 0.01}",
        lambda project, model: {},
    ),
}


@pytest.mark.parametrize(("overrides", "change"), SAME.values(), ids=SAME)
def test_references_train_as_the_script_does(command, run_file, overrides, change):
    assert_same_bits(trained(command, run_file, *overrides.split(";")), dict(scripted(change)))


def test_a_reference_is_the_very_object_and_survives_in_the_resolved_file(command, run_file):
    run_file.write_text(RUN + "x-data: {_target_: project.data, size: 16}\nx-unused: {_target_: no.such}\n")
    overrides = [
        "train_dataloader.dataset={_ref_: x-data}",
        "eval_dataloader.dataset={_ref_: train_dataloader.dataset}",
    ]
    first = trained(command, run_file, *overrides, "x-data.size=24")
    arguments = built(run_file.parent.parent / "run" / "resolved.yaml")
    assert arguments["train_dataloader"].dataset is arguments["eval_dataloader"].dataset
    assert len(arguments["eval_dataloader"].dataset) == 24
    assert_same_bits(trained(command, "run/resolved.yaml", run_dir="again"), first)


def test_a_method_of_a_built_object_can_be_a_target(command, run_file):
    arguments = built(run_file, "metrics.head={_target_: {_ref_: model.get_submodule}, target: '3'}")
    assert arguments["metrics"]["head"] is arguments["model"][3]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizers.params={_ref_: modle.parameters()}", "no top-level key 'modle'. Did you mean model?"),
        ("optimizers.params={_ref_: model.7.parameters()}", "model is a Sequential with no '7'. It has 0, 1, 2, 3."),
        ("optimizers.params={_ref_: model.0.paramters()}", "Did you mean model.0.parameters?"),
        ("loss={_ref_: 'model.get_submodule(0)'}", "is no reference"),
        ("loss={_ref_: model.0, scale: 2}", "_ref_ stands alone"),
        ("loss={_ref: model.0}", "Did you mean _ref_?"),
        ("metrics.again={_ref_: metrics.accuracy}", "metrics needs metrics"),
    ],
)
def test_check_finds_a_bad_reference(command, run_file, override, message):
    status, _, err = command("check", run_file, override)
    assert status == 2
    assert message in err


def test_a_circle_through_two_keys_is_named(command, run_file):
    with pytest.raises(ConfigError, match="model needs loss needs model"):
        built(run_file, "model.width={_ref_: loss}", "loss={_ref_: model}")
