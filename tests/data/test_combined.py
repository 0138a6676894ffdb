"""Several loaders side by side: their order, their gradient under any split, and their resume."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from stretto import CheckpointError, Checkpoints, ConfigError, DataError, Event, Loader, Mean
from stretto.data import Combined, Mixture, Stream, open_feed
from tests.gpu import GPU
from tests.loop.test_cuda import forbid_waiting  # noqa: F401
from tests.processes import rank, run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, samples, sgd, weights


def drawn(feed, epoch):
    feed.start_epoch(epoch)
    found = []
    while not feed.exhausted:
        found.append({name: part.tolist() for name, part in feed.draw().items()})
    return found


def numbers(until="longest"):
    loaders = {"a": Loader(range(24), 4, shuffle=True), "b": Loader(range(10), 5, shuffle=True)}
    return open_feed(Combined(loaders, until), seed=0, name="data")


def test_a_shorter_loader_starts_again_in_a_new_order():
    feed = numbers()
    assert feed.steps_per_epoch == 6
    first, second = drawn(feed, 0), drawn(feed, 1)
    assert sorted(number for batch in first for number in batch["a"]) == list(range(24))
    passes = [epoch[step]["b"] + epoch[step + 1]["b"] for epoch in (first, second) for step in (0, 2, 4)]
    assert all(sorted(order) == list(range(10)) for order in passes)
    assert len(set(map(tuple, passes))) == 6
    assert drawn(feed, 0) == first


def test_the_shortest_loader_can_end_the_epoch():
    feed = numbers("shortest")
    assert feed.steps_per_epoch == len(drawn(feed, 0)) == 2
    combined = Combined({"a": [1, 2, 3], "b": [10, 20]}, until="shortest")
    assert (len(combined), list(combined)) == (2, [{"a": 1, "b": 10}, {"a": 2, "b": 20}])


def test_loaders_of_one_length_are_not_shuffled_alike():
    loader = Loader(range(20), 20, shuffle=True)
    (batch,) = drawn(open_feed(Combined({"a": loader, "b": loader}), seed=0, name="data"), 0)
    assert batch["a"] != batch["b"]


def test_passing_over_batches_ends_where_drawing_them_does():
    feed, expected = numbers(), drawn(numbers(), 0)
    feed.start_epoch(0)
    assert feed.pass_over(3) == 3
    assert {name: part.tolist() for name, part in feed.draw().items()} == expected[3]
    assert feed.pass_over(10) == 2


def test_a_mixture_carries_on_from_epoch_to_epoch():
    mixture = Loader(Mixture({"all": range(12)}, {"all": 1}), 3)
    feed = open_feed(Combined({"a": mixture, "b": Loader(range(2), 1)}, "shortest"), seed=0, name="data")
    seen = [number for epoch in (0, 1) for batch in drawn(feed, epoch) for number in batch["a"]]
    assert sorted(seen) == list(range(12))


def two_tasks(sizes=(8, 5), workers=0, **options):
    """The last batches are short, and that of "b" has one sample."""
    (inputs, classes), (points, _) = samples(27), samples(11, seed=1)
    classes[::4] = -100
    return Combined(
        {
            "a": Loader(list(zip(inputs, classes, strict=True)), sizes[0], num_workers=workers, **options),
            "b": Loader(TensorDataset(points, points[:, 3:]), sizes[1], **options),
        }
    )


def parts(model, batch, state):
    (inputs, classes), (points, values) = batch["a"], batch["b"]
    return {"a": F.cross_entropy(model(inputs), classes), "b": F.mse_loss(model(points), values)}


def added(model, batch, state):
    return sum(parts(model, batch, state).values())


def uncounted_means(model, batch, state):
    return {name: Mean(model(part[0]).square().mean()) for name, part in batch.items()}


def aligned(model, batch, state):
    """No sum of means: it compares the statistics of the two parts."""
    return (model(batch["a"][0]).mean(0) - model(batch["b"][0]).mean(0)).square().sum()


def by_hand(objective, data):
    model = mlp()
    optimizer = sgd(model)
    for batch in data:
        loss = objective(model, batch, None)
        losses = loss.values() if isinstance(loss, dict) else [loss]
        optimizer.zero_grad()
        sum(getattr(part, "value", part) for part in losses).backward()
        optimizer.step()
    return weights(model)


def trainer_of(objective, data, **options):
    return make_trainer(**{"loss": None, "objective": objective, "optimizers": sgd, "train_dataloader": data} | options)


@pytest.mark.parametrize("sizes", [(8, 5), (4, 4)])
@pytest.mark.parametrize("grad_accum", [1, 3])
@pytest.mark.parametrize("objective", [parts, added, uncounted_means, aligned])
def test_any_split_gives_the_gradient_of_a_plain_loop(objective, grad_accum, sizes):
    trainer = trainer_of(objective, two_tasks(sizes), grad_accum=grad_accum)
    reached = trainer.fit()
    torch.testing.assert_close(weights(trainer.state.model), by_hand(objective, two_tasks(sizes)))
    assert reached.sample == sum(len(part[0]) for batch in two_tasks(sizes) for part in batch.values())
    if grad_accum > 1:
        assert ("weighted by its loss terms" in trainer.explain()) == (objective in (parts, added))


def test_each_microbatch_has_a_share_of_every_loader():
    sizes = Watch(Event.BEFORE_FORWARD, lambda state: [len(part[0]) for part in state.batch.values()])
    trainer_of(parts, two_tasks((10, 4)), grad_accum=2, max_duration="1ba", callbacks=sizes).fit()
    assert sizes.seen == [[5, 2], [5, 2]]


def padded(rows):
    return [pad_sequence(rows, batch_first=True)]


def ragged():
    rows = [samples(1 + index % 4, index)[0] for index in range(9)]
    return Combined({"a": Loader(rows, 6, collate_fn=padded), "b": Loader(TensorDataset(*samples(7)), 4)})


def aligned_sums(model, batch, state):
    return aligned(model, {"a": [batch["a"][0].sum(1)], "b": batch["b"]}, state)


def train_together():
    jobs = [(added, two_tasks(workers=1)), (aligned, two_tasks()), (aligned_sums, ragged())]
    trainers = [trainer_of(objective, data, grad_accum=2, eval_dataloader=data) for objective, data in jobs]
    reached = [trainer.fit().sample for trainer in trainers]
    with pytest.raises(ConfigError, match=r"train_dataloader\['b'\].*other data on each process"):
        trainer_of(added, Combined({"a": Loader(range(8), 4), "b": Loader(range(8 + rank()), 4)}))
    return [weights(trainer.state.model) for trainer in trainers], reached[0], trainers[0].evaluate()


def test_processes_share_out_every_loader():
    expected = [by_hand(added, two_tasks()), by_hand(aligned, two_tasks()), by_hand(aligned_sums, ragged())]
    model = mlp()
    model.load_state_dict(expected[0])
    every_batch = {name: list(map(torch.cat, zip(*(b[name] for b in two_tasks()), strict=True))) for name in "ab"}
    for found, reached, scores in run_on(2, train_together):
        torch.testing.assert_close(found, expected)
        assert reached == 27 + 11 + 5
        assert scores["eval/loss"] == pytest.approx(added(model, every_batch, None).item(), rel=1e-5)


class Unsized:
    def __iter__(self):
        return ((points, points[:, 3:]) for points in torch.randn(3, 5, 6))


@pytest.mark.parametrize("stop", [3, 4, 7])
@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_run_resumes_to_the_same_bits(is_indexed, stop, tmp_path):
    def run(steps, run_dir):
        data = two_tasks(shuffle=True)
        data = data if is_indexed else Combined(data.loaders | {"b": Unsized()})
        trainer = trainer_of(parts, data, grad_accum=2, max_duration=f"{steps}ba", run_dir=run_dir)
        trainer.fit()
        return trainer.state.model

    run(stop, tmp_path)
    assert_same_bits(run(10, tmp_path), run(10, None))


class Onwards:
    """It carries on from where its state says, and not from the start of an epoch."""

    position = 0

    def __iter__(self):
        for _ in range(3):
            self.position += 1
            points = samples(5, seed=self.position)[0]
            yield points, points[:, 3:]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Unfinished(Onwards):
    """It starts again only when it has been read to its end."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            points = samples(5, seed=self.position)[0]
            yield points, points[:, 3:]
        self.position = 0


