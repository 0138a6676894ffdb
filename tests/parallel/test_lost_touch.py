"""When a process goes, the others end in time and say which it was."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from stretto import ConfigError, Event, StrettoError
from stretto.parallel import DDP, groups
from tests.processes import Died, _loopback_store, outcomes_on, rank, run_on
from tests.support import Watch, make_trainer


def fit_with(action, event=Event.AFTER_FORWARD, timeout="30min"):
    watch = Watch(event, lambda state: state.step == 2 and action())
    make_trainer(parallel=DDP(timeout=timeout), callbacks=watch).fit()


def lose_the_third():
    fit_with(lambda: rank() == 2 and os.kill(os.getpid(), signal.SIGKILL))


def test_all_name_the_process_that_was_killed_though_some_were_waiting_for_another():
    outcomes = outcomes_on(4, lose_the_third)
    assert outcomes.pop(2) == Died(-signal.SIGKILL)
    for error in outcomes:
        assert f"lost touch with process 2 on {socket.gethostname()}. It was killed" in str(error)


def wait_in_different_places():
    def evaluate_alone():
        return rank() and dist.all_reduce(torch.ones(1), group=trainer._run.parallel.group)

    trainer = make_trainer(parallel=DDP(timeout="4sec"), callbacks=Watch(Event.FIT_START, lambda _: evaluate_alone()))
    trainer.fit()


def test_no_process_is_blamed_when_all_are_waiting():
    with pytest.raises(StrettoError, match="waited for each other in different places"):
        run_on(2, wait_in_different_places)


def freeze_the_stores_host(when):
    """The first process hosts the store, as it does without torchrun."""
    store = None if rank() else _loopback_store()
    ports = [store and store.port]
    dist.broadcast_object_list(ports)
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(ports[0])

    def freeze():
        return rank() or os.kill(os.getpid(), signal.SIGSTOP)

    if when == "in a step":
        fit_with(freeze, timeout="3sec")
    make_trainer(parallel=DDP(timeout="3sec"))
    groups.STORE_SECONDS = 0
    freeze()
    make_trainer(parallel=DDP(timeout="1sec"))


@pytest.mark.parametrize(
    ("when", "kind", "words"),
    [("in a step", StrettoError, "look first at process 0"), ("between Trainers", ConfigError, "did not all meet")],
)
def test_the_others_end_when_the_stores_host_goes_silent(when, kind, words):
    with pytest.raises(kind, match=words):
        run_on(2, freeze_the_stores_host, when)


def interrupt_a_wait():
    def press_ctrl_c():
        while True:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

    def act():
        if rank() == 0:
            dist.barrier()
            threading.Thread(target=press_ctrl_c, daemon=True).start()
        else:
            dist.barrier()
            with suppress(RuntimeError):
                dist.barrier()  # Until the other has gone.

    fit_with(act)


def test_a_second_ctrl_c_ends_a_process_that_is_waiting_for_another():
    first = outcomes_on(2, interrupt_a_wait, timeout=60)[0]
    assert first == Died(130) or isinstance(first, KeyboardInterrupt)  # If it came before the wait began.


def wakeup_descriptors():
    """Of this process during the fit, of one forked then, and of this one afterwards."""
    seen = []

    def is_set():
        descriptor = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(descriptor)
        return descriptor != -1

    def look():
        if (child := os.fork()) == 0:
            os._exit(is_set())
        seen.extend([is_set(), bool(os.waitpid(child, 0)[1])])

    fit_with(look)
    return [*seen, is_set()]


def test_a_ctrl_c_that_reaches_a_forked_worker_too_is_not_counted_twice():
    assert run_on(2, wakeup_descriptors) == [[True, False, False]] * 2
