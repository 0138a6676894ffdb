"""The fit loop: steps, and whatever falls due between them."""

from contextlib import suppress

from stretto.errors import CheckpointError, DataError, NonFiniteError
from stretto.events import Event, between
from stretto.loop.evaluate import evaluate, evaluate_unless_signalled
from stretto.loop.log_lines import report_line, write_bare_line, write_line, write_provisional_line
from stretto.loop.session import fitting, session, why_stopped
from stretto.loop.trial_evaluation import try_evaluation
from stretto.run.checkpointer import Checkpointer
from stretto.run.run import Intervals, PendingWork, Run
from stretto.run.saving import check_storable
from stretto.state import Algorithm, Callback
from stretto.time import Interval

_STATE_CHECKS = (0, 1, 31, 1023)
"""After these steps of a fit, counted from 0, the run's state is checked to be storable.

The first step makes lazy state, unless it is discarded, as it is under a loss scale that is still falling.
"""


def fit(run: Run, checkpointer: Checkpointer | None) -> None:
    """Train until `max_duration` or a request to stop. A rollback is a resume, so both give the same bits."""
    with fitting(run):
        run.verify_replays()  # If the last fit found stale steps, they are still in the model.
        while _fit_once(run, checkpointer):
            pass


def _fit_once(run: Run, checkpointer: Checkpointer | None) -> bool:
    """Train until the end, a stop or a rollback. Returns whether to go on, from the checkpoint that it went back to."""
    with session(run, checkpointer):
        if run.finished:
            run.progress.note(f'The run has finished: it reached max_duration="{run.saved.clock.max_duration}".')
            return False
        with run.plugins.closing(), run.plugins.training():
            _train(run, checkpointer)
        if checkpointer is None or not checkpointer.is_rolling_back:
            return False
        return not run.context.requests.share_signal(run.parallel.channel)


def _train(run: Run, checkpointer: Checkpointer | None) -> None:
    saved, fire = run.saved, run.plugins.fire
    run.progress.note(run.step.prepare.arithmetic())
    if run.step.runner.note is not None:
        run.progress.note(run.step.runner.note)
    if run.pending is None or run.intervals is None:
        run.intervals = _intervals(run, checkpointer)
        if run.trouble.is_on:
            run.trouble.begin(run.step.source.lead.batches)
    run.step.source.start_clock()
    run.plugins.failed = None
    over = _start(run)
    run.finite.begin()
    first_step = saved.clock.timer.counts.batch + 1
    try:
        if run.pending is not None:  # An exception or a signal cut it short.
            run.pending.saved &= checkpointer is not None and checkpointer.saved_step == first_step - 1
            if run.pending.stop is not None:
                run.context.requests.stop = run.pending.stop
            over = _after_step(run, checkpointer) or over
        if not over:
            for part in run.parts.values():
                part.begin_steps(run)
            try_evaluation(run)
        while not over:
            run.pending = None
            run.snapshots.serve()
            if not (saved.in_epoch and saved.in_iteration):
                _begin_periods(run)
            if (until := run.step.source.skips.get(saved.clock.timer.counts.batch)) is not None:
                run.step.source.pass_over(until)
                run.trouble.clear()
            _step(run)
            over = _after_step(run, checkpointer)
            if checkpointer is not None and saved.clock.timer.counts.batch - first_step in _STATE_CHECKS:
                check_storable(run)
        if checkpointer is not None:
            checkpointer.wait()
    except BaseException as error:
        _after_failure(run, error)
        raise
    if checkpointer is not None and checkpointer.is_rolling_back:
        return
    if run.pending is not None and not run.pending.postponed:
        run.pending = None
    if not run.finished:
        run.progress.note(
            f"Stopped after step {saved.clock.timer.counts.batch}. {why_stopped(run.context.requests)}".strip()
        )
    fire(Event.FIT_END)
    if run.pending is None:
        write_provisional_line(run)


def _intervals(run: Run, checkpointer: Checkpointer | None) -> Intervals:
    clock, settings = run.saved.clock, run.settings
    saves = (None, None) if checkpointer is None else (checkpointer.every, checkpointer.keep_every)
    saving, milestones = (None if period is None else Interval(period, clock) for period in saves)
    return Intervals(
        Interval(settings.eval_interval, clock), Interval(settings.log_interval, clock), saving, milestones
    )


