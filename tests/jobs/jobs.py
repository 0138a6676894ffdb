"""Jobs that are more than one supervised loss, each with the plain loop that it must match."""

import copy
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Access, Algorithm, Event, Loader, Mean, Phase, Trainer

STEPS, BATCH = 6, 7  # The epoch's last batch has one sample, which leaves a second process without data.


def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def adam(part=None):
    return lambda model: torch.optim.Adam((model if part is None else model[part]).parameters(), lr=0.01, eps=1e-4)


@dataclass
class Job:
    """`turns` are (name, objective, optimizer factory, every). `after` runs after each batch."""

    model: nn.Module
    turns: list
    companions: dict = field(default_factory=dict)
    after: object = None

    def __post_init__(self):
        self.data = torch.randn(22, 4) + 1, torch.randn(22, 4), torch.rand(22, 1), torch.randint(3, (22,))

    def trainer(self, steps=STEPS, **options):
        if self.turns[0][0] is None:
            way = {"objective": self.turns[0][1], "optimizers": self.turns[0][2]}
        else:
            way = {"phases": [Phase(*turn[:3], every=f"{turn[3]}ba") for turn in self.turns]}
        defaults = {
            "train_dataloader": Loader(TensorDataset(*self.data), BATCH),
            "eval_dataloader": Loader(TensorDataset(*self.data), BATCH),
            "algorithms": [] if self.after is None else [After(self.after)],
            "max_duration": f"{steps}ba",
        }
        return Trainer(
            model=self.model, companions=self.companions, device="cpu", progress=False, **way | defaults | options
        )

    def by_hand(self):
        """The weights, and each loss over all the data."""
        optimizers = [make(self.model) for _, _, make, _ in self.turns]
        batches = list(zip(*(each.split(BATCH) for each in self.data), strict=True))
        companions = {name: each.eval().requires_grad_(False) for name, each in self.companions.items()}
        for step in range(STEPS):
            state = SimpleNamespace(step=step, companions=companions)
            for (_, objective, _, every), optimizer in zip(self.turns, optimizers, strict=True):

                def closure(objective=objective, state=state):
                    self.model.zero_grad()
                    loss = total(objective(self.model, batches[state.step % len(batches)], state))
                    loss.backward()
                    return loss

                if (step + 1) % every == 0:
                    optimizer.step(closure)
            if self.after is not None:
                self.after(self.model, companions)
        state = SimpleNamespace(step=STEPS, companions=companions)
        losses = {
            f"eval/{name}/loss" if name else "eval/loss": total(objective(self.model, self.data, state)).item()
            for name, objective, _, _ in self.turns
        }
        return self.model.state_dict(), losses


def total(loss):
    parts = loss.values() if isinstance(loss, dict) else [loss]
    return sum(part * getattr(part, "weight", 1) for part in parts)


class After(Algorithm):
    access = {Event.BATCH_END: Access(reads={"parameters"}, writes={"companions"})}

    def __init__(self, update):
        self._update = update

    def apply(self, event, state, logger):
        self._update(state.model, state.companions)


def gan(penalty=False):
    def critic_loss(model, batch, state):
        real, noise, share, _ = batch
        fake = model["generator"](noise)
        loss = F.softplus(model["critic"](fake)).mean() + F.softplus(-model["critic"](real)).mean()
        if not penalty:
            return loss
        between = torch.lerp(real, fake, share).detach().requires_grad_()
        (slope,) = torch.autograd.grad(model["critic"](between).sum(), between, create_graph=True)
        return {"game": loss, "penalty": Mean.over((slope.norm(dim=1) - 1) ** 2, weight=10)}

    def generator_loss(model, batch, state):
        return F.softplus(-model["critic"](model["generator"](batch[1]))).mean()

    model = nn.ModuleDict({"generator": net(4, 4), "critic": net(4, 1)})
    return Job(model, [("critic", critic_loss, adam("critic"), 1), ("generator", generator_loss, adam("generator"), 2)])


def wgan_gp():
    return gan(penalty=True)


def distillation():
    def objective(model, batch, state):
        heat, scores = 4 - state.step / 2, model(batch[0])
        taught = state.companions["teacher"](batch[0])
        soft = F.kl_div((scores / heat).log_softmax(1), (taught / heat).softmax(1), reduction="batchmean")
        return {"soft": soft * heat**2, "hard": F.cross_entropy(scores, batch[3])}

    teacher = nn.Sequential(net(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
    return Job(net(4, 3), [(None, objective, adam(), 1)], {"teacher": teacher})


def dpo():
    def objective(model, batch, state):
        def margin(policy):
            chosen, rejected = (policy(each).log_softmax(1).gather(1, batch[3][:, None]) for each in batch[:2])
            return chosen - rejected

        gain = margin(model) - margin(state.companions["reference"])
        return {"dpo": -F.logsigmoid(0.5 * gain).mean(), "wins": Mean.over((gain > 0).float(), weight=0)}

    model = net(4, 3)
    return Job(model, [(None, objective, adam(), 1)], {"reference": copy.deepcopy(model)})


def target_network():
    def objective(model, batch, state):
        now, then, reward, action = batch
        aim = reward + 0.9 * state.companions["target"](then).amax(1, keepdim=True)
        return F.mse_loss(model(now).gather(1, action[:, None]), aim)

    @torch.no_grad()
    def follow(model, companions):
        for behind, ahead in zip(companions["target"].parameters(), model.parameters(), strict=True):
            behind.lerp_(ahead, 0.3)

    model = net(4, 3)
    return Job(model, [(None, objective, adam(), 1)], {"target": copy.deepcopy(model)}, follow)


def lbfgs():
    def objective(model, batch, state):
        return F.mse_loss(model(batch[0]), batch[2]) + sum(each.square().sum() for each in model.parameters()) / 10

    def optimizer(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=4, line_search_fn="strong_wolfe")

    return Job(nn.Linear(4, 1), [(None, objective, optimizer, 1)])


def made(job, seed=0):
    """The data is the same for every seed. The weights are not."""
    torch.manual_seed(0)
    data = job().data
    torch.manual_seed(seed)
    built = job()
    built.data = data
    torch.manual_seed(0)  # The Trainer takes this one, and a resume would refuse another.
    return built
