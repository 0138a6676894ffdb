"""Fine-tune a small encoder to sort banking questions into 77 intents.

The data is banking77, by PolyAI (Casanueva et al., 2020; CC BY 4.0): train.csv and test.csv from
https://github.com/PolyAI-LDN/task-specific-datasets. A tenth of the training file is held out, to choose the settings
and the best epoch on. The test file is read only with --test.
"""

import argparse
import io
import re
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch.utils.data import DataLoader, random_split

from stretto import Checkpoints, Trainer
from stretto.algorithms import GradientClipping
from stretto.schedules import Linear


def read(path, columns=("text", "category")):
    """These columns of a CSV file, as a tuple of texts for each row. The other examples use it too."""

    def cells(separator, **options):  # Every cell stays text, even "NA" or "007".
        table = pd.read_csv(io.StringIO(text), sep=separator, header=None, dtype=str, na_filter=False, **options)
        return table.map(str.strip)

    try:
        text = re.sub(r"\A[\s,;|]*\n", "", path.read_text("utf-8-sig"))  # Without blank rows above the header.
        headers = {separator: list(cells(separator, nrows=1).iloc[0].str.lower()) for separator in ",;\t|"}
        separator, header = max(headers.items(), key=lambda item: (len({*columns} & {*item[1]}), len(item[1])))
        for name in columns:
            if header.count(name) != 1:
                raise ValueError(f"its first row must name one column {name!r}, but has {header!r:.200}")
        table = cells(separator).iloc[1:]
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"Can't read {path}: {str(error).strip()}") from None
    rows = table.loc[(table != "").any(axis=1), [header.index(name) for name in columns]]
    rows = list(rows.itertuples(index=False, name=None))
    if not rows:
        raise SystemExit(f"{path} has no rows under its header.")
    if gap := next((row for row in rows if "" in row), None):
        raise SystemExit(f"In {path}, the row {gap!r:.200} has no {columns[gap.index('')]}. Fill it in or remove it.")
    return rows


def split(rows):
    return random_split(rows, [0.9, 0.1], torch.Generator().manual_seed(0))


def make_loader(rows, tokenizer, intents):
    from transformers import DataCollatorWithPadding
    from transformers.trainer_pt_utils import LengthGroupedSampler

    samples = [{**tokenizer(text, truncation=True), "labels": intents.index(intent)} for text, intent in rows]
    sampler = LengthGroupedSampler(32, samples)  # Shuffled, in batches of like length that need little padding.
    return DataLoader(samples, 32, sampler=sampler, collate_fn=DataCollatorWithPadding(tokenizer))


def accuracy(outputs, labels):
    return (outputs.logits.argmax(1) == labels).float().mean()


def main(arguments=None):
    # Imported here, so that the examples that only use read() don't need transformers.
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv and test.csv")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/banking77"))
    parser.add_argument("--duration", default="2ep")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--precision", default="amp")
    parser.add_argument("--test", action="store_true", help="score the exported model on test.csv")
    options = parser.parse_args(arguments)

    rows = read(options.data / "train.csv")
    intents = sorted({intent for _, intent in rows})
    train, held_out = split(rows)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    loader = partial(make_loader, tokenizer=tokenizer, intents=intents)

    torch.manual_seed(0)  # For the new classifier layer.
    model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(intents)))
    shared = {"metrics": {"accuracy": accuracy}, "precision": options.precision}
    trainer = Trainer(
        model=model,
        tokenizer=tokenizer,
        optimizers=torch.optim.AdamW(model.parameters(), lr=options.lr),
        schedulers=Linear(warmup="0.1dur"),
        train_dataloader=loader(train),
        eval_dataloader=loader(held_out),
        max_duration=options.duration,
        algorithms=[GradientClipping(1.0)],
        run_dir=options.run_dir,
        checkpoints=Checkpoints(keep=1, best="eval/accuracy", mode="max"),
        **shared,
    )
    trainer.fit()
    export = options.run_dir / "best"
    trainer.export(export, best=True)

    best = Trainer(model=AutoModelForSequenceClassification.from_pretrained(export), **shared)
    splits = {"held-out": held_out} | ({"test": read(options.data / "test.csv")} if options.test else {})
    for name, part in splits.items():
        print(f"{name} accuracy: {best.evaluate(loader(part))['eval/accuracy']:.2%} of {len(part):,} questions")


if __name__ == "__main__":
    main()
