"""`Rollouts`: a stream of completions that the model samples and reward functions score."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from stretto import arguments
from stretto.core.rewind import Rewind
from stretto.core.seeding import CPU, script_seed
from stretto.data.batch import IGNORE_INDEX, move
from stretto.data.order import DatasetOrder
from stretto.data.stream import Stream, StreamFeed
from stretto.errors import CheckpointError, ConfigError, DataError, noting
from stretto.integrations.generation import (
    decode,
    encode_prompts,
    end_tokens,
    generate,
    is_chat,
    text_tokenizer,
    with_prompt,
)
from stretto.parallel.gathering import gathered
from stretto.state import Logger
from stretto.text.log_probs import token_log_probs
from stretto.text.rewards import RewardFunction, group_advantages, named_rewards, score, total_reward
from stretto.text.sources import read_rows

Batch = dict[str, Any]

# A model's own generation config is made for chatting. Training must sample from the distribution that it scores.
_SAMPLING = {"max_new_tokens": 512, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_UNSET = ("min_p", "no_repeat_ngram_size", "stop_strings", "max_time")
_REFUSED = {
    "do_sample": "It always samples.",
    "num_beams": "It always samples.",
    "num_return_sequences": "Pass generations.",
    "num_generations": "Pass generations.",
    "num_iterations": "Pass updates.",
    "max_length": "Pass max_new_tokens.",
    "max_completion_length": "Pass max_new_tokens.",
    "max_time": "Pass max_new_tokens.",
    "generation_config": "Pass its settings one by one, such as temperature=0.8.",
    "stop_strings": "Pass the tokens that end a completion, as eos_token_id.",
    "stopping_criteria": "Pass the tokens that end a completion, as eos_token_id.",
}
_TABLE_EVERY, _TABLE_ROWS = 10, 16


class Rollouts(Stream):
    """The training data for `GRPO`: completions that the model samples, with the rewards that your functions give them.

    The model samples a group of completions for each prompt, with its weights as they are after the latest update. An
    epoch uses each prompt once, in a shuffled order. Some completions from every tenth round of sampling are logged as
    a table.

    Args:
        model: The causal language model that is being trained.
        tokenizer: Its tokenizer.
        prompts: One or more files, a `datasets.Dataset`, or a list of dicts. Each row's `"prompt"` is a text or a list
            of messages.
        rewards: A reward function, or a list or dict of functions whose rewards are added up. As in TRL, each is called
            with the keywords `prompts`, `completions`, `completion_ids` and the names of the other columns, so end its
            parameters with `**kwargs`. Each of those is a list with an item for each completion. The function returns a
            number for each completion, or None for one that it does not apply to.
        batch_size: The number of prompts in a step, over all processes. A step has `batch_size * generations` rows.
        generations: The number of completions for each prompt.
        updates: How many steps train on each batch of completions.
        columns: Tells which of your columns to use for each expected name. `{"prompt": "question"}` reads the column
            `question` as `prompt`.
        **options: Options for the model's `generate`, such as `max_new_tokens`, which is 512 by default, and
            `temperature`, which is 1.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        prompts: Any,
        rewards: RewardFunction | Sequence[RewardFunction] | Mapping[str, RewardFunction],
        *,
        batch_size: int,
        generations: int = 8,
        updates: int = 1,
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(())
        if not hasattr(model, "generate") or getattr(model.config, "is_encoder_decoder", False):
            raise ConfigError(f"Rollouts needs a causal language model, but got a {type(model).__name__}.")
        for name in options.keys() & _REFUSED.keys():
            raise ConfigError(f"Rollouts doesn't take {name}. {_REFUSED[name]}")
        self.model, self.tokenizer, self.rewards = model, text_tokenizer(tokenizer), named_rewards(rewards)
        self.batch_size = arguments.count(batch_size, "Rollouts' batch_size")
        self.generations = arguments.count(generations, "Rollouts' generations", least=2)
        self.updates = arguments.count(updates, "Rollouts' updates")
        self.options: dict[str, Any] = dict.fromkeys(_UNSET) | _SAMPLING | options
        self.options["temperature"] = arguments.positive(self.options["temperature"], "Rollouts' temperature")
        arguments.count(self.options["max_new_tokens"], "Rollouts' max_new_tokens")
        self.prompts = read_rows(prompts, columns)
        self._columns: dict[str, None] = {}  # A reward function gets each, even if no row of its batch has it.
        for index, row in enumerate(self.prompts):
            if (sample := with_prompt(row)) is None or not sample["prompt"]:
                raise DataError(
                    f'{self.prompts.where(index)}: The row has no "prompt", which is a text or a list of messages. Its '
                    f'columns are {list(row)}. To use one of those, pass columns={{"prompt": "its name"}}.'
                )
            self._columns |= dict.fromkeys(name for name in sample if name != "prompt")

    def __iter__(self) -> Iterator[Any]:
        feed = StreamFeed(self, seed=script_seed(), name="train_dataloader", rank=0, world_size=1, device=CPU)
        return iter(self._source_for(feed))

    def _source_for(self, feed: StreamFeed) -> "_Position":
        return _Position(self, feed)

    def _roll_out(
        self, indices: Sequence[int], with_log_probs: bool, logger: Logger, table: str | None
    ) -> Batch | None:
        """Sample and score completions for these prompts. Under FSDP every process must call it, even with none."""
        samples = [with_prompt(self.prompts[index]) or {} for index in indices]
        with gathered([self.model]), Rewind([self.model], buffers="in place").undoing():
            if not samples:
                return None
            self.model.eval()
            device = next(self.model.parameters()).device
            with noting(f"Raised for the prompts at {'; '.join(map(self.prompts.where, indices[:4]))}."):
                encoded = encode_prompts(self.tokenizer, samples, "left")
            inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
            options = self.options | {"do_sample": True, "num_return_sequences": self.generations}
            completions = generate(self.model, self.tokenizer, move(inputs, device), options)
            batch = self._laid_out(inputs, completions)
            if with_log_probs:
                batch["old_log_probs"] = self._log_probs(batch, device)
        return batch | self._scored(samples, completions, logger, table)

    def _laid_out(self, inputs: Mapping[str, Tensor], completions: list[list[int]]) -> Batch:
        """Each row is a prompt and then a completion, padded on the right, so that a group's rows share a prefix."""
        prompts = [ids[mask.bool()] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
        pairs = [(prompts[row // self.generations], torch.tensor(new)) for row, new in enumerate(completions)]
        rows = [torch.cat(pair) for pair in pairs]
        labels = [torch.cat([torch.full_like(prompt, IGNORE_INDEX), new]) for prompt, new in pairs]
        return {
            "input_ids": pad_sequence(rows, True, self.tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True),
            "labels": pad_sequence(labels, True, IGNORE_INDEX),
            "temperature": self.options["temperature"],
        }

    def _log_probs(self, batch: Batch, device: torch.device) -> Tensor:
        """Those of the model that sampled, a group at a time to bound the memory."""
        names = ("input_ids", "attention_mask", "labels")
        groups = zip(*(batch[name].split(self.generations) for name in names), strict=True)
        parts = (move(dict(zip(names, group, strict=True)), device) for group in groups)
        return torch.cat([token_log_probs(self.model, part, temperature=batch["temperature"]).cpu() for part in parts])

    def _scored(
        self, samples: list[dict[str, Any]], completions: list[list[int]], logger: Logger, table: str | None
    ) -> Batch:
        rows = [sample for sample in samples for _ in range(self.generations)]
        texts = decode(self.tokenizer, completions)
        shown = {"prompt": [row["prompt"] for row in rows], "completion": texts}
        given = {name: [row.get(name) for row in rows] for name in self._columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                [{"role": "assistant", "content": text}] if is_chat(row["prompt"]) else text
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": completions,
            "trainer_state": SimpleNamespace(global_step=logger._step()),
            "log_extra": lambda column, values: shown.update({column: values}),
            "log_metric": lambda name, value: logger.log_metrics({name: value}),
        }
        scores = score(self.rewards, given)
        total = total_reward(list(scores.values()))
        advantages, deviations = group_advantages(total, self.generations)
        rewards = {"reward": total} | {f"reward/{name}": values for name, values in scores.items() if len(scores) > 1}
        if table is not None:
            shown |= {name: values.tolist() for name, values in (rewards | {"advantage": advantages}).items()}
            cells = list(zip(*shown.values(), strict=True))[:_TABLE_ROWS]
            logger.log_table(table, [dict(zip(shown, row, strict=True)) for row in cells])
        ends = end_tokens(self.model, self.tokenizer, self.options)
        logged = rewards | {
            "reward_std": deviations,
            "length": torch.tensor([len(new) for new in completions]),
            "truncated": torch.tensor([new[-1] not in ends for new in completions]),
        }
        return {"advantages": advantages.float(), "logged": {name: values.float() for name, values in logged.items()}}


class _Position:
    """One feed's way through the prompts. A group stays on one process, so no rewards have to be exchanged."""

    def __init__(self, rollouts: Rollouts, feed: StreamFeed) -> None:
        self._rollouts, self._feed = rollouts, feed
        self._trains = feed.name == "train_dataloader"
        self._updates = rollouts.updates if self._trains else 1
        self._order = DatasetOrder(rollouts.prompts, self._trains, feed.seed)
        self._epoch = self._taken = self._repeats_left = 0
        self._repeated: Batch | None = None

    def __len__(self) -> int:
        return -(-self._order.length // self._rollouts.batch_size) * self._updates

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._taken, self._repeats_left, self._repeated = epoch, 0, 0, None

    def __iter__(self) -> Iterator[Batch | None]:
        self._order.begin(self._epoch)
        while self._repeats_left or self._taken < self._order.length:
            if not self._repeats_left:
                self._next_generation()
            batch, self._repeats_left = self._repeated, self._repeats_left - 1
            self._repeated = batch if self._repeats_left else None
            yield batch

    def _next_generation(self) -> None:
        feed, size = self._feed, self._rollouts.batch_size
        indices = [int(index) for index in self._order.batch_at(self._taken, size)]
        number = self._epoch * len(self) // self._updates + self._taken // size
        table = None if feed.rank or number % _TABLE_EVERY else "rollouts" if self._trains else "eval_rollouts"
        own = indices[feed.rank :: feed.world_size]
        self._repeated = self._rollouts._roll_out(own, self._updates > 1, feed.logger or Logger(), table)
        self._taken, self._repeats_left = self._taken + len(indices), self._updates

    def state_dict(self) -> dict[str, Any]:
        position = {"prompts": self._order.length, "taken": self._taken}
        return position | {"repeats_left": self._repeats_left, "repeated": self._repeated}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["prompts"] != self._order.length:
            raise CheckpointError(
                f"The run was saved with {state['prompts']} prompts, and Rollouts now has {self._order.length}. Pass "
                "the prompts as they were, or start a new run_dir with Checkpoints(weights_from=...)."
            )
        self._taken, self._repeats_left, self._repeated = state["taken"], state["repeats_left"], state["repeated"]
