"""`stretto finetune`: writes the run file for a language model and a file of rows, trains it and exports the model."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from stretto.checkpoint.manifest import Manifest
from stretto.cli.export import best_name
from stretto.cli.run_file.commands import Overrides, Processes, start_run
from stretto.cli.run_file.document import document_of
from stretto.cli.run_file.problems import Problems
from stretto.cli.run_folder import RunFolder
from stretto.errors import ConfigError, safe_message
from stretto.reporting.history import as_object
from stretto.reporting.readout import number_text, repeating
from stretto.storage import Place

if TYPE_CHECKING:
    from stretto import Trainer

Method = Literal["sft", "dpo", "reward"]

_OBJECTIVES = {"sft": "SFT", "dpo": "DPO", "reward": "RewardLoss"}
_FULL_RATES = {"sft": 2e-5, "dpo": 1e-6, "reward": 1e-5}
_ADAPTER_RATE_FACTOR = 10
_CHOOSE_INPUTS = ("x-loaded.name", "x-loaded.revision", "x-loaded.subfolder", "x-data.source")
_BASELINE = "baseline.json"
_SECONDS_BETWEEN_REMINDERS = 15


def finetune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model on the Hugging Face Hub, or a folder.")],
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A JSONL, JSON, CSV or Parquet file, or a pattern that matches several."),
    ],
    run_dir: Annotated[str, typer.Option(metavar="DIR", help="The folder to save the run in and resume it from.")],
    overrides: Overrides = None,
    method: Annotated[
        Method, typer.Option(help="sft trains on chats. dpo and reward train on pairs of chosen and rejected answers.")
    ] = "sft",
    lora: Annotated[
        int | None,
        typer.Option(metavar="R", min=1, help="Train a LoRA adapter of this rank, in place of all the weights."),
    ] = None,
    bits: Annotated[
        int | None, typer.Option(metavar="4|8", help="Quantize the base model to this many bits. It needs --lora.")
    ] = None,
    nproc: Processes = 1,
) -> None:
    """Fine-tune a language model on chats or preference pairs.

    It holds out some rows for evaluation, trains on the rest, and exports the best checkpoint to DIR/model. Run the
    same command again to resume.

    The settings are saved as a run file, DIR/resolved.yaml. To change one, add it to the command as KEY.PATH=VALUE. For
    example:

    \b
      optimizers.lr=1e-4
      max_duration=3ep
      train_dataloader.batch_size=32
      x-data.max_length=1024 x-data.too_long=drop
    """
    problems = Problems()
    with _stage(f"Reading '{data}'"):
        from stretto.cli.launch import launch
        from stretto.cli.run_file.building import Builder

        run_file = _run_file(model, data, run_dir, method, lora, bits)
        if swapped := [text for text in overrides or () if text.partition("=")[0].strip() in _CHOOSE_INPUTS]:
            run_file["config"]["overrides"] = swapped
        builder = Builder(document_of(run_file, "stretto finetune", overrides or (), problems), problems)
    if nproc > 1:
        options = {"run-dir": run_dir, "method": method, "lora": lora, "bits": bits}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        raise typer.Exit(launch(nproc, ["finetune", *given, "--", model, data, *(overrides or ())]))
    with _stage(f"Loading '{model}' and tokenizing the rows"):
        arguments = builder.arguments()
        folder = Place.of(arguments["run_dir"], "run_dir")
        _refuse_foreign_model(folder)
        trainer = start_run(builder, arguments)
    _show_data(arguments)
    if trainer.state.step == 0 and trainer.state.eval_dataloader is not None:
        _record_baseline(trainer, folder)
    trainer.fit()
    has_best = getattr(arguments["checkpoints"], "best", None) is not None
    with _stage("Exporting the model"):
        trainer.export((folder / "model").location, best=has_best, merge=hasattr(arguments["model"], "peft_config"))
    if trainer.state.rank == 0:
        print(safe_message(f"{_comparison(folder) if has_best else ''}The model is in '{folder / 'model'}'."))


def _run_file(
    model: str, data: str, run_dir: str, method: Method, lora: int | None, bits: int | None
) -> dict[str, Any]:
    from stretto.cuda import is_gpu
    from stretto.parallel import choose_device
    from stretto.text.sources import read_rows

    rows, local = read_rows(data), Path(model).expanduser()
    is_alone_on_gpu = int(os.environ.get("WORLD_SIZE", "1")) == 1 and is_gpu(choose_device("auto"))
    needs_reference = method == "dpo" and lora is None
    return {
        "x-loaded": {
            "_target_": "load_model",
            "name": str(local.absolute()) if local.is_dir() else model,
            "lora": lora,
            "bits": bits,
            "task": "reward" if method == "reward" else "causal",
        },
        "x-data": {
            "_target_": "Chats" if method == "sft" else "Preferences",
            "source": str(Path(data).expanduser().absolute()),
            "tokenizer": {"_ref_": "x-loaded.tokenizer"},
            "max_length": {"_ref_": "x-loaded.tokenizer.model_max_length"},
            "held_out": min(max(len(rows) // 10, 1), 500),
        },
        "model": {"_ref_": "x-loaded.model"},
        "tokenizer": {"_ref_": "x-loaded.tokenizer"},
        "objective": {"_target_": _OBJECTIVES[method]},
        "companions": {"reference": {"_target_": "copy.deepcopy", "x": {"_ref_": "model"}}}
        if needs_reference
        else None,
        "optimizers": {
            "_target_": "torch.optim.AdamW",
            "lr": float(f"{_FULL_RATES[method] * (_ADAPTER_RATE_FACTOR if lora else 1):g}"),
            "weight_decay": 0.0,
        },
        "schedulers": {"_target_": "Cosine", "warmup": "0.05dur"},
        "algorithms": [{"_target_": "GradientClipping", "max_norm": 1.0}],
        "train_dataloader": {"_target_": "Loader", "dataset": {"_ref_": "x-data"}, "batch_size": 16, "shuffle": True},
        "eval_dataloader": {"_target_": "Loader", "dataset": {"_ref_": "x-data.held_out"}, "batch_size": 4},
        "grad_accum": "auto" if is_alone_on_gpu else 4,
        "precision": "amp",
        "max_duration": "2ep" if method == "sft" else "1ep",
        "eval_interval": "0.25dur",
        "log_interval": "5sec",
        "run_dir": run_dir,
        "checkpoints": {"best": "eval/loss", "keep": 2},
        # A resume compares these. Its own checks read only a few rows, and accept any weights of the right shapes.
        "config": {
            "method": method,
            "model": f"weights with the hash {_hash_weights(local)}" if local.is_dir() else model,
            "data": f"{len(rows)} rows with the hash {rows.fingerprint[:12]}",
        },
    }


def _hash_weights(folder: Path) -> str:
    """Tells a model from its fine-tuned versions, wherever its folder is. It reads 256 stretches of each file."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with Place(str(path)).explaining(f"'{path}' can't be read"), path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, size // 256 + 1):
                file.seek(offset)
                digest.update(file.read(16384))
    return digest.hexdigest()[:12]


