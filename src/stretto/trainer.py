"""`Trainer`: the way in. It checks its arguments and hands them to the loop."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from stretto.arguments import count, flag
from stretto.checkpoint import Checkpoints
from stretto.core.seeding import script_is_seeded, script_seed
from stretto.data import BatchSpec
from stretto.diagnosis import Diagnosis
from stretto.diagnosis.rerun import diagnose
from stretto.integrations.transformers import Tokenizer
from stretto.loop.evaluate import evaluate_loaders
from stretto.loop.fit import fit
from stretto.loop.predictions import predictions
from stretto.loop.session import noting_step
from stretto.optim import LossScaleOptions
from stretto.parallel import DDP, FSDP, Mesh, Precision, as_precision, choose_device
from stretto.parallel.options import as_options
from stretto.phase import Phase, checked_objective
from stretto.plugins.listing import list_plugins
from stretto.reporting.summary import summary
from stretto.run.build import build
from stretto.run.export import chosen_weights, export
from stretto.run.settings import (
    Settings,
    checked_batch_spec,
    checked_checkpoints,
    checked_companions,
    checked_compile,
    checked_config,
    checked_eval_limit,
    checked_evaluators,
    checked_init,
    checked_loss_over,
    checked_model,
    checked_phases,
    checked_seed,
    checked_stall,
    checked_tokenizer,
    instance_of,
)
from stretto.schedules import ComposableScheduler, Schedule, as_schedulers
from stretto.scoring.tally import checked_metrics
from stretto.state import Algorithm, Callback, Chain, State
from stretto.state.snapshots import Snapshot
from stretto.storage import Place
from stretto.time import TimeLike, Timestamp, parse_time

_Optimizers = Optimizer | Sequence[Optimizer]
_Scheduler = Schedule | ComposableScheduler
_Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]


class Trainer:
    """Trains, evaluates and runs a model. To fit, it needs `optimizers`, `train_dataloader` and `max_duration`.

    Args:
        model: Any module. It is moved to the device and trained in place. One on the meta device is filled after it
            is sharded: from a checkpoint or `weights_from`, else by its modules' own initialisers and `init`.
        tokenizer: A Hugging Face tokenizer or processor. It is stored once in the `run_dir`, and goes into every folder
            that is exported.
        init: For a model on the meta device: called with each module, as by `model.apply`, to give it values.
        loss: `loss(outputs, targets)`, a mean. Without it: the model's `loss` method, else `outputs["loss"]`.
        loss_over: How a split batch's gradient is found. `"auto"` chooses between `"terms"`, which weights each
            microbatch by its loss terms, and `"batch"`, which runs the loss on the whole global batch. `"microbatch"`
            takes each microbatch's loss separately, and weights it by its samples.
        objective: In place of `loss`: `objective(model, batch, state)` calls the model itself, and returns the loss.
        phases: In place of `loss` and `optimizers`: several objectives that take turns on each batch.
        companions: By name, modules that the loss uses and nothing trains, such as a teacher.
        optimizers: One, several over disjoint parameters, or a function that makes them from the model.
        schedulers: Schedules from `stretto.schedules`, or torch's in a `ComposableScheduler`. Several multiply.
        train_dataloader: A `Loader`, a `DataLoader`, or any iterable of batches.
        eval_dataloader: One loader, or a dict of named ones.
        max_duration: Where the run ends, counted from its very start, such as `"10ep"` or `"3e9tok"`.
        eval_interval: How often to evaluate. The end of the run is always evaluated.
        eval_limit: How much of each loader an evaluation during `fit` reads, such as `"50ba"`, `"1000sp"` or
            `"1e6tok"`. `evaluate()` reads all of it.
        metrics: By name: functions `(outputs, targets) -> number`, or objects with `update`, `compute` and `reset`.
            A function that is a mean over samples is taken batch by batch, and any other once, on all the outputs.
        train_metrics: Like `metrics`, on the training batches since the last log line, as `train/<name>`. They see the
            targets as loaded.
        evaluators: By name, functions `(model, state, logger)` that each evaluation calls for a number, a `Mean` or a
            dict of them.
        eval_loss: False for a model that has no loss in eval mode.
        grad_accum: How many microbatches each batch is split into. One loader batch is always one optimizer step.
            `"auto"` splits more finely whenever memory runs out.
        batch_spec: How to count and split batches that the defaults misjudge.
        precision: `"fp32"`, `"tf32"`, `"bf16"`, `"fp16"`, or `"amp"`: bf16 where the device has it, else fp16, or fp32
            on a CPU. The default is fp32, or autocast for a half-precision model, whose trained weights become fp32.
            `"bf16-true"` keeps bfloat16 weights, for an optimizer that is made for them.
        scaler: How the loss scale moves in fp16.
        algorithms: Plug-ins that change the run. Their order in the list means nothing; a `Chain` gives one.
        callbacks: Plug-ins that watch it.
        audit: Which calls of a plug-in are checked for undeclared writes in place: its first three, all, or none.
            `"off"` also turns off the check that split batches are weighted rightly.
        run_dir: A path or an fsspec URL where the run is saved, and resumed from. Without it nothing is written.
        checkpoints: When to save, what to keep and where to start.
        config: The experiment's own settings, as plain JSON. They are recorded, and compared on a resume.
        seed: Fixes data order, augmentation, dropout and plug-in randomness. By default it is the script's
            `torch.manual_seed`. A script that sets none resumes with the seed that its run began with.
        device: `"auto"` takes CUDA, else MPS, else the CPU.
        parallel: How the processes of `torchrun` share the model: `"ddp"`, the default, `"fsdp"`, or a `Mesh`.
        compile: Whether to compile the forward pass and the loss with torch.compile. `"blocks"` compiles each
            repeated block once, which starts far sooner on a deep model.
        replay: Whether to record the step as CUDA graphs, once for each shape of batch, and replay it.
        speedups: Whether to leave out work that can't change the result: padding, prefixes that rows share, and
            logits that no label reads.
        iteration_length: Groups epochs or tokens into iterations.
        log_interval: How often metrics are read from the device and written.
        progress: Whether to show a live bar on a terminal, and plain lines elsewhere.
        stall: After this long with nothing advancing, each process says what it waits for and prints its stacks.
    """

    def __init__(
        self,
        *,
        model: nn.Module,
        tokenizer: Tokenizer | None = None,
        init: Callable[[nn.Module], object] | None = None,
        loss: Callable[..., Any] | None = None,
        loss_over: Literal["auto", "terms", "batch", "microbatch"] = "auto",
        objective: Callable[..., Any] | None = None,
        phases: Sequence[Phase] | None = None,
        companions: Mapping[str, nn.Module] | None = None,
        optimizers: _Optimizers | Callable[[nn.Module], _Optimizers] | None = None,
        schedulers: _Scheduler | Sequence[_Scheduler] | None = None,
        train_dataloader: Iterable[Any] | None = None,
        eval_dataloader: _Loaders | None = None,
        max_duration: TimeLike | None = None,
        eval_interval: TimeLike = "1ep",
        eval_limit: TimeLike | None = None,
        metrics: Mapping[str, Any] | None = None,
        train_metrics: Mapping[str, Any] | None = None,
        evaluators: Mapping[str, Callable[..., Any]] | None = None,
        eval_loss: bool = True,
        grad_accum: int | Literal["auto"] = 1,
        batch_spec: BatchSpec | None = None,
        precision: Precision | str | None = None,
        scaler: LossScaleOptions | None = None,
        algorithms: Algorithm | Chain | Iterable[Algorithm | Chain] = (),
        callbacks: Callback | Iterable[Callback] = (),
        audit: Literal["first", "strict", "off"] = "first",
        run_dir: str | os.PathLike[str] | None = None,
        checkpoints: Checkpoints | None = None,
        config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: str | torch.device = "auto",
        parallel: Literal["auto", "ddp", "fsdp"] | DDP | FSDP | Mesh = "auto",
        compile: bool | Literal["blocks"] = False,
        replay: bool = False,
        speedups: bool = True,
        iteration_length: TimeLike | None = None,
        log_interval: TimeLike = "10ba",
        progress: bool = True,
        stall: TimeLike | None = "10min",
    ) -> None:
        device = choose_device(device)
        settings = Settings(
            model=checked_model(model),
            tokenizer=checked_tokenizer(tokenizer),
            init=checked_init(init),
            loss=loss,
            loss_over=checked_loss_over(loss_over),
            objective=None if objective is None else checked_objective(objective, "objective"),
            phases=checked_phases(phases),
            companions=checked_companions(companions),
            optimizers=optimizers,
            schedulers=as_schedulers(schedulers),
            train_dataloader=train_dataloader,
            eval_dataloader=eval_dataloader,
            max_duration=None if max_duration is None else parse_time(max_duration, "max_duration"),
            eval_interval=parse_time(eval_interval, "eval_interval"),
            eval_limit=checked_eval_limit(eval_limit),
            metrics=checked_metrics(metrics),
            train_metrics=checked_metrics(train_metrics, "train_metrics"),
            evaluators=checked_evaluators(evaluators),
            eval_loss=flag(eval_loss, "eval_loss"),
            grad_accum="auto" if grad_accum == "auto" else count(grad_accum, "grad_accum"),
            batch_spec=checked_batch_spec(batch_spec, train_dataloader, grad_accum),
            precision=None if precision is None else as_precision(precision),
            scaler=instance_of(LossScaleOptions, scaler or LossScaleOptions(), "scaler"),
            plugins=list_plugins(algorithms, callbacks),
            audit=audit,
            run_dir=None if run_dir is None else Place.of(run_dir, "run_dir"),
            checkpoints=checked_checkpoints(checkpoints, run_dir),
            config=checked_config(config),
            seed=script_seed() if seed is None else checked_seed(seed),
            seed_is_given=seed is not None,
            seed_from_script=seed is None and script_is_seeded(),
            device=device,
            parallel=as_options(parallel),
            compile=checked_compile(compile),
            replay=flag(replay, "replay"),
            speedups=flag(speedups, "speedups"),
            iteration_length=None if iteration_length is None else parse_time(iteration_length, "iteration_length"),
            log_interval=parse_time(log_interval, "log_interval"),
            progress=progress,
            stall=checked_stall(stall),
        )
        self._run, self._checkpointer = build(settings)

    @property
    def state(self) -> State:
        """The run's settings, time, batch and optimizers."""
        return self._run.state

    def fit(self) -> Timestamp:
        """Train until `max_duration` or a request to stop, and return the time reached. Call it again to carry on."""
        fit(self._run, self._checkpointer)
        return self._run.state.timestamp

    def evaluate(
        self, dataloader: _Loaders | None = None, *, weights: Literal["best", "raw"] | None = None
    ) -> dict[str, float]:
        """The loss, metrics and evaluators' results by name, on `dataloader` or else on the `eval_dataloader`.

        The names are `eval/loss` and so on, or for a dict of loaders `eval/<name>/loss`. `weights="best"` uses the best
        checkpoint's weights, and `"raw"` the model as it is, with no averaging. The training weights stay as they were.
        """
        with noting_step("evaluate", self._run.saved.clock), self._run.stall.watching():
            return evaluate_loaders(self._run, dataloader, chosen_weights(weights, self._checkpointer))

    def predict(
        self, dataloader: Iterable[Any], *, weights: Literal["best", "raw"] | None = None, seed: int | None = None
    ) -> list[Any]:
        """The model's outputs for each batch, in order, on the CPU.

        `weights` is as for `evaluate`. The loader's and the model's random draws follow `seed`, by default the run's.
        """
        return list(self._predictions(dataloader, weights, seed, all_at_once=True))

    def predictions(
        self, dataloader: Iterable[Any], *, weights: Literal["best", "raw"] | None = None, seed: int | None = None
    ) -> Iterator[Any]:
        """An iterator over what `predict` would list, in constant memory. It runs up to 64 batches ahead.

        Between two items, the model, the gradient mode and the random generators are as the caller left them.
        """
        return self._predictions(dataloader, weights, seed, all_at_once=False)

    def _predictions(self, dataloader: Any, weights: Any, seed: int | None, all_at_once: bool) -> Iterator[Any]:
        seed = self._run.settings.seed if seed is None else checked_seed(seed)
        return predictions(self._run, dataloader, chosen_weights(weights, self._checkpointer), seed, all_at_once)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        best: bool = False,
        module: str | None = None,
        merge: bool = False,
        companion: str | None = None,
    ) -> None:
        """Write the evaluation weights, and check them by reading them back.

        A `path` that ends in `.safetensors` is one file. Any other is a folder, which holds what the model's library
        would have saved, and the tokenizer. It replaces an earlier export there, and leaves other files alone.
        With `best`, the weights are those of the run's best checkpoint; the model keeps its own. `module` names the
        one submodule to write, and `merge` folds a PEFT model's adapters into their base. `companion` names one of the
        `companions`, such as a teacher, to write in place of the model.
        """
        with noting_step("export", self._run.saved.clock):
            export(self._run, self._checkpointer, path, flag(best, "best"), module, companion, flag(merge, "merge"))

    def diagnose(self, step: int, *, run_dir: str | os.PathLike[str] | None = None) -> Diagnosis:
        """Run `step` again from a checkpoint or the start, and find its worst samples and first non-finite layer.

        The run's folder and this Trainer stay as they were, and no callback is called. `run_dir` is for a Trainer that
        was built without one, as it must be while another process is training there.
        """
        folder = self._run.settings.run_dir if run_dir is None else Place.of(run_dir, "run_dir")
        return diagnose(self._run, count(step, "step"), folder, self._run.settings.checkpoints)

    def explain(self) -> str:
        """The plan as text: each event's algorithms in order and why, and what is split, sped up and compiled."""
        step = self._run.step
        lines = [
            line
            for phase in step.phases
            for line in (*step.prepare.explain(phase), *step.speedups.explain(phase), *phase.calls.explain())
        ]
        return "\n".join([self._run.plugins.explain(), *lines, *step.runner.explain()])

    def summary(self, depth: int = 2) -> str:
        """A table of the modules, down to `depth`, with their parameters, trained share, types and modes."""
        saved = self._run.saved
        return summary(saved.models, saved.optimizers, count(depth, "depth", least=0))

    def snapshot(self) -> Snapshot:
        """A CPU copy from between two steps: `.weights` by name, and their `.timestamp`. Any thread may call it."""
        return self._run.snapshots.take()