@pytest.mark.parametrize("length", [5, 7])
@pytest.mark.parametrize("stop", [3, 4, 5])
def test_a_stateful_loader_that_the_shortest_cuts_short_resumes_to_the_same_bits(length, stop, tmp_path):
    def run(steps, run_dir):
        data = Combined(two_tasks().loaders | {"b": Unfinished(length)}, "shortest")
        trainer = trainer_of(parts, data, max_duration=f"{steps}ba", run_dir=run_dir)
        trainer.fit()
        return trainer.state.model

    run(stop, tmp_path)
    assert_same_bits(run(10, tmp_path), run(10, None))


def test_diagnose_does_not_take_a_stateful_loaders_present_place_for_its_start(tmp_path):
    trainer = trainer_of(parts, Combined(two_tasks().loaders | {"b": Onwards()}), run_dir=tmp_path)
    trainer.fit()
    with pytest.raises(CheckpointError, match="no copy of its start"):
        trainer.diagnose(1)


def test_a_resume_with_other_data_in_one_loader_is_refused(tmp_path):
    trainer_of(parts, two_tasks(), max_duration="2ba", run_dir=tmp_path, checkpoints=Checkpoints()).fit()
    changed = two_tasks()
    changed.loaders["b"].dataset.tensors[0].mul_(3)
    with pytest.raises(CheckpointError, match="other samples"):
        trainer_of(parts, changed, run_dir=tmp_path)


