"""Ready-made functions for `Trainer(evaluators=...)`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from stretto import arguments
from stretto.core.modules import submodule
from stretto.data import Feed, open_feed
from stretto.data.batch import move
from stretto.data.prompts import Sample, prompt_loader, read_prompts
from stretto.errors import ConfigError, DataError
from stretto.integrations.generation import decode, generate, text_tokenizer
from stretto.run.feeds import compare_shares
from stretto.state import Logger, State

__all__ = ["Generate"]


class _Answer(NamedTuple):
    text: str
    sample: Sample


class Generate:
    """An evaluator that generates text from prompts, scores it with your function, and logs some of it as a table.

    Pass it in `Trainer(evaluators={...})`. It works with models from transformers, with or without PEFT. With several
    processes, the prompts are divided among them.

    Args:
        prompts: A loader whose samples are texts, lists of messages, or dicts. A dict holds a `"prompt"`, `"messages"`,
            or the model's own inputs, such as `input_ids` and `pixel_values`. Its other fields, such as the right
            answer, are passed to `score`. If a sample includes an answer, marked by `labels` or as the last of its
            `"messages"`, that answer is removed from the prompt and passed to `score` as `"completion"`.
        tokenizer: A tokenizer that has a pad token, or a processor. Generation stops at its end token, and at the
            model's.
        score: A function `score(texts, samples)`. It is called once, on the first process, with a list of all the
            generated texts and a list with each one's sample, as a dict. It may return a number for each text, and
            those are averaged. It may also return one number for all the texts, or a dict of either kind.
        table: The name under which the table is logged.
        rows: How many texts the table shows.
        module: The name of the submodule that generates, if it is not the model itself.
        **options: Options for the model's `generate`, such as `max_new_tokens`.
    """

    def __init__(
        self,
        prompts: Iterable[Any],
        tokenizer: Any,
        score: Callable[[list[str], list[dict[str, Any]]], Any],
        *,
        table: str = "samples",
        rows: int = 16,
        module: str | None = None,
        **options: Any,
    ) -> None:
        if getattr(text_tokenizer(tokenizer), "pad_token_id", None) is None:
            raise ConfigError(
                "Generate needs a tokenizer that has a pad token. Set tokenizer.pad_token = tokenizer.eos_token."
            )
        if not callable(score):
            raise ConfigError(f"Generate's score must be a function of (texts, samples), but is {score!r:.60}.")
        self.prompts, self.tokenizer, self.score, self.table, self.module = prompts, tokenizer, score, table, module
        self.rows = arguments.count(rows, "Generate's rows", least=0)
        self.options = options
        if (feed := self._open(0, 1)).endless:
            raise ConfigError("Generate's prompts are endless, so it would never finish. Give it one source's Loader.")
        if feed.one_shot:
            raise ConfigError("Generate reads its prompts in each evaluation, but got an iterator. Pass a Loader.")

    def __call__(self, model: nn.Module, state: State, logger: Logger) -> float | dict[str, float] | None:
        answers = self._gather_answers(submodule(model, self.module), state)
        if state.rank != 0:
            return None
        scored = self.score([answer.text for answer in answers], [answer.sample for answer in answers])
        named = scored if isinstance(scored, Mapping) else {"score": scored}
        scores = {name: _numbers(value, len(answers)) for name, value in named.items()}
        rows = [
            {key: cell for key, cell in sample.items() if _is_plain(cell)}
            | {"generated": text}
            | {name: value[index] for name, value in scores.items() if isinstance(value, list)}
            for index, (text, sample) in enumerate(answers[: self.rows])
        ]
        logger.log_table(self.table, rows)
        means = {
            name: math.fsum(value) / len(value) if isinstance(value, list) else value for name, value in scores.items()
        }
        return means if isinstance(scored, Mapping) else means["score"]

    def _open(self, rank: int, size: int) -> Feed:
        return open_feed(prompt_loader(self.prompts), seed=0, name="Generate's prompts", rank=rank, world_size=size)

    def _gather_answers(self, model: nn.Module, state: State) -> list[_Answer]:
        """Generate on every process, and return all the answers in the loader's order."""
        topology = state._context.topology
        with closing(self._open(topology.data_rank, topology.data_size)) as feed:
            compare_shares(feed, topology, state._context.channel)
            own = [[] if batch is None else self._answers(model, batch, state) for batch in _batches(feed)]
        shares = list(dict(state._context.channel.gather((topology.data_rank, own))).values())
        answers = [answer for batches in zip_longest(*shares) for batch in batches for answer in batch or ()]
        if not answers:
            raise DataError(feed.why_empty())
        return answers

    def _answers(self, model: Any, drawn: Any, state: State) -> list[_Answer]:
        if not hasattr(model, "generate"):
            raise ConfigError(f'{type(model).__name__} has no generate method. Name the part that has: module="...".')
        inputs, samples = read_prompts(drawn, model, self.tokenizer)
        new = generate(model, self.tokenizer, move(inputs, state.device), self.options)
        texts = decode(self.tokenizer, new)
        return [_Answer(text, samples[index * len(samples) // len(texts)]) for index, text in enumerate(texts)]


def _batches(feed: Feed) -> Iterator[Any]:
    feed.start_epoch(0)
    while not feed.exhausted:
        yield feed.draw()


def _numbers(value: Any, count: int) -> float | list[float]:
    """Check that a score is one number for all the texts or a number for each, and convert it to floats."""
    value = _listed(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, list | tuple) and len(value) == count and all(isinstance(_listed(x), Real) for x in value):
        return list(map(float, value))
    raise ConfigError(
        f"Generate's score gave {value!r:.60} for {count} texts. Return a number for each, one for them all, or a "
        "dict of those."
    )


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _is_plain(cell: Any) -> bool:
    cell = list(cell.values()) if isinstance(cell, Mapping) else cell
    return all(map(_is_plain, cell)) if isinstance(cell, list | tuple) else isinstance(cell, str | int | float)
