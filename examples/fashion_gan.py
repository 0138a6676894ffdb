"""Train a small convolutional GAN on Fashion-MNIST. `stretto report RUN_DIR` shows its samples, step by step."""

import argparse
from pathlib import Path

import fashion_data
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Loader, Phase, Trainer
from stretto.algorithms import EMA

NOISE = 64


def make_model():
    torch.manual_seed(0)
    generator = nn.Sequential(
        *(nn.Linear(NOISE, 64 * 7 * 7, bias=False), nn.Unflatten(1, (64, 7, 7)), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Sigmoid()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 1)),
    )
    return nn.ModuleDict({"generator": generator, "critic": critic})


def draw(model, count):
    return model["generator"](torch.randn(count, NOISE, device=next(model.parameters()).device))


def critic_loss(model, batch, state):
    real, fake = batch[0], draw(model, len(batch[0]))
    return F.softplus(-model["critic"](real)).mean() + F.softplus(model["critic"](fake)).mean()


def generator_loss(model, batch, state):
    return F.softplus(-model["critic"](draw(model, len(batch[0])))).mean()


def told_apart(real, fake):
    """The share of the images whose nearest neighbour is of their own kind: a half, for a perfect generator."""
    images = torch.cat([real, fake]).flatten(1)
    nearest = torch.cdist(images, images).fill_diagonal_(torch.inf).argmin(1)
    is_real = torch.arange(len(images), device=images.device) < len(real)
    return (is_real[nearest] == is_real).float().mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER, help="the folder of the IDX files")
    parser.add_argument("--run-dir", default="runs/gan")
    parser.add_argument("--duration", default="1ep")
    options = parser.parse_args(arguments)
    train_set, test_set = fashion_data.load(options.data)
    unseen = test_set[:2000][0]

    def judge(model, state, logger):
        fake = draw(model, len(unseen))  # From the same noise at each evaluation.
        logger.log_images("samples", fake[:64])
        return told_apart(unseen.to(fake), fake)

    def adam(part):
        return torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.5, 0.999))

    model = make_model()
    trainer = Trainer(
        model=model,
        phases=[
            Phase("critic", critic_loss, adam(model["critic"])),
            Phase("generator", generator_loss, adam(model["generator"])),
        ],
        train_dataloader=Loader(train_set, batch_size=64, shuffle=True),
        evaluators={"told_apart": judge},
        eval_interval="0.1dur",
        max_duration=options.duration,
        algorithms=[EMA(0.99, module="generator")],
        run_dir=options.run_dir,
    )
    trainer.fit()
    print(f"Generated images told from test images: {trainer.evaluate()['eval/told_apart']:.1%}")
    print(f"Training images told from test images:  {told_apart(unseen, train_set[: len(unseen)][0]):.1%}")


if __name__ == "__main__":
    main()
