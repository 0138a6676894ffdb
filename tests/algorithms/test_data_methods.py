"""The methods that change a batch, in the Trainer. Their arithmetic is tested with their functions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Chain, ConfigError, DataError, Event, cuda
from stretto.algorithms import (
    ColOut,
    CutMix,
    CutOut,
    LabelSmoothing,
    MixUp,
    ProgressiveResizing,
    RandAugment,
    SelectiveBackprop,
    SequenceLengthWarmup,
)
from stretto.functional import (
    colout,
    cutmix,
    cutout,
    mixup,
    rand_augment,
    resize_images,
    select_by_loss,
    truncate_sequences,
)
from stretto.testing import check_algorithm
from tests.gpu import GPU
from tests.loop.test_cuda import ForbidWaiting
from tests.objective.test_hugging_face import build, encoded
from tests.processes import rank, run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, weights

ON_IMAGES = (SelectiveBackprop, ColOut, CutOut, ProgressiveResizing, RandAugment, CutMix, MixUp, LabelSmoothing)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)


def convnet(channels=3, *, per_pixel=False):
    torch.manual_seed(0)
    head = [] if per_pixel else [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(nn.Conv2d(channels, 5, 3, padding=1), nn.ReLU(), nn.Conv2d(5, 4, 1), *head)


def image_batches(count=4, size=8, *, per_pixel=False):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(count, size, 3, 16, 12, generator=generator)
    targets = torch.randint(4, (count, size, 16, 12) if per_pixel else (count, size), generator=generator)
    return list(zip(images, targets, strict=True))


def token_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))


def token_loss(scores, labels):
    return F.cross_entropy(scores.view(-1, 7), labels.view(-1))


def token_batches(count=4, length=40):
    tokens = torch.randint(7, (count, 4, length + 1), generator=torch.Generator().manual_seed(0))
    return [(each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in tokens]


def loaded(model, read=lambda state: state.batch, **arguments):
    """`read(state)` for each batch, once the algorithms are done with it."""
    watch = Watch(Event.AFTER_DATALOADER, read)
    make_trainer(model, callbacks=watch, audit="strict", **arguments).fit()
    return watch.seen


@pytest.mark.parametrize("kind", ON_IMAGES)
def test_an_image_method_declares_what_it_does_and_resumes(kind):
    check_algorithm(kind, model=convnet())


def test_sequence_length_warmup_declares_what_it_does_and_resumes():
    check_algorithm(SequenceLengthWarmup, model=token_model(), loss=token_loss, train_dataloader=token_batches())


def test_label_smoothing_trains_as_torchs_own_does():
    ours, theirs = mlp(), mlp()
    make_trainer(ours, optimizers=sgd, algorithms=LabelSmoothing(0.2)).fit()
    make_trainer(theirs, optimizers=sgd, loss=nn.CrossEntropyLoss(label_smoothing=0.2)).fit()
    torch.testing.assert_close(weights(ours), weights(theirs))


def given_to_the_loss(algorithms, **arguments):
    """The images and the probabilities of six steps. A loaded image is 1 in the channel of its class alone."""
    classes, probabilities = torch.tensor([0, 1, 2, 3, 0, 1, 3]), []
    images = F.one_hot(classes).float()[:, :, None, None].repeat(1, 1, 16, 12)

    def loss(scores, targets):
        probabilities.append(targets)
        return F.cross_entropy(scores, targets)

    arguments |= {"train_dataloader": [(images, classes)] * 6, "algorithms": algorithms, "loss": loss}
    arguments["loss_over"] = "terms"  # Then it is checked only before the first step.
    inputs = torch.cat(loaded(convnet(4), lambda state: state.inputs, **arguments))
    steps = probabilities[-6 * arguments.get("grad_accum", 1) :]  # The trials of the loss come before them.
    return inputs, torch.cat(steps)


@pytest.mark.parametrize("kinds", [(MixUp, CutMix), (CutMix, MixUp)])
@pytest.mark.parametrize("before", [(), (ColOut, ProgressiveResizing)])
def test_with_mixup_and_cutmix_each_labels_weight_is_its_classes_share_of_the_pixels(kinds, before):
    earlier = [kind(until="100ba") if kind is ProgressiveResizing else kind() for kind in before]
    images, probabilities = given_to_the_loss([Chain(*(kind(1.0) for kind in kinds)), *earlier], grad_accum=3)
    torch.testing.assert_close(probabilities, images.mean((2, 3)))
    assert (probabilities > 0).sum(1).max() >= 3


@pytest.mark.parametrize("kinds", [(MixUp, CutMix), (CutMix, MixUp)])
def test_a_hole_counts_for_the_image_that_it_was_cut_from(kinds):
    whole, _ = given_to_the_loss([Chain(*(kind(1.0) for kind in kinds))])
    holed, probabilities = given_to_the_loss([Chain(*(kind(1.0) for kind in kinds)), CutOut(), LabelSmoothing(0.2)])
    torch.testing.assert_close(probabilities, 0.8 * whole.mean((2, 3)) + 0.2 / 4)
    assert (holed <= whole + 1e-6).all()
    assert holed.sum() < 0.9 * whole.sum()


def test_mixup_blends_regression_targets_as_it_does_the_inputs():
    slope = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    data = [(inputs, inputs @ slope) for inputs, _ in batches()]
    mixed = loaded(mlp(), loss=F.mse_loss, train_dataloader=data, algorithms=MixUp(5.0), grad_accum=2)
    for (inputs, targets), (original, _) in zip(mixed, data, strict=True):
        torch.testing.assert_close(targets, inputs @ slope)
        assert not torch.allclose(inputs, original)


@pytest.mark.parametrize("per_pixel", [False, True])
def test_all_image_methods_need_no_chain_and_neither_list_order_nor_splitting_matters(per_pixel):
    def trained(kinds, **arguments):
        model, data = convnet(per_pixel=per_pixel), image_batches(per_pixel=per_pixel)
        algorithms = [kind() for kind in kinds]
        make_trainer(
            model, optimizers=sgd, train_dataloader=data, algorithms=algorithms, audit="strict", **arguments
        ).fit()
        return weights(model)

    first = trained(ON_IMAGES)
    assert_same_bits(first, trained(ON_IMAGES[::-1]))
    torch.testing.assert_close(first, trained(ON_IMAGES, grad_accum=3))
    for precision in ("bf16", "fp16"):
        torch.testing.assert_close(first, trained(ON_IMAGES, precision=precision), atol=0.02, rtol=0)


class Segmenter(nn.Conv2d):
    def forward(self, batch):
        return super().forward(batch["image"])

    def loss(self, outputs, batch):
        return F.mse_loss(outputs, batch["mask"])


@pytest.mark.parametrize("algorithm", [ColOut(), ProgressiveResizing(), RandAugment(operations=["rotate"])])
def test_per_pixel_fields_follow_the_pixels_even_if_they_are_not_called_targets(algorithm):
    images = image_batches(1)[0][0]
    data = [{"image": images, "mask": images.clone(), "name": list("abcdefgh")}]
    (batch,) = loaded(Segmenter(3, 3, 1), loss=None, train_dataloader=data, algorithms=algorithm)
    torch.testing.assert_close(batch["mask"], batch["image"])
    assert batch["image"].shape != images.shape or not torch.allclose(batch["image"], images)


@pytest.mark.parametrize(("start", "until"), [("2ba", "6ba"), ("16sp", "0.75dur")])
def test_images_grow_linearly_between_two_times(start, until, tmp_path):
    algorithm = ProgressiveResizing(0.5, start=start, until=until, multiple=1)
    arguments = {"train_dataloader": image_batches(8), "run_dir": tmp_path, "log_interval": "1ba"}
    sizes = loaded(convnet(), lambda state: state.inputs.shape[2:], algorithms=algorithm, **arguments)
    assert sizes == [(8, 6)] * 3 + [(10, 8), (12, 9), (14, 10)] + [(16, 12)] * 2
    assert [line["image_height"] for line in metrics_lines(tmp_path)] == [height for height, _ in sizes]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"until": "4ba"}, [8, 16, 24, 32, 40]),
        ({"until": "640tok", "initial": 3, "multiple": 5}, [3, 10, 20, 30, 40]),
        ({"until": "0.4dur", "final": 24}, [8, 16, 40, 40, 40]),
    ],
)
def test_sequence_length_warmup_trains_as_a_loop_over_cut_batches_does(options, lengths):
    model, expected, data = token_model(), token_model(), token_batches(5)
    algorithm = SequenceLengthWarmup(**options)
    make_trainer(model, loss=token_loss, optimizers=sgd, train_dataloader=data, algorithms=algorithm).fit()
    optimizer = sgd(expected)
    for (inputs, targets), length in zip(data, lengths, strict=True):
        optimizer.zero_grad()
        token_loss(expected(inputs[:, :length]), targets[:, :length].contiguous()).backward()
        optimizer.step()
    assert_same_bits(model, expected)


def test_a_hugging_face_batch_is_cut_smoothed_and_weighted_by_the_labels_that_are_left():
    model, expected = build("gpt2"), build("gpt2")
    algorithms = [SequenceLengthWarmup(3), LabelSmoothing(0.1)]
    make_trainer(
        model, loss=None, optimizers=sgd, train_dataloader=[encoded()], algorithms=algorithms, grad_accum=2
    ).fit()
    cut = {name: tensor[:, :3] for name, tensor in encoded().items()}
    scores = expected(cut["input_ids"], attention_mask=cut["attention_mask"]).logits
    F.cross_entropy(scores[:, :-1].transpose(1, 2), cut["labels"][:, 1:], label_smoothing=0.1).backward()
    sgd(expected).step()
    torch.testing.assert_close(weights(model), weights(expected))


def test_selective_backprop_trains_on_high_losses_between_its_times_and_the_clock_counts_all_samples():
    model, data = mlp(), batches(6, 64)
    watch = Watch(Event.BEFORE_FORWARD, lambda state: (len(state.inputs), state.compute_loss(state.batch).item()))
    trainer = make_trainer(
        model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0),
        train_dataloader=data,
        algorithms=SelectiveBackprop(0.25, start="128sp", until="5ba"),
        callbacks=watch,
    )
    assert trainer.fit().sample == 6 * 64
    assert [size for size, _ in watch.seen] == [64, 64, 16, 16, 16, 64]
    for (_, loss), (inputs, targets) in zip(watch.seen[2:5], data[2:5], strict=True):
        assert loss > F.cross_entropy(model(inputs), targets, reduction="none").quantile(0.65)


def on_two_processes():
    def train(kinds, parallel):
        data = image_batches(4)[: 4 - rank()]  # The same batches, and for the second process none at the end.
        watch = Watch(Event.AFTER_DATALOADER, lambda state: state.inputs.sum().item())
        algorithms = [kind() for kind in kinds]
        trainer = make_trainer(
            convnet(), train_dataloader=data, algorithms=algorithms, callbacks=watch, parallel=parallel
        )
        trainer.fit()
        return trainer.snapshot().weights, watch.seen[0]

    return train(ON_IMAGES, "ddp"), train(ON_IMAGES[1:], "ddp"), train(ON_IMAGES[1:], "fsdp")


def test_processes_augment_apart_and_keep_equal_weights_under_ddp_and_fsdp():
    first, second = run_on(2, on_two_processes)
    for (own_weights, own_pixels), (other_weights, other_pixels) in zip(first, second, strict=True):
        assert_same_bits(own_weights, other_weights)
        assert own_pixels != other_pixels
    torch.testing.assert_close(first[1], first[2])


@pytest.mark.parametrize("kind", [ColOut, CutOut, CutMix, ProgressiveResizing, RandAugment, SequenceLengthWarmup])
def test_inputs_of_the_wrong_kind_are_refused_on_the_first_batch(kind):
    with pytest.raises(DataError, match=f"{kind.__name__} requires 'inputs:"):
        make_trainer(algorithms=kind()).fit()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LabelSmoothing, {"smoothing": 1}),
        (MixUp, {"alpha": 0}),
        (CutMix, {"alpha": "1"}),
        (CutOut, {"size": 16}),
        (CutOut, {"fill": float("nan")}),
        (ColOut, {"rows": 1}),
        (RandAugment, {"magnitude": 31}),
        (RandAugment, {"operations": ["blur"]}),
        (RandAugment, {"mean": 0.5}),
        (RandAugment, {"std": (1, 0, 1), "mean": 0.5}),
        (ProgressiveResizing, {"initial": 0}),
        (ProgressiveResizing, {"until": 5}),
        (SequenceLengthWarmup, {"final": 4}),
        (SelectiveBackprop, {"keep": 0}),
        (SelectiveBackprop, {"start": "0.95dur"}),
    ],
)
def test_a_bad_argument_is_named(kind, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        kind(**options)


def test_no_function_looks_at_a_value_on_the_device():
    """The meta device has no values, so any read of one raises."""
    images, masks = torch.empty(40, 3, 16, 12, device="meta"), torch.empty(40, 16, 12, dtype=torch.long, device="meta")
    batch = select_by_loss((images, masks), images.mean((1, 2, 3)))
    images, masks = resize_images(*rand_augment(*colout(*batch)), scale=0.5)
    images, targets = mixup(*cutmix(cutout(images), masks))
    assert (images.shape, targets.probabilities(4).shape) == ((20, 3, 7, 5), (20, 4, 7, 5))
    assert truncate_sequences({"input_ids": masks[0], "attention_mask": masks[1]}, 2)["input_ids"].shape == (7, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("data", ["classes", "pixels", "tokens"])
def test_on_cuda_nothing_waits_and_the_losses_are_the_cpus(data):
    def losses(device, *callbacks):
        if data == "tokens":
            model, arguments = token_model(), {"loss": token_loss, "train_dataloader": token_batches(10)}
            algorithms = [SequenceLengthWarmup(until="1dur"), LabelSmoothing()]
        else:
            per_pixel = data == "pixels"
            model, arguments = (
                convnet(per_pixel=per_pixel),
                {"train_dataloader": image_batches(10, per_pixel=per_pixel)},
            )
            algorithms = [kind() for kind in ON_IMAGES[1:]]
        watch = Watch(Event.BEFORE_STEP, lambda state: state.loss)
        arguments |= {"algorithms": [*algorithms, SelectiveBackprop(start="0ba")], "callbacks": [watch, *callbacks]}
        make_trainer(model, device=device, grad_accum=2, audit="off", log_interval="100ba", **arguments).fit()
        return torch.stack(watch.seen).cpu()

    guard = ForbidWaiting(10)
    try:
        found = losses(GPU, guard)
    finally:
        cuda.runtime.set_sync_debug_mode("default")
    assert guard.guarded == 6
    torch.testing.assert_close(found, losses("cpu"), atol=0.05, rtol=0)
