"""`stretto train`, `check`, `tune` and `diagnose`: the commands that build a Trainer from a run file."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stretto.checkpoint.lock import locked
from stretto.cli.run_file.document import RESOLVED, Document, read_document
from stretto.cli.run_file.problems import Problems
from stretto.errors import safe_message
from stretto.storage import Place

if TYPE_CHECKING:
    from stretto import State, Trainer
    from stretto.cli.run_file.building import Builder

RunFile = Annotated[
    Path, typer.Argument(metavar="RUN.yaml", help="A YAML file whose keys are the Trainer's arguments.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Settings to override, such as optimizers.lr=3e-4."),
]
Processes = Annotated[int, typer.Option(metavar="N", min=1, help="How many processes to start: one per GPU.")]


def train(
    run_file: RunFile,
    overrides: Overrides = None,
    nproc: Processes = 1,
) -> None:
    """Train from a run file, or resume its run.

    A run file can import and call any Python code, so trust it only as you would a script.
    """
    builder = _load(run_file, overrides)  # Before any launch, so that mistakes are reported once.
    if nproc > 1:
        from stretto.cli.launch import launch

        raise typer.Exit(launch(nproc, ["train", "--", str(run_file), *(overrides or ())]))
    start_run(builder, builder.arguments()).fit()


def start_run(builder: "Builder", arguments: Mapping[str, Any]) -> "Trainer":
    """Builds the Trainer, which resumes the run or refuses its folder, and saves the run file in that folder."""
    trainer = builder.trainer(arguments)
    if arguments.get("run_dir") is not None and trainer.state.rank == 0:
        _save(builder.document, Place.of(arguments["run_dir"], "run_dir"), trainer.state)
    return trainer


def _load(run_file: Path, overrides: list[str] | None) -> "Builder":
    """Reads the run file with its overrides, imports the user's modules and checks the file."""
    problems = Problems()
    document = read_document(run_file, overrides or (), problems)
    from stretto.cli.run_file.building import Builder  # Only now, so that invalid YAML doesn't wait for torch.

    return Builder(document, problems)


def _save(document: Document, folder: Place, state: "State") -> None:
    """Writes `resolved.yaml` for a run that will train. A refused, live or finished run keeps its old file."""
    with folder.explaining(f"run_dir '{folder}' can't be written"):
        if state.elapsed < 1 or not (folder / RESOLVED).exists():
            folder.make_folder()
            with locked(folder):
                document.save_resolved(folder)


def check(run_file: RunFile, overrides: Overrides = None) -> None:
    """Test a run file with a few steps and an evaluation.

    It validates the file and prints what each step will do. Every call of a plug-in is checked for changes that it did
    not declare. Nothing is written.
    """
    with _no_bytecode():
        builder = _load(run_file, overrides)
        from stretto.cli.trial import Trial

        trial = Trial(builder.arguments())
        trainer = builder.trainer(trial.arguments)
        trial.check_plan(trainer.state)
        print(safe_message(trainer.explain()), end="\n\n", flush=True)
        trainer.fit()
    print(safe_message(f"\n{run_file} works: {trial.verdict(trainer.state)}"))


def tune(
    run_file: RunFile,
    overrides: Overrides = None,
    rounds: Annotated[
        int, typer.Option(metavar="N", help="How many times to time each option. More rounds can detect smaller gains.")
    ] = 15,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="An option not to try, such as compile or bf16. You can give --skip several times."
        ),
    ] = None,
) -> None:
    """Find the options that make a run file's training faster.

    It times options such as compile and bf16 on a copy of the job, and checks that they give the same losses. Then it
    prints the lines to add to the file. The run's folder is not changed.
    """
    with _no_bytecode():
        builder = _load(run_file, overrides)
        from stretto.tuning import find_fastest

        find_fastest(rounds=rounds, skip=skip or (), **builder.arguments())


def diagnose(
    run_file: RunFile,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="The number of the step, as in the log.")],
    overrides: Overrides = None,
    nproc: Annotated[int, typer.Option(metavar="N", min=1, help="How many processes the run was trained with.")] = 1,
) -> None:
    """Run a past step again, to see what went wrong in it.

    It lists the samples with the highest loss, and names the first layer that gave NaN or infinity. Nothing is written,
    so you can use it while the run is still training.
    """
    with _no_bytecode():
        builder = _load(run_file, overrides)
        from stretto import Checkpoints
        from stretto.cli.launch import launch
        from stretto.diagnosis import rerun
        from stretto.run.trial import without_run_dir

        if nproc > 1:
            raise typer.Exit(launch(nproc, ["diagnose", f"--step={step}", "--", str(run_file), *(overrides or ())]))
        arguments = builder.arguments()
        folder, policy = arguments.get("run_dir"), arguments.get("checkpoints")
        trainer = builder.trainer(without_run_dir(arguments) | {"callbacks": ()})
        place = None if folder is None else Place.of(folder, "run_dir")
        found = rerun.diagnose(trainer._run, step, place, policy or Checkpoints(), keep=False)
    if trainer.state.rank == 0:
        print(safe_message(str(found)))


@contextmanager
def _no_bytecode() -> Iterator[None]:
    """Keeps Python from writing __pycache__ beside the user's modules."""
    earlier, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = earlier
