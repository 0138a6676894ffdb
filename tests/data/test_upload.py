import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from stretto import Event, Loader, cuda
from stretto.data.batch import Upload
from tests.gpu import GPU
from tests.support import Watch, make_trainer

pytestmark = pytest.mark.cuda


def test_a_large_batch_is_copied_while_earlier_work_is_still_running():
    upload, batch = Upload(torch.device(GPU, 0)), torch.randn(1024, 1024)
    upload(batch)
    cuda.runtime.synchronize()
    cuda.runtime._sleep(2_000_000_000)
    busy = cuda.runtime.current_stream().record_event()
    moved = upload(batch)
    upload._stream.synchronize()
    assert not busy.query()
    assert torch.equal(moved.cpu(), batch)


def test_batches_arrive_whole_when_the_host_runs_far_ahead():
    upload = Upload(torch.device(GPU, 0))
    sums = []
    for value in range(50):
        batch = upload({"x": torch.full((512, 1024), float(value)), "wide": torch.ones(1).expand(8)})
        cuda.runtime._sleep(5_000_000)
        sums.append(batch["x"].double().mean() + batch["wide"].sum())
    assert torch.stack(sums).tolist() == [value + 8 for value in range(50)]


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    packed, _ = Upload(torch.device(GPU, 0))((pack_sequence([torch.ones(600, 512)]), torch.ones(1)))
    assert packed.data.device.type == GPU and packed.batch_sizes.is_cpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_steady_step_on_large_batches_never_waits_for_the_gpu(precision):
    guard = Watch(Event.BATCH_END, lambda state: cuda.runtime.set_sync_debug_mode(2 * (3 <= state.step < 9)))
    data = TensorDataset(torch.randn(640, 8192), torch.randint(3, (640,)))
    trainer = make_trainer(
        nn.Sequential(nn.Linear(8192, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)),
        train_dataloader=Loader(data, 64, shuffle=True),
        callbacks=guard,
        audit="off",  # It reads the device in the first three calls.
        precision=precision,
        device=GPU,
    )
    try:
        assert trainer.fit().batch == 10
    finally:
        cuda.runtime.set_sync_debug_mode("default")


def test_an_unpinned_batch_under_a_megabyte_does_not_wait_for_earlier_work():
    upload, batch = Upload(torch.device(GPU, 0)), torch.randn(8, 30_000)
    for _ in range(2):  # The first time, memory is allocated.
        cuda.runtime.synchronize()
        cuda.runtime._sleep(1_000_000_000)
        busy = cuda.runtime.current_stream().record_event()
        moved = [upload(batch) for _ in range(8)]
        is_ahead = not busy.query()
        assert torch.equal(moved.pop().cpu(), batch)
        del moved
    assert is_ahead


def test_a_window_of_a_large_tensor_pins_only_the_window(monkeypatch):
    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(pin(tensor)) or pinned[-1])
    window = torch.randn(64, 2**16)[:, :8192]
    assert torch.equal(Upload(torch.device(GPU, 0))(window).cpu(), window)
    assert [each.untyped_storage().nbytes() for each in pinned] == [window.nbytes]


def test_batches_do_not_pile_up_behind_slow_steps():
    upload, batch = Upload(torch.device(GPU, 0)), torch.zeros(2**23).pin_memory()
    cuda.runtime.empty_cache()
    before = cuda.runtime.memory_reserved()
    for _ in range(30):
        upload(batch)
        cuda.runtime._sleep(50_000_000)
    assert cuda.runtime.memory_reserved() - before <= 5 * batch.nbytes
