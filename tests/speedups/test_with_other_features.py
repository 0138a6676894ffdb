"""The speed-ups beside split batches, checkpointing, precisions, processes, devices and resumes."""

import pytest
import torch
from torch.utils.data import default_collate

from stretto import Event, Loader, Phase
from stretto.algorithms import SAM, ActivationCheckpointing
from stretto.parallel import Mesh
from stretto.parallel.shards import whole
from tests.gpu import GPU
from tests.processes import run_on
from tests.speedups.jobs import (
    assert_close,
    by_hand,
    chat_batch,
    chat_batches,
    language_model,
    own_loss,
    preference_loss,
    rows_seen,
    sgd,
    trained_as_by_hand,
    trainer_for,
)
from tests.support import Watch, assert_same_bits

LENGTHS = (12, 5, 9, 7, 6, 11, 10, 4)


def assert_both_are_used(said):
    assert "Distinct tokens: on" in said, said
    assert "on. 0%" not in said
    assert "Needed logits: on" in said


@pytest.mark.parametrize(("objective", "method"), [(None, "by its loss terms"), (preference_loss, "the whole batch")])
def test_both_methods_for_split_batches(objective, method):
    said = trained_as_by_hand(language_model(), chat_batches(lengths=LENGTHS), objective, grad_accum=2)
    assert method in said
    assert_both_are_used(said)


@pytest.mark.parametrize("how", ["ours", "reentrant", "not reentrant"])
def test_activation_checkpointing_runs_the_same_tokens_again(how):
    model = language_model()
    if how != "ours":
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    seen = rows_seen(model.model.layers[0].mlp.up_proj)
    algorithms = [ActivationCheckpointing()] * (how == "ours")
    assert_both_are_used(trained_as_by_hand(model, chat_batches(), algorithms=algorithms))
    assert seen[-6:] == [22] * 6


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"algorithms": [SAM()]}], ids=["bf16", "sam"])
def test_other_steps_follow_their_plain_selves(options):
    model, expected = language_model(), language_model()
    trainer_for(expected, chat_batches(), speedups=False, **options).fit()
    trainer = trainer_for(model, chat_batches(), **options)
    trainer.fit()
    assert_both_are_used(trainer.explain())
    assert_close(model, expected, 3e-3 if "precision" in options else 2e-5)


def test_the_second_pass_of_sam_meets_the_same_dropout():
    losses = []

    def objective(model, batch, state):
        losses.append((loss := model(**batch).loss).item())
        return loss

    model = language_model("GPT2LMHeadModel", resid_pdrop=0.2)
    trainer_for(model, chat_batches(1), objective=objective, algorithms=SAM(1e-6)).fit()
    assert losses[-1] == pytest.approx(losses[-2], rel=1e-4)


def test_each_phase_has_its_own_trial():
    def unmasked(model, batch, state):
        return model(**batch).logits.square().mean()

    phases = [Phase("fast", own_loss, sgd), Phase("plain", unmasked, sgd)]
    trainer = trainer_for(language_model(), chat_batches(), phases=phases, optimizers=None)
    trainer.fit()
    fast, plain = trainer.explain().split("Speed-ups in the phase")[1:]
    assert_both_are_used(fast)
    assert ": on" not in plain


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize("option", ["compile", "replay"])
def test_they_stand_aside_for_graphs(option):
    said = trained_as_by_hand(language_model(num_hidden_layers=1), chat_batches(2), **{option: True})
    assert f"Speed-ups: off, because {option} needs batches of the same shape" in said


@pytest.mark.parametrize("stop", [1, 3])
def test_a_run_with_dropout_resumes_to_the_same_bits(tmp_path, stop):
    """Padding first comes in step 3, between two trials."""

    def trained(folder, stop=None):
        model = language_model("GPT2LMHeadModel", attn_pdrop=0.2, resid_pdrop=0.2)
        batches = [*chat_batches(2, lengths=[8] * 4), *chat_batches(4)]
        stopper = Watch(Event.BATCH_END, lambda state: state.step == stop and state.request_stop())
        trainer_for(model, batches, run_dir=tmp_path / folder, callbacks=stopper).fit()
        return model

    trained("broken", stop)
    assert_same_bits(trained("broken"), trained("unbroken"))


def rows_loader():
    batches = chat_batches(lengths=LENGTHS)
    rows = [{name: field[row] for name, field in batch.items()} for batch in batches for row in range(len(LENGTHS))]
    return Loader(rows, len(LENGTHS), collate_fn=default_collate)


def train_together(parallel, objective, grad_accum):
    options = {"parallel": parallel, "objective": objective, "grad_accum": grad_accum}
    trainer = trainer_for(model := language_model(), rows_loader(), **options)
    trainer.fit()
    loss = trainer.evaluate(rows_loader())["eval/loss"]
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}, loss, trainer.explain()


@pytest.mark.parametrize(
    ("parallel", "objective", "grad_accum"),
    [
        *[("ddp", None, 2), ("ddp", preference_loss, 1), ("fsdp", None, 2), ("fsdp", preference_loss, 1)],
        (Mesh(tensor=2), None, 1),
    ],
)
def test_two_processes_train_and_evaluate_as_a_plain_loop_does(parallel, objective, grad_accum):
    batches, loss_of = chat_batches(lengths=LENGTHS), objective or own_loss
    expected = by_hand(language_model(), batches, loss_of)
    for weights, loss, said in run_on(2, train_together, parallel, objective, grad_accum):
        torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=0, atol=2e-5)
        assert loss == pytest.approx(sum(loss_of(expected, batch).item() for batch in batches) / 3, rel=1e-4)
        assert "Distinct tokens: on" in said, said
        assert "on. 0%" not in said


@pytest.mark.cuda
@pytest.mark.parametrize(("objective", "grad_accum"), [(None, 1), (None, 2), (preference_loss, 1)])
def test_on_a_gpu_a_step_reads_nothing_from_the_device(objective, grad_accum):
    model, batches = language_model(), chat_batches(6, lengths=LENGTHS)
    expected = by_hand(model, batches, objective or own_loss)
    seen = rows_seen(model.lm_head)
    optimizers = lambda model: torch.optim.SGD(model.parameters(), lr=0.05)  # noqa: E731
    options = {"objective": objective, "grad_accum": grad_accum, "optimizers": optimizers}
    trainer = trainer_for(model, batches, device=GPU, **options)
    trainer.fit()
    assert_close(model, expected, 1e-4)
    assert_both_are_used(trainer.explain())
    assert "ran plain" not in trainer.explain()
    assert sum(seen[-2 * grad_accum :]) == sum(LENGTHS) - 3 * len(LENGTHS)


@pytest.mark.cuda
@pytest.mark.host_waits("transformers reads the attention mask in a plain call")
def test_tokens_that_are_made_on_the_device_run_plain():
    def objective(model, batch, state=None):
        return model(**batch | {"input_ids": batch["input_ids"] + 0}).loss

    said = trained_as_by_hand(language_model(), [chat_batch()], objective, device=GPU)
    assert "input_ids is made on the device" in said
