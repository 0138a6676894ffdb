"""Distil the model that banking77.py exported into its first layer, and train that student alone as the control."""

import argparse
from pathlib import Path

import banking77
import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stretto import Checkpoints, Trainer
from stretto.algorithms import GradientClipping
from stretto.schedules import Linear


def distil(model, batch, state):
    """The labels' loss, and the distance from the teacher's answers (Hinton et al., 2015) as the temperature falls."""
    heat = 4 - 2 * float(state.elapsed)
    student, teacher = model(**batch), state.companions["teacher"](**batch)
    said, taught = ((each.logits / heat).log_softmax(1) for each in (student, teacher))
    return {"labels": student.loss, "teacher": F.kl_div(said, taught, reduction="batchmean", log_target=True) * heat**2}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv and test.csv")
    parser.add_argument("--teacher", default="runs/banking77/best")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/distil"), help="the folder of the two runs")
    parser.add_argument("--duration", default="1ep")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    teacher = AutoModelForSequenceClassification.from_pretrained(options.teacher)
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    intents = [intent for _, intent in sorted(teacher.config.id2label.items())]
    splits = *banking77.split(banking77.read(options.data / "train.csv")), banking77.read(options.data / "test.csv")
    train, held_out, test = (banking77.make_loader(rows, tokenizer, intents) for rows in splits)
    metrics = {"accuracy": banking77.accuracy}

    def score(name, folder):
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        accuracy = Trainer(model=model, metrics=metrics).evaluate(test)["eval/accuracy"]
        print(f"{name}: test accuracy {accuracy:.2%} with {model.num_parameters():,} parameters")

    score("teacher", options.teacher)
    for name, teaching in {"alone": {}, "distilled": {"objective": distil, "companions": {"teacher": teacher}}}.items():
        student = AutoModelForSequenceClassification.from_pretrained(options.teacher, num_hidden_layers=1)
        trainer = Trainer(
            model=student,
            optimizers=torch.optim.AdamW(student.parameters(), lr=options.lr),
            schedulers=Linear(warmup="0.1dur"),
            train_dataloader=train,
            eval_dataloader=held_out,
            metrics=metrics,
            max_duration=options.duration,
            algorithms=[GradientClipping(1.0)],
            run_dir=options.run_dir / name,
            checkpoints=Checkpoints(keep=1, best="eval/accuracy", mode="max"),
            seed=options.seed,
            **teaching,
        )
        trainer.fit()
        trainer.export(options.run_dir / name / "best", best=True)
        score(name, options.run_dir / name / "best")


if __name__ == "__main__":
    main()
