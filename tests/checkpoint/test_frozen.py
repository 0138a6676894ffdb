"""Frozen parameters are written once, and the checkpoints that share them are as safe as any others."""

import json
import os
import shutil
import warnings
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Access, Algorithm, CheckpointError, Checkpoints, Event, Loader, StrettoError
from stretto.algorithms import EMA
from stretto.checkpoint.manifest import DamagedError, Manifest
from stretto.cli.export import export
from stretto.cli.inspect import inspect
from stretto.storage import Place
from tests.checkpoint.runs import after_step, flip, folder, signed
from tests.checkpoint.test_durability import Disk
from tests.checkpoint.test_remote import remote, s3  # noqa: F401 (fixtures)
from tests.gpu import each_device
from tests.processes import run_on
from tests.support import Do, assert_same_bits, make_trainer, samples, weights

WIDTH = 161  # Odd, so that shards differ in size.
LAYER_BYTES = 4 * WIDTH * WIDTH


def network(seed=0):
    """A head on a frozen base, whose last two layers share a weight."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(3)), nn.Linear(WIDTH, 3))
    model[3].weight = model[2].weight
    model[:4].requires_grad_(False)
    return model


def make_run(run_dir, steps=6, *, seed=0, device="cpu", algorithms=(), callbacks=(), parallel="auto", **policy):
    return make_trainer(
        network(seed),
        train_dataloader=Loader(TensorDataset(*samples()), 8, shuffle=True),
        max_duration=f"{steps}ba",
        run_dir=run_dir,
        checkpoints=run_dir and Checkpoints(**{"every": "2ba"} | policy),
        algorithms=algorithms,
        callbacks=callbacks,
        parallel=parallel,
        device=device,
    )


def fitted(*arguments, **options):
    trainer = make_run(*arguments, **options)
    trainer.fit()
    return trainer.snapshot().weights


@cache
def unbroken(steps=6):
    return fitted(None, steps)


def shared(run_dir):
    return sorted((run_dir / "checkpoints").glob("frozen-*"))


def listed_by(run_dir, step):
    files = json.loads((folder(run_dir, step) / "manifest.json").read_text())["files"]
    return {run_dir / "checkpoints" / name for name in files if name.startswith("frozen-")}


def weights_in(checkpoint):
    """Through a model with another base, so that every tensor must come from the files."""
    return weights(make_trainer(network(9), checkpoints=Checkpoints(weights_from=checkpoint)).state.model)


def nudge_after(*steps):
    def nudge(state):
        if state.step + 1 in steps:
            state.model[1].weight.data[-1, -1] += 1  # Through .data, which leaves the tensor's version as it was.

    return Do(Event.AFTER_STEP, Access(writes={"parameters"}), nudge)


@pytest.fixture
def written(monkeypatch):
    """The size of each file that is created, by path."""
    sizes, create = {}, Place.create

    def measured(place, chunks):
        create(place, chunks)
        assert place.path not in sizes or place.name in ("UNFINISHED", "run.json.tmp")
        sizes[place.path] = place.size() if place.name != "run.json.tmp" else 0

    monkeypatch.setattr(Place, "create", measured)
    return sizes


@each_device
@pytest.mark.parametrize("average", [False, True])
def test_the_base_is_written_once_across_saves_and_resumes(tmp_path, written, average, device):
    def options():
        return {"algorithms": [EMA(0.5)] * average, "device": device}

    fitted(tmp_path, 3, keep=None, **options())
    assert_same_bits(fitted(tmp_path, seed=1, keep=None, **options()), fitted(None, **options()))
    assert [path for path, size in written.items() if size > LAYER_BYTES] == list(map(str, shared(tmp_path)))
    assert [listed_by(tmp_path, step) for step in (2, 3, 4, 6)] == [{shared(tmp_path)[0]}] * 4
    assert shared(tmp_path)[0].stat().st_size < 2.2 * LAYER_BYTES


def test_a_remote_run_uploads_the_base_once_and_clears_it_away(remote, written, tmp_path):  # noqa: F811
    system, url = remote
    fitted(url, 3, keep=1)
    assert_same_bits(fitted(url, seed=1, keep=1), unbroken())
    assert sum(size > LAYER_BYTES for size in written.values()) == 1
    assert_same_bits(weights_in(url), unbroken())

    (file,) = system.glob(f"{url}/checkpoints/frozen-*")
    damage = after_step(7, lambda state: system.pipe_file(file, flip(system.cat_file(file), 900)))
    fitted(url, 8, keep=1, callbacks=[damage])
    assert_same_bits(weights_in(url), unbroken(8))
    assert not system.exists(file)


def test_a_frozen_loss_module_is_shared_too(tmp_path):
    class Distillation(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.teacher = network(seed).requires_grad_(False)

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs, targets)

    make_trainer(loss=Distillation(0), run_dir=tmp_path, checkpoints=Checkpoints(every="2ba")).fit()
    make_trainer(loss=(loss := Distillation(1)), run_dir=tmp_path)
    assert_same_bits(loss, Distillation(0))
    assert len(shared(tmp_path)) == 1
    assert (folder(tmp_path, 4) / "training-00000.safetensors").stat().st_size < LAYER_BYTES


def test_a_small_frozen_share_stays_in_the_checkpoint(tmp_path):
    model = nn.Sequential(network().requires_grad_(True), nn.Linear(3, 2**15), nn.Linear(2**15, 3))
    model[0][1].requires_grad_(False)
    make_trainer(model, run_dir=tmp_path, max_duration="1ba").fit()
    assert not shared(tmp_path)


@each_device
def test_a_frozen_tensor_that_changes_is_written_again_alone(tmp_path, device):
    fitted(tmp_path, algorithms=[nudge_after(3)], device=device)
    for step in (2, 4, 6):
        assert_same_bits(
            weights_in(folder(tmp_path, step)), fitted(None, step, algorithms=[nudge_after(3)], device=device)
        )
    (new,) = listed_by(tmp_path, 6) - listed_by(tmp_path, 2)
    assert [key.partition("@")[0] for key in load_file(new)] == ["1.weight"]


def test_evaluation_weights_may_differ_in_a_frozen_tensor(tmp_path):
    class Negated(Algorithm):
        access = {Event.AFTER_STEP: Access(reads={"parameters"})}

        def apply(self, event, state, logger):
            pass

        @contextmanager
        def eval_weights(self, state):
            state.model[1].weight.data.neg_()
            yield
            state.model[1].weight.data.neg_()

    fitted(tmp_path, 4, algorithms=[Negated()])
    assert_same_bits(weights_in(tmp_path), unbroken(4) | {"1.weight": -unbroken(4)["1.weight"]})
    assert_same_bits(fitted(tmp_path, seed=1, algorithms=[Negated()]), unbroken())
    assert len(shared(tmp_path)) == 1


def test_a_thawed_base_is_saved_with_the_rest_and_its_file_goes_with_the_last_checkpoint_that_lists_it(tmp_path):
    def thaw():
        return [Do(Event.BATCH_START, Access(writes={"trainable"}), lambda s: s.step == 2 and s.model.requires_grad_())]

    fitted(tmp_path, 4, keep=2, algorithms=thaw())
    assert (listed_by(tmp_path, 2), listed_by(tmp_path, 4)) == ({shared(tmp_path)[0]}, set())
    assert_same_bits(end := fitted(tmp_path, seed=1, keep=2, algorithms=thaw()), fitted(None, algorithms=thaw()))
    assert not torch.equal(end["1.weight"], unbroken()["1.weight"])
    assert not shared(tmp_path)


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(flip(path.read_bytes(), 900))])
def test_a_file_that_is_lost_or_written_to_in_mid_run_is_not_listed_again(tmp_path, damage):
    trainer = make_run(tmp_path, callbacks=[after_step(3, lambda state: state.request_stop())])
    trainer.fit()
    damage(*shared(tmp_path))
    trainer.fit()
    assert_same_bits(weights_in(tmp_path), unbroken())


def test_damage_to_a_shared_file_falls_back_to_a_checkpoint_without_it_or_is_refused(tmp_path):
    end = fitted(tmp_path, algorithms=[nudge_after(3)])
    (first,), (second,) = listed_by(tmp_path, 2), listed_by(tmp_path, 4) - listed_by(tmp_path, 2)
    second.write_bytes(flip(second.read_bytes(), 900))
    with pytest.warns(RuntimeWarning, match=f"{second.name} fails its checksum.*resumes from ba000000000002"):
        assert_same_bits(fitted(tmp_path, algorithms=[nudge_after(3)]), end)
    assert second.exists()  # For as long as the checkpoints that were set aside do.
    shutil.rmtree(tmp_path / "damaged")
    fitted(tmp_path, algorithms=[nudge_after(3)])
    assert not second.exists()

    first.unlink()
    with pytest.raises(CheckpointError, match=f"(?s)No checkpoint.*{first.name} is missing from beside its folder"):
        make_run(tmp_path, seed=1)


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(flip(path.read_bytes(), 900))])
def test_a_damaged_shared_file_is_written_again_from_a_base_that_matches(tmp_path, damage):
    fitted(tmp_path, 4)
    (file,) = shared(tmp_path)
    whole = file.read_bytes()
    damage(file)
    with pytest.warns(RuntimeWarning, match=f"{file.name}.*written again"):
        assert make_run(tmp_path).state.step == 4
    assert file.read_bytes() == whole
    assert_same_bits(fitted(tmp_path), unbroken())


def test_a_lost_file_of_a_companion_is_written_again(tmp_path):
    def build():
        return make_trainer(companions={"teacher": nn.BatchNorm1d(3)}, max_duration="2ba", run_dir=tmp_path)

    build().fit()
    (file,) = shared(tmp_path)
    whole = file.read_bytes()
    file.unlink()
    with pytest.warns(RuntimeWarning, match="written again"):
        assert build().state.step == 2
    assert file.read_bytes() == whole


def test_a_shared_file_is_kept_when_its_checkpoints_are_gone(tmp_path):
    fitted(tmp_path, 2)
    (file,) = shared(tmp_path)
    folder(tmp_path, 2).rename(tmp_path / "elsewhere")
    with pytest.warns(RuntimeWarning, match="are gone"):
        fitted(tmp_path, 2)
    (tmp_path / "elsewhere").rename(back := tmp_path / "set-aside" / "attempt" / "back")
    assert back.with_name(file.name).exists()
    assert_same_bits(weights_in(back), unbroken(2))


def test_nothing_is_cleared_while_a_manifest_cannot_be_read(tmp_path):
    fitted(tmp_path, algorithms=[nudge_after(3, 5)])
    manifest, before = folder(tmp_path, 4) / "manifest.json", shared(tmp_path)
    manifest.write_bytes(manifest.read_bytes()[:-9])
    fitted(tmp_path, algorithms=[nudge_after(3, 5)])
    assert shared(tmp_path) == before and len(before) == 3


def test_a_run_survives_a_kill_at_each_file_operation_and_leaves_no_stray_file(tmp_path, monkeypatch):
    def run(run_dir):
        return fitted(run_dir, 3, every="1ba", keep=1, algorithms=[nudge_after(2, 3)])

    with monkeypatch.context() as patch:
        whole = Disk(patch)
        end = run(tmp_path / "whole")
    touching = [number for number, (_, path) in enumerate(whole.operations) if "frozen-" in str(path)]
    assert "remove" in {whole.operations[number][0] for number in touching}
    commits = [number for number, (_, path) in enumerate(whole.operations) if "manifest" in str(path)]
    for number in sorted({each + after for each in touching + commits for after in (0, 1)}):
        run_dir = tmp_path / str(number)
        with monkeypatch.context() as patch, pytest.raises(StrettoError, match="No space left"):
            Disk(patch, number, for_good=True)
            run(run_dir)
        assert_same_bits(run(run_dir), end)
        kept = [int(path.name[2:14]) for path in (run_dir / "checkpoints").glob("ba*")]
        assert set(shared(run_dir)) == set().union(*(listed_by(run_dir, step) for step in kept))


def test_a_shared_file_is_on_the_disk_before_the_manifest_that_lists_it(tmp_path, monkeypatch):
    disk = Disk(monkeypatch)
    fitted(tmp_path, 2)
    (file,), operations = shared(tmp_path), disk.operations
    manifest = operations.index(("create", str(folder(tmp_path, 2) / "manifest.json")))
    for path in (file, file.parent):
        assert ("fsync", path.stat().st_ino) in operations[operations.index(("create", str(file))) : manifest]


@pytest.mark.parametrize("argument", ["start_from", "weights_from"])
def test_a_run_that_starts_from_another_does_not_depend_on_it(tmp_path, argument):
    fitted(tmp_path / "a", 4)
    (tmp_path / "link").symlink_to(folder(tmp_path / "a", 4))
    end = fitted(tmp_path / "b", seed=1, **{argument: tmp_path / "link"})
    assert_same_bits(end["1.weight"], unbroken()["1.weight"])
    shutil.rmtree(tmp_path / "a")
    assert_same_bits(weights_in(tmp_path / "b"), end)


def test_a_shared_file_may_not_lie_outside_the_checkpoints_folder(tmp_path):
    fitted(tmp_path, 2)
    (file,), content = shared(tmp_path), json.loads((folder(tmp_path, 2) / "manifest.json").read_text())
    for name in (f"../{file.name}", f"{file.name}/../../a.json", f"/{file.name}", "frozen-../a.safetensors"):
        with pytest.raises(DamagedError, match="points outside"):
            Manifest.from_bytes(signed(content | {"files": content["files"] | {name: content["files"][file.name]}}), "")
    file.symlink_to(file.rename(tmp_path / "outside"))
    with pytest.raises(CheckpointError, match="points outside"):
        make_run(tmp_path, seed=1)


def test_inspect_and_export_follow_the_shared_file(tmp_path, capsys):
    def checkpoints():
        capsys.readouterr()
        inspect(str(tmp_path), as_json=True)
        return json.loads(capsys.readouterr().out)["checkpoints"]

    fitted(tmp_path)
    (file,) = shared(tmp_path)
    assert [(each["verifies"], each["shared_bytes"]) for each in checkpoints()] == [(True, file.stat().st_size)] * 3
    export(str(tmp_path), str(tmp_path / "a.safetensors"))
    assert_same_bits(load_file(tmp_path / "a.safetensors"), unbroken())
    file.write_bytes(flip(file.read_bytes(), 900))
    assert [each["problem"] for each in checkpoints()] == [f"{file.name} fails its checksum"] * 3


def save_resume_and_change(run_dir, parallel):
    def nudge(state):
        weight = state.model[1].weight.data
        if state.step == 6 and (state.rank == 1 or parallel == "ddp"):  # Under FSDP, only in the second's rows.
            getattr(weight, "_local_tensor", weight)[-1, -1] += 1

    def run(run_dir, steps, **options):
        algorithms = [Do(Event.AFTER_STEP, Access(writes={"parameters"}), nudge)]
        return fitted(run_dir, steps, parallel=parallel, algorithms=algorithms, **options)

    run(run_dir, 3, keep=None)
    if torch.distributed.get_rank() == 0:
        shared(run_dir)[-1].write_bytes(b"damaged")  # Whichever process wrote it writes it again.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        run(run_dir, 3, keep=None)
    return run(run_dir, 8, seed=1, keep=None), run(None, 8)


@pytest.mark.parametrize(("parallel", "writers"), [("ddp", 1), ("fsdp", 2)])
def test_processes_write_their_share_once_and_one_process_can_carry_on(tmp_path, parallel, writers):
    (resumed, whole), _ = run_on(2, save_resume_and_change, tmp_path, parallel)
    assert_same_bits(resumed, whole)
    assert listed_by(tmp_path, 2) == listed_by(tmp_path, 6) < listed_by(tmp_path, 8)
    assert (len(listed_by(tmp_path, 6)), len(shared(tmp_path))) == (writers, 2 * writers)
    assert_same_bits(weights_in(tmp_path), whole)
    end = fitted(tmp_path, 10, keep=1, allow_changes=True)
    assert_same_bits(weights_in(tmp_path), end)
    assert set(shared(tmp_path)) == listed_by(tmp_path, 10)