def test_batch_norm_is_not_shown_a_single_sample_of_a_short_batch():
    data = Combined({"a": Loader(TensorDataset(*samples(16)), 8), "b": Loader(TensorDataset(*samples(9)), 6)})

    def objective(model, batch, state):
        return {name: F.cross_entropy(model(inputs), classes) for name, (inputs, classes) in batch.items()}

    assert trainer_of(objective, data, model=mlp(batch_norm=True), grad_accum=2).fit().batch == 2


def test_a_limit_on_evaluation_counts_the_samples_of_every_loader():
    scored = Watch(Event.EVAL_BATCH_END, lambda state: len(state.batch["a"][0]))
    trainer_of(parts, two_tasks(), eval_dataloader=two_tasks(), eval_limit="26sp", callbacks=scored).fit()
    assert scored.seen == [8, 8]


def test_tokens_are_counted_in_every_part():
    data = Combined({"a": [torch.ones(2, 5, dtype=torch.long)], "b": [{"input_ids": torch.ones(3, 4).long()}]})
    trainer = trainer_of(lambda model, batch, state: model(batch["a"]).mean(), data, model=nn.Embedding(2, 2))
    assert trainer.fit().token == 22


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Combined([batches(), batches()]), ConfigError, "dict of loaders"),
        (lambda: Combined({"a": batches()}, until="max_size_cycle"), ConfigError, '"longest" or "shortest"'),
        (lambda: {"a": batches()}, ConfigError, "pass Combined"),
        (lambda: Combined({"a": TensorDataset(*samples())}), ConfigError, r"train_dataloader\['a'\] is a dataset"),
        (lambda: Combined({"a": iter(batches())}), ConfigError, "one-shot iterator"),
        (lambda: Combined({"a": Stream(batches())}), ConfigError, "a Stream"),
        (lambda: Combined({"a": batches(), "b": []}), DataError, r"train_dataloader\['b'\] is an empty list"),
        (lambda: Combined({"source": batches(), "target": batches()}), DataError, "Pass objective=fn"),
    ],
)
def test_a_mistake_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make_trainer(train_dataloader=make()).fit()


@pytest.mark.cuda
@pytest.mark.parametrize("grad_accum", [1, 2])
def test_a_step_reads_nothing_from_the_device(grad_accum, forbid_waiting):  # noqa: F811
    options = {"max_duration": "10ba", "log_interval": "100ba", "callbacks": forbid_waiting, "device": GPU}
    trainer_of(added, two_tasks(drop_last=True), grad_accum=grad_accum, loss_over="auto", **options).fit()
    assert forbid_waiting.guarded == 6
