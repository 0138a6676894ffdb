"""Runs a module-level function on several processes, which meet on loopback as torchrun's would.

    def train(parallel):
        trainer = make_trainer(parallel=parallel)   # `rank()` says which process this is.
        trainer.fit()
        return trainer.snapshot().weights

    first, second = run_on(2, train, "fsdp")

The processes are new for each call, but are forked from a server that has imported torch, so a call costs little.
Arguments and results are pickled. If the test runs on the simulated GPU, each process has one too, and a fault on it is
that process's error. With `backend=None` the Trainer then makes a group that has NCCL's rules.
"""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests import disk, simulator
from tests.simulator import faults, steps

_PRELOADED = ["pytest", "torch._dynamo", "stretto.trainer", "stretto.algorithms", "stretto.parallel.sharded"]
# These take seconds to import, so the server has those that the chosen tests have.
_PRELOADED_IF_USED = ["transformers.modeling_utils", "peft", "torchmetrics"]


@dataclass(frozen=True)
class Died:
    """The outcome of a process that ended without returning or raising. A signal's status is negative."""

    status: int


def rank():
    return int(os.environ.get("RANK", "0"))


def fork_server():
    """The multiprocessing context for all tests. Python has one such server, which keeps its first list of modules."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED + [name for name in _PRELOADED_IF_USED if name in sys.modules])
    return context


def run_on(count, function, *arguments, **options):
    """Each rank's `function(*arguments)`. The first error of any is raised here. See `outcomes_on` for the options."""
    outcomes = _launch(count, function, arguments, until_failure=True, **options)
    for index, outcome in outcomes.items():
        if isinstance(outcome, BaseException):
            raise outcome if isinstance(outcome, Exception) else AssertionError(f"Process {index}: {outcome!r}")
        assert not isinstance(outcome, Died), f"Process {index}: {outcome}"
    return [outcomes[index] for index in range(count)]


def outcomes_on(count, function, *arguments, **options):
    """For each rank, what `function(*arguments)` returned, or the exception that it raised, or `Died`.

    Options:
        timeout: The seconds after which the processes print their stacks and are killed, and the test fails.
        backend: That of the process group that exists when `function` is called. With None there is only the
            launcher's environment, and the Trainer makes the group.
    """
    outcomes = _launch(count, function, arguments, until_failure=False, **options)
    return [outcomes[index] for index in range(count)]


def _launch(count, function, arguments, *, until_failure, timeout=120, backend="gloo"):
    context, store, call = fork_server(), _loopback_store(), pickle.dumps((function, arguments))
    simulation = simulator.is_installed(), steps.waits_are_declared
    processes, waiting, outcomes = [], {}, {}
    try:
        for index in range(count):
            ours, theirs = context.Pipe(duplex=False)
            environment = _environment(index, count, store.port)
            process = context.Process(target=_work, args=(call, environment, backend, simulation, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            waiting[ours] = index
        deadline = time.monotonic() + timeout
        while waiting:
            if time.monotonic() > deadline:
                _show_stacks(processes)
                raise AssertionError(f"Process(es) {sorted(waiting.values())} did not end in {timeout} seconds.")
            wait([*waiting, *(processes[index].sentinel for index in waiting.values())], 1)
            for pipe, index in list(waiting.items()):
                if not processes[index].is_alive() or pipe.poll():
                    outcome = outcomes[waiting.pop(pipe)] = _receive(pipe, processes[index])
                    if until_failure and isinstance(outcome, (BaseException, Died)):
                        return outcomes
        return outcomes
    finally:
        for process in processes:
            process.join(0 if waiting else 5)  # The last to answer may still be sending to another.
            process.kill()
            process.join()


def _loopback_store():
    """Held here, as torchrun's agent holds it, so that it outlives any rank. Left alone it would listen everywhere."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _environment(index, count, port):
    return {
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(index)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _receive(pipe, process):
    with pipe, suppress(EOFError):
        if pipe.poll():
            return pickle.loads(pipe.recv_bytes())
    process.join()
    return Died(process.exitcode)


def _show_stacks(processes):
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
            process.join(0.5)


def _work(call, environment, backend, simulation, pipe):
    gc.freeze()  # A collection would copy every page of the parent.
    gc.set_threshold(20_000)
    disk.skip_syncs()
    _wake_without_preempting()
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.register(signal.SIGUSR1)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would in a script.
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(0)
    is_simulated, steps.waits_are_declared = simulation
    try:
        if is_simulated:
            simulator.install()
        if backend is not None:
            dist.init_process_group(backend)
        function, arguments = pickle.loads(call)
        with faults.refused():
            answer = pickle.dumps(function(*arguments))
    except BaseException as error:
        answer = _pickled(error)
    pipe.send_bytes(answer)


def _wake_without_preempting():
    """Gloo's polling thread spins while another holds its lock. On few cores that doubles the time of a collective."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _pickled(error):
    story = f"On process {rank()}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(story)
    try:
        pickle.loads(answer := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(story))
    return answer
