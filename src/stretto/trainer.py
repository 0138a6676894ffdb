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
    """Trains, evaluates and exports a model.

    All arguments are keywords. `fit` needs `model`, `optimizers`, `train_dataloader` and `max_duration`. To
    evaluate, predict or export, a Trainer needs no optimizer and no training data.

    Lengths and intervals are written with a unit, such as `"10ep"` (epochs), `"500ba"` (optimizer steps), `"50_000sp"`
    (samples), `"3e9tok"` (tokens), `"10min"` or `"0.1dur"` (a fraction of `max_duration`). A bare number is refused,
    because it could mean epochs or steps.

    Args:
        model: The module to train. It is moved to the device and trained in place. `fit` puts the parts that it trains
            in training mode, except for normalisation layers whose parameters are frozen. A model on the meta device
            gets its weights after it has been sharded. They come from the run's checkpoint or from
            `Checkpoints(weights_from=...)`, and otherwise from each module's own initialiser and `init`.
        tokenizer: A Hugging Face tokenizer or processor. It is stored once in `run_dir`, and saved with every model
            that is exported to a folder.
        init: A function that initialises a model that was built on the meta device. It is called with each module, as
            by `model.apply`, after the module's own initialiser.
        loss: A function or a module, called as `loss(model(inputs), targets)`. It returns one number, or a tuple or
            dict of numbers that are added up and logged separately. If you leave it out, a loss module kept as
            `model.loss` is used in the same way. A model with a `loss` method is called as
            `model.loss(model(batch), batch)`. Any other model is called as `model(**batch)` and must return its
            `"loss"`, as Hugging Face models do.
        loss_over: How the gradient is computed when a batch is split over microbatches or processes. `"terms"` weights
            each microbatch's loss by the number of values that it averages, such as its labelled tokens. That is exact
            for a loss that is a mean, and other losses are refused. `"batch"` computes the loss once, on the whole
            global batch, as a contrastive loss needs. `"auto"` checks the loss and chooses between these two.
            `"microbatch"` computes each microbatch's loss separately and weights it by its samples, so the gradient may
            depend on the split.
        objective: A function to use in place of `loss` when you want to call the model yourself. It is called as
            `objective(model, batch, state)`, and returns what `loss` would. It also runs in evaluation and in checks of
            the gradient, so it should have no side effects.
        phases: Several updates to make on each batch, in order, as for the critic and the generator of a GAN. Each
            `Phase` has its own objective and optimizers, so leave out `loss`, `objective` and `optimizers`.
        companions: A dict of modules that the objective uses and no optimizer trains, such as a teacher. They are moved
            to the device and saved with the run. The objective finds them in `state.companions`.
        optimizers: An optimizer, a list of optimizers that share no parameters, or a function that takes the model and
            returns either. Only the parameters that an optimizer holds are trained, and only their gradients count in
            the gradient norm. A schedule-free optimizer is switched between `train()` and `eval()` for you.
        schedulers: A learning-rate schedule from `stretto.schedules`, or a torch scheduler wrapped in a
            `ComposableScheduler`. The schedules in a list are multiplied together.
        train_dataloader: The training data: a `Loader`, a torch `DataLoader`, or any other iterable of batches. Each
            batch is one optimizer step.
        eval_dataloader: The evaluation data: one loader, or a dict of loaders by name.
        max_duration: When training ends, such as `"10ep"` or `"3e9tok"`. It counts from the start of the run, so a
            resumed run trains only for the time that is left.
        eval_interval: How often `fit` evaluates. It also evaluates when the run reaches `max_duration`. Before the
            first step it tries one batch of each evaluation loader, so that a broken metric fails at once.
        eval_limit: How much of each loader an evaluation during `fit` reads, in batches, samples or tokens, such as
            `"50ba"`. It counts the data of all processes together. By default each loader is read to its end. The limit
            does not apply to `evaluate()` or to `evaluators`.
        metrics: A dict of evaluation metrics, each logged as `eval/<name>`. A metric is a function `(outputs, targets)`
            that returns a number, or an object with `update`, `compute` and `reset`, as in torchmetrics. A function
            that is a mean over samples or tokens, such as accuracy, is computed batch by batch. Any other function,
            such as macro F1, is called once on all the outputs, which may take up to 2 GiB.
        train_metrics: A dict like `metrics`, for the training batches. Each is logged as `train/<name>`, and covers the
            batches since the previous log line. It gets the outputs of the training pass, and the targets as they were
            loaded, before any mixing or smoothing. It can't be used with `objective` or `phases`.
        evaluators: A dict of functions for evaluations that need more than outputs and targets, such as scoring
            generated text. Each is called as `evaluator(model, state, logger)`, on every process, and returns a number,
            a `Mean` or a dict of them. The result is logged as `eval/<name>`.
        eval_loss: Whether evaluation computes the loss. Pass False for a model that returns no loss in eval mode, such
            as a torchvision detector.
        grad_accum: How many microbatches each batch is split into, to save memory. With `grad_accum=4`, a batch of 128
            runs as four microbatches of 32, and still makes one optimizer step. `"auto"` starts with whole batches, and
            doubles the number whenever a forward or backward pass runs out of memory. `"auto"` needs a single process.
        batch_spec: A `BatchSpec` that says how to count or split a batch, or where its targets are. You need one only
            where the defaults don't suit your batches.
        precision: The precision of the forward pass: `"fp32"`, `"tf32"`, `"bf16"`, `"bf16-true"`, `"fp16"` or `"amp"`.
            `Precision` describes each. By default an fp32 model runs in fp32. The trained weights of a half-precision
            model are cast to fp32, so that small updates are not lost, and its passes run under autocast where that is
            fast.
        scaler: The options of dynamic loss scaling, which is used only in fp16.
        algorithms: Plug-ins that change training, such as `GradientClipping` or `EMA`. They run in an order that
            follows from what each reads and writes, so their order in the list has no effect. Use a `Chain` to set one.
        callbacks: Plug-ins that watch training without changing it, such as `EarlyStopping` and the loggers.
        audit: How often plug-ins are checked for changing a tensor that they did not declare. `"first"` checks each
            plug-in's first three calls, and `"strict"` checks every call. `"off"` checks none, and also turns off the
            check of a tensor-parallel plan.
        run_dir: A folder or an fsspec URL for the run's log and checkpoints. If it already holds a checkpoint, the
            Trainer resumes from it. Without a `run_dir`, nothing is written.
        checkpoints: A `Checkpoints` that says when to save, which checkpoints to keep and where to start from. By
            default a run saves every ten minutes and keeps the newest three.
        config: Your own settings, as values that JSON can hold. They are recorded in `run.json` and sent to trackers. A
            resume with a different config is refused.
        seed: The seed for data order, augmentation, dropout and plug-ins. By default it is the seed that the first
            process last gave to `torch.manual_seed`, or a random one if the script sets none. A resume with a different
            seed is refused. A script that sets no seed resumes with the one that its run began with.
        device: The device to train on. `"auto"` takes CUDA if it is available, then MPS, then the CPU.
        parallel: How the model is spread over the processes that `torchrun` starts. `"auto"` and `"ddp"` keep a whole
            copy in each process, and `"fsdp"` shards it. Pass a `DDP`, an `FSDP` or a `Mesh` for more options. With one
            process this argument has no effect.
        compile: Whether to compile the forward pass and the loss with `torch.compile`. `"blocks"` compiles each kind of
            repeated block once, so a deep model starts much sooner.
        replay: Whether to record the training step as CUDA graphs and replay them, which saves the time that Python
            takes to launch kernels. Each batch shape needs its own graph, so pad to a few lengths. Without CUDA the
            step runs as usual.
        speedups: Whether to skip work that can't change the result. In transformers models, that is padding, prefixes
            that rows have in common, and logits that no label reads. Each speed-up is tried on your batch first, and is
            used only if it gives the same gradient. `explain()` says which are on.
        iteration_length: The length of an iteration, in epochs or tokens. An iteration is an optional unit of time,
            written `"2iter"`, with its own start and end events.
        log_interval: How often metrics are read from the device and written to the log.
        progress: Whether to show progress: a live bar on a terminal, and plain lines elsewhere.
        stall: How long the run may make no progress before each process prints what it is waiting for, with its stack
            traces. The run is not stopped. None turns this report off.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> from stretto import Loader
        >>> model = nn.Linear(4, 1)
        >>> data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
        >>> trainer = Trainer(
        ...     model=model,
        ...     loss=nn.MSELoss(),
        ...     optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     train_dataloader=Loader(data, batch_size=16, shuffle=True),
        ...     max_duration="2ep",
        ...     progress=False,
        ... )
        >>> int(trainer.fit().batch)
        8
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
        """The run's settings, time, batch and optimizers. Plug-ins are given a view of the same `State`."""
        return self._run.state

    def fit(self) -> Timestamp:
        """Trains until the run reaches `max_duration`, or until something requests a stop.

        Call it again to continue after a stop, or after raising `trainer.state.max_duration`.

        Returns:
            The time that the run has reached.
        """
        fit(self._run, self._checkpointer)
        return self._run.state.timestamp

    def evaluate(
        self, dataloader: _Loaders | None = None, *, weights: Literal["best", "raw"] | None = None
    ) -> dict[str, float]:
        """Computes the loss, the metrics and the evaluators' results, in eval mode and without gradients.

        The training weights are left as they were.

        Args:
            dataloader: One loader, or a dict of loaders by name. By default it is the Trainer's `eval_dataloader`.
            weights: Which weights to evaluate. By default they are the averaged weights if the run has an algorithm
                such as `EMA`, and otherwise the model's own. `"raw"` always takes the model's own. `"best"` takes those
                of the checkpoint that `Checkpoints(best=...)` kept.

        Returns:
            The results, under the keys `eval/loss` and `eval/<metric>`. For a dict of loaders the keys are
            `eval/<name>/loss` and `eval/<name>/<metric>`.
        """
        with noting_step("evaluate", self._run.saved.clock), self._run.stall.watching():
            return evaluate_loaders(self._run, dataloader, chosen_weights(weights, self._checkpointer))

    def predict(
        self, dataloader: Iterable[Any], *, weights: Literal["best", "raw"] | None = None, seed: int | None = None
    ) -> list[Any]:
        """Runs the model on each batch, in eval mode and without gradients, and returns all the outputs.

        Args:
            dataloader: The batches. They need no targets.
            weights: Which weights to use, as for `evaluate`.
            seed: The seed for the random numbers that the loader and the model draw. By default it is the run's.

        Returns:
            Each batch's outputs, in order, on the CPU. Key-value caches are left out.
        """
        return list(self._predictions(dataloader, weights, seed, all_at_once=True))

    def predictions(
        self, dataloader: Iterable[Any], *, weights: Literal["best", "raw"] | None = None, seed: int | None = None
    ) -> Iterator[Any]:
        """Returns an iterator over the items that `predict` would list, for outputs that don't fit in memory.

        The model runs up to 64 batches ahead, or fewer if their outputs are large. Between two items, and if you stop
        early, the model, the gradient mode and the random generators are as you left them. With several processes, each
        must take the same number of items.

        Args:
            dataloader: The batches. They need no targets.
            weights: Which weights to use, as for `evaluate`.
            seed: The seed for the random numbers that the loader and the model draw. By default it is the run's.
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
        """Saves the weights that evaluation uses, and checks them by reading them back.

        Args:
            path: Where to write, as a path or an fsspec URL. One that ends in `.safetensors` becomes a single file. Any
                other becomes a folder, with the Trainer's `tokenizer` and whatever the model's library would have
                saved. An earlier export in that folder is replaced, and your other files are kept.
            best: Whether to save the weights of the checkpoint that `Checkpoints(best=...)` kept. The model keeps its
                current weights.
            module: The name of one submodule to save in place of the whole model, such as `"generator"`.
            merge: Whether to merge a PEFT model's adapters into its base model, and save the result.
            companion: The name of one of the `companions`, such as a teacher, to save in place of the model.
        """
        with noting_step("export", self._run.saved.clock):
            export(self._run, self._checkpointer, path, flag(best, "best"), module, companion, flag(merge, "merge"))

    def diagnose(self, step: int, *, run_dir: str | os.PathLike[str] | None = None) -> Diagnosis:
        """Runs a past step again, to find its worst samples and the first layer that gave NaN or infinity.

        It trains up to that step from the nearest checkpoint, or from the start of the run. The run's folder and this
        Trainer are left as they were, and no callback is called.

        Args:
            step: The number of the step, counted from 1 as in the log.
            run_dir: The run's folder, if this Trainer was built without one. Do it that way while another process is
                training in the folder.
        """
        folder = self._run.settings.run_dir if run_dir is None else Place.of(run_dir, "run_dir")
        return diagnose(self._run, count(step, "step"), folder, self._run.settings.checkpoints)

    def explain(self) -> str:
        """Returns a description of what the Trainer does in each step, and why.

        It gives the order of the algorithms at each event, how batches are split, which speed-ups are on, and what is
        compiled or replayed.
        """
        step = self._run.step
        lines = [
            line
            for phase in step.phases
            for line in (*step.prepare.explain(phase), *step.speedups.explain(phase), *phase.calls.explain())
        ]
        return "\n".join([self._run.plugins.explain(), *lines, *step.runner.explain()])

    def summary(self, depth: int = 2) -> str:
        """Returns a table of the model's modules, as text.

        Each row gives a module's number of parameters, the fraction of them that is trained, their dtypes, and whether
        the module is in training or eval mode. A loss module and the companions are listed too.

        Args:
            depth: How many levels of submodules to list.
        """
        saved = self._run.saved
        return summary(saved.models, saved.optimizers, count(depth, "depth", least=0))

    def snapshot(self) -> Snapshot:
        """Copies the model's weights to the CPU, between two steps.

        Any thread may call it while `fit` is running. Under FSDP, only the training thread may, and every process must
        call it at the same step.

        Returns:
            An object with two attributes. `weights` is a dict of tensors with the names of the model's `state_dict`,
            and `timestamp` is the time at which they were copied.
        """
        return self._run.snapshots.take()
