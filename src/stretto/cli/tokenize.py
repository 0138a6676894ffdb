"""`stretto tokenize`: turns files of text into shards that `TokenFiles` reads."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console

from stretto.arguments import require
from stretto.errors import ConfigError, DataError, safe_message
from stretto.storage import Place


def tokenize(
    files: Annotated[list[str], typer.Argument(metavar="FILES", help="Plain text, JSONL, JSON, Parquet or CSV files.")],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The model whose tokenizer to use: its name on the Hugging Face Hub, or its folder."
        ),
    ],
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder for the shards.")],
    column: Annotated[str, typer.Option(metavar="NAME", help="The column that holds a row's text.")] = "text",
    shard_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The number of tokens in a shard.")
    ] = 100_000_000,
) -> None:
    """Tokenize text files into shards for pretraining.

    Read the shards with stretto.data.TokenFiles.
    """
    for package in ("transformers", "datasets"):
        require(package, "text", "`stretto tokenize`")
    from stretto.data.token_files import UNFINISHED
    from stretto.text.row_files import find_files
    from stretto.text.shards import tokenize_files, write_shards

    paths, folder = find_files(files), Place.of(output, "--output")
    with folder.explaining(f"Cannot write shards to '{folder}'"):
        _refuse_earlier_output(folder, UNFINISHED)
        arrays = tokenize_files(paths, _load_tokenizer(tokenizer), column)
        with folder.drafted() as draft:
            (draft / UNFINISHED).touch()  # Its name sorts first, so it reaches the folder before any shard does.
            if not (lengths := write_shards(_with_progress(arrays), draft, shard_tokens)):
                raise DataError("The files hold no text, so no shard was written.")
        (folder / UNFINISHED).remove()
    shards = f"{len(lengths):,} shard{'s' * (len(lengths) > 1)}"
    pattern = str(folder / "*.npy")
    typer.echo(safe_message(f"Wrote {sum(lengths):,} tokens in {shards}. Read them with TokenFiles({pattern!r}, ...)."))


def _refuse_earlier_output(folder: Place, marker: str) -> None:
    for name in folder.names():
        if name == marker or name.startswith(".draft-"):
            raise ConfigError(
                f"'{folder}' holds '{name}', from a command that is still running or was stopped. Give another "
                "--output, or delete that and any shards beside it."
            )
        if name.endswith(".npy"):
            raise ConfigError(
                f"'{folder}' already holds '{name}', which would be read together with the new shards. Give another "
                "--output, or delete the old shards."
            )


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot load the tokenizer '{name}': {error}") from error


def _with_progress(arrays: Iterator[Any]) -> Iterator[Any]:
    tokens = 0
    with Console(stderr=True).status("Tokenizing") as status:
        for array in arrays:
            tokens += len(array)
            status.update(f"Tokenized {tokens:,} tokens")
            yield array