def _start(run: Run) -> bool:
    """Fire FIT_START. Returns whether it asked to stop: a run that stopped early must not gain a step on each rerun."""
    requests = run.context.requests
    earlier = requests.stop
    run.plugins.fire(Event.FIT_START)
    asked = run.parallel.channel.gather(requests.stop if earlier is None else None)
    if reasons := [reason for reason in asked if reason is not None]:
        requests.stop = reasons[0]
    return bool(reasons)


def _step(run: Run) -> None:
    """Train on a batch and advance time. An update that was made is counted, even if a plug-in then fails."""
    clock = run.saved.clock
    run.snapshots.unsettled, run.step.source.finished = "in the middle of a step", None
    try:
        run.step.run()
        run.snapshots.unsettled = None
    finally:
        if (done := run.step.source.finished) is not None:
            clock.timer.on_batch_complete(done.samples, done.tokens, run.step.source.lap(done))
            clock.advance()
            run.pending = PendingWork(done.ends_epoch)
    if run.step.source.is_dropped:
        counts, ends_epoch = clock.timer.counts, done is not None and done.ends_epoch
        if (ends_epoch and not counts.sample_in_epoch) or (clock.finished and not counts.sample):
            raise run.step.source.feed.all_dropped()


def _after_failure(run: Run, error: BaseException) -> None:
    run.snapshots.unsettled = "after a failure in the middle of a step" if _left_half_done(run) else None
    with suppress(Exception):  # The recordings end with this fit. The next one raises what this finds.
        run.step.runner.verify()
    results = None
    if run.pending is not None:
        results, run.pending.unheeded = run.pending.unheeded, None
        run.pending.stop = run.context.requests.stop if isinstance(error, CheckpointError) else None
    with suppress(Exception):  # The first error is the one to report.
        if run.parallel.topology.size == 1:
            write_provisional_line(run, results)
        elif results is not None:  # Other processes would not be there to add their share of the rest.
            write_bare_line(run, results)


def _left_half_done(run: Run) -> bool:
    """Whether algorithms may have been part of the way through their changes to the weights."""
    plan, failed = run.plugins.plan, run.plugins.failed
    if isinstance(failed, Algorithm) and failed.name in plan.writers(Event, "parameters"):
        return True
    if run.snapshots.unsettled is None:
        return False
    if run.step.source.partly_trained:  # The model is between two phases, where no snapshot should be taken.
        return True
    if run.step.source.finished is None:
        return bool(plan.writers(between(Event.BATCH_START, Event.BEFORE_STEP), "parameters"))
    return not isinstance(failed, Callback) and bool(plan.writers(Event.AFTER_STEP, "parameters"))


def _begin_periods(run: Run) -> None:
    saved = run.saved
    if not saved.in_iteration:
        saved.in_iteration = True
        run.plugins.fire(Event.ITERATION_START)
    if not saved.in_epoch:
        run.step.source.start_epoch()
        saved.in_epoch = True
        run.plugins.fire(Event.EPOCH_START)


def _after_step(run: Run, checkpointer: Checkpointer | None) -> bool:
    """Do what is due, and roll back if that shows trouble. Returns whether the loop of steps must end."""
    if checkpointer is None or not run.trouble.is_on:
        return _do_what_is_due(run, checkpointer)
    try:
        over = _do_what_is_due(run, checkpointer)
    except NonFiniteError:
        if run.plugins.failed is not None:  # Other processes may not have raised it.
            raise
        run.log.settle()
        run.trouble.note_non_finite()
        checkpointer.roll_back()
        return True
    if run.trouble.found is None:
        return over
    checkpointer.roll_back()
    return True


