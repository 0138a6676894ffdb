"""Extra passes through a model whose every pass needs all the processes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from stretto import Access, ConflictError, Event
from stretto.algorithms import SAM, AdversarialTraining, SelectiveBackprop
from tests.processes import outcomes_on, rank, run_on
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp


class SharedMean(nn.SyncBatchNorm):
    """torch's own refuses CPU tensors. This one waits for the other processes as it does."""

    def forward(self, x):
        sums = torch.cat([x.detach().sum(0), torch.tensor([len(x)])])
        dist.all_reduce(sums)
        return x - sums[:-1] / sums[-1]


def trainer_with(*algorithms, **arguments):
    """The second process runs out of batches first."""
    model = nn.Sequential(SharedMean(6, affine=False), mlp())
    return make_trainer(model, train_dataloader=batches(3 - rank()), algorithms=algorithms, **arguments)


def penalise(state):
    state.loss = state.loss + state.model[1][0].weight.square().sum()


def refuse_and_train():
    own = Do(Event.AFTER_FORWARD, Access(reads={"inputs", "parameters"}), lambda state: state.model(state.inputs))
    for algorithm in (AdversarialTraining(0.1), SelectiveBackprop(), own):
        with pytest.raises(ConflictError, match=f"{algorithm.name} .* SyncBatchNorm needs all"):
            trainer_with(algorithm)
    trainer = trainer_with(SAM(), Do(Event.AFTER_LOSS, Access(reads={"parameters"}, writes={"loss"}), penalise))
    trainer.fit()
    return trainer.snapshot().weights


def test_with_sync_batch_norm_only_passes_that_a_process_could_leave_out_are_refused():
    assert_same_bits(*run_on(2, refuse_and_train, timeout=60))


def probe(parallel):
    batch = torch.ones(2, 6), torch.zeros(2, dtype=torch.long)
    trainer_with(callbacks=Watch(Event.BATCH_END, lambda state: state.compute_loss(batch).item()), parallel="ddp").fit()
    trainer_with(callbacks=Watch(Event.AFTER_LOSS, lambda state: state.compute_loss(batch)), parallel=parallel).fit()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_such_a_pass_that_no_declaration_shows_is_refused_when_it_is_made(parallel):
    for error in outcomes_on(2, probe, parallel, timeout=60):
        assert isinstance(error, ConflictError) and "Watch ran the model at AFTER_LOSS" in str(error)
