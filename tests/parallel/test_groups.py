import atexit
import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stretto import ConfigError, Event, StrettoError
from stretto.parallel import DDP, Channel
from tests.parallel.workloads import each_strategy, fitted
from tests.processes import outcomes_on, rank, run_on
from tests.support import Watch, assert_same_bits, make_trainer, mlp


def train_then_exit(parallel):
    existed = dist.is_initialized()
    weights = [fitted(make_trainer(parallel=parallel)) for _ in range(2)]
    total = torch.ones(())
    dist.all_reduce(total)
    atexit._run_exitfuncs()
    return weights, (existed, total.item(), dist.is_initialized())


@each_strategy
def test_the_trainer_closes_a_group_that_it_made_and_leaves_one_that_it_joined(parallel):
    joined, made = (run_on(2, train_then_exit, parallel, backend=backend)[1] for backend in ("gloo", None))
    assert_same_bits(joined[0], made[0])
    assert (joined[1], made[1]) == ((True, 2, True), (False, 2, False))


def gloo_threads_around_exit(parallel):
    def count():
        return sum("gloo_runloop" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))

    model = mlp()
    make_trainer(model, parallel=parallel).fit()
    trainer = make_trainer(parallel=parallel)
    trainer.fit()
    gc.collect()
    before = count()
    atexit._run_exitfuncs()
    return before, count()


@each_strategy
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_no_gloo_thread_is_left_to_ask_for_the_gil_while_python_shuts_down(parallel):
    for before, after in run_on(2, gloo_threads_around_exit, parallel, backend=None):
        assert before > 0
        assert after == 0


def meet_again():
    ends = []
    for attempt in range(3):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank())  # As when one host is replaced.
        ends.append(make_trainer(parallel=DDP(timeout="20sec")).fit().sample.value)
        dist.barrier()
        dist.destroy_process_group()
    return ends


def test_a_new_attempt_is_not_misled_by_what_the_last_left_in_the_store():
    assert run_on(3, meet_again, backend=None) == [[3 * 32] * 3] * 3


def come_alone(comer):
    if rank() == comer:
        make_trainer(parallel=DDP(timeout="1sec"))


@pytest.mark.parametrize("comer", [0, 1])
def test_a_process_that_nobody_joins_gives_up(comer):
    with pytest.raises(ConfigError, match="did not all meet within 1 seconds"):
        run_on(2, come_alone, comer, backend=None)


def test_a_world_size_without_a_launcher_is_explained(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="Launch with torchrun"):
        make_trainer()


def open_files_in_a_sweep(parallel):
    counts = []
    for _ in range(3):
        make_trainer(parallel=parallel).fit()
        dist.barrier()
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts


@each_strategy
@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts open files through /proc")
def test_a_sweep_over_trainers_does_not_pile_up_sockets(parallel):
    for first, _, last in run_on(2, open_files_in_a_sweep, parallel):
        assert last <= first


def train_with_caches():
    model = mlp()
    model.register_buffer("features", torch.full((2,), float(rank())), persistent=False)
    model.register_buffer("cache", torch.ones(2 + rank()), persistent=False)
    make_trainer(model).fit()
    return model.features.tolist(), len(model.cache)


def test_unsaved_buffers_start_equal_unless_they_have_grown_apart():
    assert run_on(2, train_with_caches) == [([0, 0], 2), ([0, 0], 3)]


def fail_with_what_cannot_be_pickled():
    def work():
        raise ValueError("the cause", lambda: None)

    Channel(dist.group.WORLD).on_first(work)


def test_an_error_that_cannot_be_pickled_still_reaches_the_others():
    own, other = outcomes_on(2, fail_with_what_cannot_be_pickled)
    assert "ValueError: ('the cause'" in str(own)
    assert isinstance(other, StrettoError)
    assert "the cause" in str(other)


def be_refused_by_nccl():
    def refuse(model):
        raise dist.DistBackendError("NCCL error\nncclInvalidUsage: ...\nDuplicate GPU detected : rank 0 and rank 1")

    make_trainer(optimizers=refuse)


def test_a_fault_of_nccls_own_is_not_taken_for_a_lost_process():
    for error in outcomes_on(2, be_refused_by_nccl):
        assert isinstance(error, dist.DistBackendError)
        assert "a GPU of its own" in "".join(error.__notes__)


def train_in_doubles():
    torch.set_default_dtype(torch.float64)
    try:
        losses, data = [], [(torch.ones(2, 1), torch.ones(2, 1))] * (1 + rank())
        watch = Watch(Event.BATCH_END, lambda state: losses.append(state.loss.item()))
        make_trainer(torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), train_dataloader=data, callbacks=watch).fit()
        return losses
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_process_with_no_batch_sends_the_same_type_whatever_the_default():
    first, second = run_on(2, train_in_doubles)
    assert first == second
    assert len(first) == 2