def _refuse_foreign_model(folder: Place) -> None:
    with folder.explaining(f"run_dir '{folder}' can't be read"):
        if (folder / "model").exists() and not (folder / "checkpoints").names():
            raise ConfigError(
                f"The export would replace '{folder / 'model'}', which no run in '{folder}' has checkpoints for. "
                "Move it away, or choose another --run-dir."
            )


def _show_data(arguments: Mapping[str, Any]) -> None:
    rows, held_out = (getattr(arguments[name], "dataset", ()) for name in ("train_dataloader", "eval_dataloader"))
    if hasattr(rows, "show"):
        _say(f"\n{len(rows):,} rows train, and {len(held_out):,} are held out.")
        _say(f"This is the first row. The tokens between ⟦ and ⟧ are trained on.\n\n{rows.show()}\n")


def _record_baseline(trainer: "Trainer", folder: Place) -> None:
    """The results before training go in a file, because a resumed run no longer has those weights."""
    with _stage("Evaluating the model before training"):
        results = trainer.evaluate()
    if trainer.state.rank == 0:
        with folder.explaining(f"run_dir '{folder}' can't be written"):
            (folder / _BASELINE).replace(json.dumps(results, indent=2).encode() + b"\n")


def _comparison(folder: Place) -> str:
    run = RunFolder(folder.location)
    with run.reading():
        best = Manifest.read(run.store.folder / best_name(run))
        before = as_object((folder / _BASELINE).read()) if (folder / _BASELINE).is_file() else {}
    table = [("Held out", "before", f"step {best.batch:,}")]
    for name, value in sorted(best.metrics.items()):
        table.append((name, number_text(before[name]) if name in before else "", number_text(value)))
    width = max(len(name) for name, _, _ in table)
    return "".join(f"\n{name:<{width}}  {old:>10}  {new:>10}" for name, old, new in table) + "\n\n"


@contextmanager
def _stage(text: str) -> Iterator[None]:
    """Announces work that has no progress display of its own, and says so again for as long as it lasts."""
    _say(f"{text}...")
    began = time.monotonic()
    with repeating(lambda: _say(f"{text}... {time.monotonic() - began:.0f} s"), _SECONDS_BETWEEN_REMINDERS):
        yield


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        typer.echo(safe_message(text), err=True)