def _do_what_is_due(run: Run, checkpointer: Checkpointer | None) -> bool:
    """End the step and its periods, evaluate, log and save, each if it is due. Returns whether `fit` is over."""
    clock, pending, intervals = run.saved.clock, run.pending, run.intervals
    assert pending is not None and intervals is not None
    _end_periods(run, pending)
    if run.trouble.is_on:
        run.trouble.note_step(run.step.source.lead.batches)
    if intervals.milestones is not None and intervals.milestones.due():
        pending.is_milestone = pending.save_due = True
    stop = _evaluate_if_due(run, pending, intervals.evaluation, can_postpone=checkpointer is not None)
    if checkpointer is not None and pending.postponed:
        checkpointer.save(None, pending.is_milestone)
        return True
    if not pending.rates_stepped:
        pending.rates_stepped = True
        run.step.rates.step(epoch_ended=pending.ends_epoch, metrics=pending.results)

    finished = clock.finished  # An algorithm may have answered the evaluation by changing max_duration.
    if finished or stop:
        run.verify_replays()
        run.finite.check_training_weights(meanwhile=lambda: _log_if_due(run, pending, intervals.logging, finished))
    else:
        _log_if_due(run, pending, intervals.logging, finished)

    if checkpointer is not None and intervals.saving is not None:
        checkpointer.check()
        if pending.results is not None:
            checkpointer.check_best_metric(pending.results, pending.is_milestone)
            pending.save_due |= checkpointer.is_new_best(pending.results)
        pending.save_due |= intervals.saving.due()
        pending.save_due |= (finished or stop) and not pending.saved
        if (run.trouble.needs_checkpoint and not pending.saved) or (pending.save_due and run.trouble.found is None):
            checkpointer.save(pending.results, pending.is_milestone)
            pending.saved, pending.save_due, pending.is_milestone = True, False, False
    return finished or stop


def _end_periods(run: Run, pending: PendingWork) -> None:
    saved = run.saved
    if not pending.announced:
        pending.announced = True
        run.plugins.on.batch_end()
    pending.ends_epoch = pending.ends_epoch or run.step.source.read_on() or bool(run.step.source.lead.carried)
    if pending.ends_epoch and saved.in_epoch:
        _end_epoch(run)
    if saved.clock.iteration_due:
        saved.clock.timer.on_iteration_complete()
        saved.in_iteration = False
        run.plugins.fire(Event.ITERATION_END)


def _evaluate_if_due(run: Run, pending: PendingWork, interval: Interval, can_postpone: bool) -> bool:
    """Agree on what has been requested, and evaluate if that is due. Returns whether a stop was requested."""
    requests, channel = run.context.requests, run.parallel.channel
    asked = requests.take(channel)
    pending.save_due |= asked.checkpoint
    if run.settings.evaluates:
        pending.evaluation_due |= interval.due() or run.saved.clock.finished or asked.evaluation
    if pending.evaluation_due and pending.results is None and run.settings.evaluates:
        if not (can_postpone and asked.signalled):
            pending.results = _evaluate(run, can_postpone)
        pending.postponed = pending.results is None
        pending.save_due |= pending.postponed  # Again once it has results, which may make it the best.
        asked = requests.take(channel, earlier=asked)  # What the evaluation led plug-ins to ask for.
        pending.save_due |= asked.checkpoint
    if asked.rollback and run.trouble.is_on:
        run.log.settle()  # Trouble in the steps that are still unread comes first.
        run.trouble.note_request()
    return asked.stop


def _evaluate(run: Run, can_postpone: bool) -> dict[str, float] | None:
    """Evaluate, or return None if a signal postpones that.

    If a plug-in raises on seeing the results, as `OptunaPruning` does, they are kept for a provisional line.
    """
    earlier, limit = run.saved.eval_metrics, run.settings.eval_limit
    try:
        return (evaluate_unless_signalled if can_postpone else evaluate)(run, run.context.eval_feeds, limit)
    except BaseException:
        if run.saved.eval_metrics is not earlier and run.pending is not None:
            run.pending.unheeded = run.saved.eval_metrics
        raise


def _end_epoch(run: Run) -> None:
    saved, clock = run.saved, run.saved.clock
    if clock.uses_tokens and not clock.timer.counts.token_in_epoch:
        raise DataError(
            f"{clock.uses_tokens[0]} counts tokens, but a whole epoch held none, so it would never be reached. "
            "Check the attention masks, or BatchSpec.count_tokens."
        )
    clock.timer.on_epoch_complete()
    saved.in_epoch = False
    run.plugins.fire(Event.EPOCH_END)


def _log_if_due(run: Run, pending: PendingWork, interval: Interval, finished: bool) -> None:
    pending.line_due |= interval.due() or finished or pending.results is not None
    if pending.line_due and not pending.logged:
        line = write_line(run, pending.results)
        pending.logged = True
        report_line(run, line)
