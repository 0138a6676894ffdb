"""What is held for the length of one `fit`, and let go however it ends."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from stretto.core.seeding import repeatable_rnn_dropout
from stretto.errors import CheckpointError, ConfigError, is_pruning
from stretto.integrations.packing import documents_apart
from stretto.loop.signals import deferred_signals
from stretto.parallel import autocast, on_device
from stretto.reporting.files import PRUNED
from stretto.run.checkpointer import Checkpointer
from stretto.run.export import store_export_files
from stretto.run.half_weights import refuse_trained_half_weights
from stretto.run.run import Run
from stretto.state import RunState
from stretto.state.run_state import Requests
from stretto.time import Clock


@contextmanager
def fitting(run: Run) -> Iterator[None]:
    """Surrounds all the sessions of one `fit`, so that a signal to any process, at any moment, ends it on all."""
    requests, parallel = run.context.requests, run.parallel
    require_training_arguments(run.saved, "fit")
    _refuse_outer_autocast()
    refuse_trained_half_weights(run.settings, run.saved)
    with ExitStack() as held:
        held.enter_context(run.step.rates.owned())
        held.enter_context(run.snapshots.owned())
        held.enter_context(run.stall.watching())
        held.enter_context(deferred_signals(requests, parallel.topology.size > 1))
        held.enter_context(parallel.reporting_failures())
        yield
        requests.share_signal(parallel.channel)  # It may have come after the last step, as during the last save.


@contextmanager
def session(run: Run, checkpointer: Checkpointer | None) -> Iterator[None]:
    """Sets up the device, the run folder, the generators and the modes, until training ends or rolls back."""
    saved, current, parallel = run.saved, run.current, run.parallel
    with ExitStack() as held:
        held.enter_context(noting_step("fit", saved.clock))
        held.enter_context(run.step.source.vocabulary.explaining())
        held.callback(_tidy, run)
        current.is_fitting = True
        held.enter_context(on_device(parallel.device))
        held.enter_context(torch.enable_grad())
        held.enter_context(run.progress.shown())
        run.step.gate.refresh()
        if checkpointer is not None:
            held.enter_context(checkpointer.held())
            held.enter_context(_recorded(run, checkpointer))
            store_export_files(run, checkpointer.folder)
            checkpointer.catch_up()
        for part in run.parts.values():
            part.begin_fit(run)
        held.enter_context(saved.randomness)
        held.enter_context(repeatable_rnn_dropout(saved.models.values(), parallel.device))
        with autocast(saved.precision, parallel.device):
            in_graphs = bool(run.settings.compile or run.settings.replay)
            held.enter_context(documents_apart(saved.models.values(), in_graphs))
        held.enter_context(run.step.train_mode.entered())
        try:
            yield
        except Exception as error:
            in_forward = current.batch is not None and current.outputs is None and run.plugins.failed is None
            if in_forward and isinstance(error, (TypeError, AssertionError)):
                error.add_note(run.step.phases[0].objective.explain_call(current.batch))
            raise


@contextmanager
def noting_step(method: str, clock: Clock) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised in Trainer.{method}, after {clock.timer.counts.batch} completed step(s).")
        raise


def why_stopped(requests: Requests) -> str:
    return signal.Signals(requests.signal).name if requests.signal else requests.stop or ""


def require_training_arguments(saved: RunState, method: str) -> None:
    given = {"optimizers": saved.optimizers, "train_dataloader": saved.feed, "max_duration": saved.clock.max_duration}
    if absent := [name for name, value in given.items() if value is None or (isinstance(value, tuple) and not value)]:
        them = "them" if absent[1:] else "it"
        raise ConfigError(f"{method}() needs {' and '.join(absent)}. Pass {them} to Trainer(...).")


def _refuse_outer_autocast() -> None:
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting():
        raise ConfigError(
            "fit() was called inside torch.autocast, which keeps its casts of the weights until it ends, so the model "
            'would never see an update. Call it outside, and pass precision="bf16" or "fp16" to the Trainer.'
        )


@contextmanager
def _recorded(run: Run, checkpointer: Checkpointer) -> Iterator[None]:
    """Keep `run.json` and `metrics.jsonl`, on the one process that has them."""
    files, timer = run.files, run.saved.clock.timer
    source, checkpointer.resumed_from = checkpointer.resumed_from, None
    if source is not None and not run.finished:
        run.progress.note(f"Resuming after step {timer.counts.batch}, from '{source}'.")
    if files is None or run.finished:
        if files is not None:
            files.confirm_finished(timer.state_dict())
        yield
        return
    files.open(timer.counts.batch, None if source is None else str(source), checkpointer.rollbacks)
    try:
        run.log.rewind_media(files.flush)
        yield
        checkpointer.confirm_folder()
    except BaseException as error:
        checkpointer.settle(abandon=isinstance(error, KeyboardInterrupt))
        with suppress(CheckpointError):  # The first error is the one to report.
            checkpointer.confirm_folder()
            if is_pruning(error):
                files.close("stopped", f"{PRUNED} {error}".strip(), timer.state_dict())
            else:
                files.close("failed", f"{type(error).__name__}: {error}", timer.state_dict())
        files.abandon()
        raise
    if checkpointer.is_rolling_back and not run.context.requests.signal:
        files.close("running", None, timer.state_dict())
        return
    status, reason = ("finished", "max_duration") if run.finished else ("stopped", why_stopped(run.context.requests))
    files.close(status, reason, timer.state_dict())


def _tidy(run: Run) -> None:
    run.current.is_fitting = False
    run.parallel.close()
    run.step.gate.undo()
    run.step.runner.release()
    if run.current.are_outputs_partial:  # The script would take them for the whole outputs.
        run.current.outputs, run.current.are_outputs_partial = None, False
    run.context.requests.stop = run.current.recompute = None
    for feed in (run.saved.feed, *run.context.eval_feeds.values()):
        if feed is not None:
            feed.close()
