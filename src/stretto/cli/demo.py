"""`stretto demo`: train a small language model with the public API, and show what it learned."""

import sys
import unicodedata
from pathlib import Path
from typing import Annotated

import typer

from stretto.cli.text_file import read_text
from stretto.errors import DataError

_FULL_RUN, _QUICK_RUN = "2000ba", "1000ba"
_FEWEST_CHARACTERS = 1000  # One full training batch, and one full validation window.
_SAMPLE_LENGTH = 400


def demo(
    text_file: Annotated[
        Path | None,
        typer.Argument(metavar="TEXT_FILE", help="The text to learn. Without one, Python's own help pages are used."),
    ] = None,
    max_duration: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help=f"How long to train, such as 500ba (steps), 2ep (epochs) or 90sec. "
            f"The default is {_FULL_RUN}, or {_QUICK_RUN} without a text file.",
        ),
    ] = None,
    run_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to record the run. Without it, nothing is written.")
    ] = None,
) -> None:
    """Train a small character-level GPT, and show its writing."""
    text = _python_help() if text_file is None else read_text(text_file)
    text = unicodedata.normalize("NFC", text)  # An accent that was saved apart from its letter is the same text.
    if len(text) < _FEWEST_CHARACTERS:
        raise DataError(
            f"'{text_file}' is too short: it has {len(text):,} characters, and one batch and a validation split need "
            f"{_FEWEST_CHARACTERS:,}. Give a longer text, or none to use the built-in one."
        )
    if max_duration is None:
        max_duration = _QUICK_RUN if text_file is None else _FULL_RUN
    loss, sample = _train(text, max_duration, run_dir)

    encoding = sys.stdout.encoding or "utf-8"  # The text may have characters that this terminal lacks.
    print(f"\nSample:\n{sample.encode(encoding, 'replace').decode(encoding)}\n\nValidation loss: {loss:.4f}")


def _python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _train(text: str, max_duration: str, run_dir: str | None) -> tuple[float, str]:
    """Returns the loss on the whole validation split, and a sample of generated text."""
    import torch

    from stretto import Loader, Trainer
    from stretto.algorithms import GradientClipping
    from stretto.cli import gpt
    from stretto.schedules import Cosine

    corpus = gpt.Corpus.from_text(text)
    torch.manual_seed(0)
    model = gpt.GPT(len(corpus.alphabet))
    trainer = Trainer(
        model=model,
        loss=gpt.next_token_loss,
        optimizers=gpt.make_optimizer(model),
        schedulers=Cosine(warmup="0.05dur", final=0.1),
        train_dataloader=Loader(gpt.RandomWindows(corpus.train), gpt.BATCH_SIZE, shuffle=True, drop_last=True),
        eval_dataloader=Loader(gpt.consecutive_windows(corpus.validation), batch_size=32),
        max_duration=max_duration,
        eval_interval="1dur",
        algorithms=[GradientClipping(1.0)],
        run_dir=run_dir,
    )
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"A GPT of {size:,} parameters, on {len(text):,} characters ({len(corpus.alphabet)} distinct)", flush=True)
    trainer.fit()

    sample = model.generate(corpus.validation[: gpt.CONTEXT], _SAMPLE_LENGTH)
    return trainer.state.eval_metrics["eval/loss"], corpus.decode(sample)
