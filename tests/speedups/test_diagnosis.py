"""A diagnosis leaves out the work that the run left out, and still sees every layer."""

import math

import pytest
import torch

from stretto import Event
from stretto.algorithms import ChunkedLoss
from tests.resume.workload import stop_after
from tests.speedups.jobs import chat_batches, language_model, rows_seen, trainer_for
from tests.support import Watch


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"callbacks": [Watch(Event.AFTER_FORWARD, lambda state: state.outputs.logits.shape)]},
        {"train_metrics": {"mean": lambda outputs, targets: outputs.logits.mean()}},
    ],
    ids=["sped up", "a callback reads the outputs", "a training metric does"],
)
def test_the_rerun_computes_the_tokens_that_the_run_did(tmp_path, arguments):
    model = language_model()
    seen = rows_seen(model.model.layers[0].mlp.up_proj)
    steps = Watch(Event.AFTER_BACKWARD, lambda state: seen[-1])
    own = arguments | {"callbacks": [steps, *arguments.get("callbacks", ())]}
    trainer = trainer_for(model, chat_batches(), run_dir=tmp_path, log_interval="1ba", **own)
    trainer.fit()
    assert (steps.seen[-1] == 4 * 12) == bool(arguments)
    assert trainer.diagnose(3).matches_log is True
    assert seen[-1] == steps.seen[-1]


@pytest.mark.parametrize(
    "arguments", [{}, {"algorithms": ChunkedLoss(), "speedups": False}], ids=["default", "chunked"]
)
def test_a_head_whose_logits_are_put_off_is_named_and_not_the_loss(arguments):
    model = language_model(tie_word_embeddings=False)
    trainer = trainer_for(model, chat_batches(), callbacks=stop_after(2), **arguments)
    trainer.fit()
    with torch.no_grad():
        model.lm_head.weight[5] = math.nan
    assert trainer.diagnose(3).first_non_finite == "lm_head"
