import pytest
import torch
from torch.nn import functional as F

from stretto import ConfigError, DataError, Event, Loader
from tests.hugging_face import tiny
from tests.processes import run_on
from tests.support import Watch, batches, make_trainer, samples

INPUTS, TARGETS = samples(40, seed=1)
ROWS = list(zip(INPUTS, TARGETS, strict=True))


def loss_of_first(rows, trainer):
    return pytest.approx(F.cross_entropy(trainer.state.model(INPUTS[:rows]), TARGETS[:rows]).item(), rel=1e-5)


def check_limits():
    for limit, rows in (("2ba", 14), ("14sp", 14), ("15sp", 21), ("100ba", 40)):
        trainer = make_trainer(eval_dataloader={"a": Loader(ROWS, 7)}, eval_limit=limit, eval_interval="2ba")
        trainer.fit()
        assert trainer.state.eval_metrics["eval/a/loss"] == loss_of_first(rows, trainer)
        assert trainer.evaluate()["eval/a/loss"] == loss_of_first(40, trainer)


def test_fit_reads_up_to_the_limit_and_evaluate_reads_all():
    check_limits()


def test_the_limit_counts_the_data_of_all_processes():
    run_on(2, check_limits)


def test_padding_is_not_counted_among_the_tokens():
    loader, seen = Loader(tiny.examples("causal"), 2, collate_fn=tiny.collate), Watch(Event.EVAL_BATCH_END, id)
    options = {"train_dataloader": loader, "eval_dataloader": loader, "eval_limit": "17tok", "callbacks": [seen]}
    make_trainer(tiny.build("causal"), loss=None, **options).fit()
    assert len(seen.seen) == 3  # The batches have 8, 8 and 11 tokens.


class Resumable:
    """It carries on where it was left, unless it was read to its end."""

    position = 0

    def __iter__(self):
        for batch in batches(5, seed=1)[self.position :]:
            self.position += 1
            yield batch
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_stream_with_a_position_gives_the_same_batches_each_time():
    seen = Watch(Event.EVAL_BATCH_END, lambda state: state.inputs)
    trainer = make_trainer(eval_dataloader=Resumable(), eval_limit="2ba", eval_interval="2ba", callbacks=[seen])
    trainer.fit()
    assert torch.equal(torch.cat(seen.seen), INPUTS[:16].repeat(2, 1))
    assert trainer.evaluate()["eval/loss"] == loss_of_first(40, trainer)


def test_a_limit_that_cannot_be_counted_is_refused_before_the_first_step():
    with pytest.raises(ConfigError, match="eval_limit counts batches, samples or tokens"):
        make_trainer(eval_limit="1ep")
    trainer = make_trainer(eval_dataloader=batches(), eval_limit="9tok")
    with pytest.raises(DataError, match="eval_limit counts tokens"):
        trainer.fit()
    assert trainer.state.timestamp.batch == 0
