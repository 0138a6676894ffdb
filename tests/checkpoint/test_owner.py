"""A remote folder belongs to the run that began last, and no folder is shared with another trainer."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stretto import Callback, CheckpointError, Checkpoints, Rollback
from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.loggers import CSVLogger
from stretto.reporting import files
from stretto.run import checkpointer
from stretto.storage import Place
from tests.checkpoint.object_store import WRITES, Bucket
from tests.checkpoint.runs import after_step, assert_resumes, flip, make_run, saved_steps, wait_for_saves
from tests.processes import run_on


@pytest.fixture
def bucket():
    with Bucket() as made:
        yield made


def elsewhere(work):
    """As another job would do it, with training of its own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def logged_steps(bucket):
    return [json.loads(line)["batch"] for line in bucket.objects["metrics.jsonl"].splitlines()]


def writes(bucket):
    return [request for request in bucket.requests if request[0] in WRITES]


class Requeue(Callback):
    """After step 3 a successor finishes the run. Then this one does `afterwards(state, logger)`."""

    def __init__(self, bucket, afterwards):
        self.bucket, self.afterwards = bucket, afterwards

    def batch_end(self, state, logger):
        if state.step == 3:
            wait_for_saves()
            assert elsewhere(lambda: assert_resumes(self.bucket.url)) == 2
            self.bucket.requests.clear()
            self.afterwards(state, logger)


@pytest.mark.parametrize(
    ("afterwards", "error"),
    [
        (lambda state, logger: None, CheckpointError),
        (lambda state, logger: state.request_stop(), CheckpointError),
        (lambda state, logger: logger.log_table("late", [{"a": 1}]), CheckpointError),
        (lambda state, logger: 1 / 0, ZeroDivisionError),
    ],
    ids=["saves", "stops", "logs a table", "fails"],
)
def test_a_predecessor_writes_nothing_once_its_successor_has_begun(bucket, afterwards, error):
    with pytest.raises(error, match="taken over by another run|by zero"):
        make_run(bucket.url, callbacks=[Requeue(bucket, afterwards)]).fit()
    assert writes(bucket) == []
    assert logged_steps(bucket) == [1, 2, 3, 4, 5, 6]
    assert json.loads(bucket.objects["run.json"])["status"] == "finished"


def test_a_predecessors_logger_writes_nothing_either(bucket):
    first = make_run(bucket.url, callbacks=[CSVLogger(), after_step(1, lambda state: take_over(bucket))], every="9ba")
    with pytest.warns(RuntimeWarning, match="CSVLogger"), pytest.raises(CheckpointError, match="taken over"):
        first.fit()
    assert writes(bucket) == []


def take_over(bucket):
    bucket.objects["owner/000000099.json"] = b"{}"
    bucket.requests.clear()


def test_the_heartbeat_stops_a_predecessor_that_has_no_save_due(bucket, monkeypatch):
    def lose_and_wait(state):
        take_over(bucket)
        bucket.after = lambda method, key: looked.release()
        assert looked.acquire(timeout=60) and looked.acquire(timeout=60)  # By the second, the first has been heeded.

    looked = threading.Semaphore(0)
    monkeypatch.setattr(files, "_SECONDS_BETWEEN_BEATS", 0.01)
    monkeypatch.setattr(checkpointer, "_SECONDS_BETWEEN_LOOKS", 0)
    first = make_run(bucket.url, every="9ba", callbacks=[after_step(2, lose_and_wait)])
    with pytest.raises(CheckpointError, match="taken over"):
        first.fit()
    assert first.state.step == 2


def test_a_rollback_does_not_take_the_folder_back(bucket, monkeypatch):
    def finish_and_lose(records, names):
        finish(records, names)
        if records.read():
            monkeypatch.setattr(checkpointer, "check_storable", lambda run: take_over(bucket))

    finish = RollbackRecords.finish
    monkeypatch.setattr(RollbackRecords, "finish", finish_and_lose)
    policy = Checkpoints("1ba", rollback=Rollback("1ba", "1ba"))
    first = make_run(bucket.url, checkpoints=policy, callbacks=[after_step(4, lambda state: state.request_rollback())])
    with pytest.raises(CheckpointError, match="taken over"):
        first.fit()
    assert writes(bucket) == []


def test_a_folder_that_was_deleted_and_begun_again_is_not_the_first_runs(bucket):
    def begin_again(state):
        bucket.objects.clear()
        elsewhere(lambda: assert_resumes(bucket.url))
        bucket.requests.clear()

    with pytest.raises(CheckpointError, match="taken over"):
        make_run(bucket.url, callbacks=[after_step(1, begin_again)]).fit()
    assert writes(bucket) == []


def test_another_experiment_is_refused_before_the_first_checkpoint_and_the_owner_trains_on(bucket):
    def intrude(state):
        for start in (built_earlier.fit, lambda: make_run(bucket.url, seed=1)):
            with pytest.raises(CheckpointError, match=r"(?s)seed: was 0, is now 1.*allow_changes=True"):
                elsewhere(start)
        return "refused"

    built_earlier = make_run(bucket.url, seed=1)
    assert assert_resumes(bucket.url, callbacks=[watch := after_step(1, intrude)]) == 0
    assert "refused" in watch.seen


def test_allow_changes_lets_another_experiment_take_over(bucket):
    with pytest.raises(ZeroDivisionError):
        make_run(bucket.url, callbacks=[after_step(1, lambda state: 1 / 0)]).fit()
    assert make_run(bucket.url, seed=1, checkpoints=Checkpoints(allow_changes=True)).fit().batch == 6
    assert (bucket / "owner").names() == ["000000002.json"]


def test_of_two_experiments_that_begin_at_once_only_one_gets_the_folder(bucket):
    def overtake(method, key):
        if method == "PUT" and key.startswith("owner/"):
            bucket.before = lambda method, key: None
            elsewhere(winner.fit)

    winner, loser = make_run(bucket.url), make_run(bucket.url, seed=1)
    bucket.before = overtake
    with pytest.raises(CheckpointError, match="seed: was 0, is now 1"):
        loser.fit()
    assert (winner.state.step, loser.state.step) == (6, 0)


def test_a_trainer_that_only_reads_changes_nothing(bucket, tmp_path):
    make_run(bucket.url).fit()
    bucket.requests.clear()
    make_run(bucket.url).fit()
    key = "checkpoints/ba000000000006/weights-00000.safetensors"
    bucket.objects[key] = flip(bucket.objects[key], 900)
    with pytest.warns(RuntimeWarning, match="06 is damaged.* The run resumes from ba000000000004"):
        make_run(bucket.url).export(tmp_path / "weights.safetensors")
    assert writes(bucket) == []


def test_a_successor_turns_to_the_checkpoint_that_its_predecessor_saves_meanwhile(bucket):
    def save_meanwhile(method, key):
        if key.endswith("02/manifest.json"):
            bucket.before = lambda method, key: None
            elsewhere(predecessor.fit)

    make_run(bucket.url, 2).fit()
    predecessor = make_run(bucket.url, 4, keep=1)
    bucket.before = save_meanwhile
    assert assert_resumes(bucket.url) == 4


@pytest.mark.parametrize(
    ("file", "trainer"),
    [
        ("checkpoint-500/trainer_state.json", "Hugging Face"),
        ("last.ckpt", "Lightning"),
        ("checkpoints/epoch=0-step=5.ckpt", "Lightning"),
        ("lightning_logs/version_0/checkpoints/epoch=0-step=5.ckpt", "Lightning"),
        ("checkpoints/checkpoint_0/optimizer.bin", "Accelerate"),
        ("ep1-ba100-rank0.pt", "Composer"),
    ],
)
def test_a_folder_with_another_trainers_checkpoints_is_refused(tmp_path, bucket, file, trainer):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    torch.save({}, tmp_path / file)
    bucket.objects[file] = (tmp_path / file).read_bytes()
    for run_dir in (tmp_path, bucket.url):
        with pytest.raises(CheckpointError, match=f"{trainer}.*Choose a new run_dir"):
            make_run(run_dir)
    assert writes(bucket) == [] and len(list(tmp_path.iterdir())) == 1


def test_such_a_file_that_a_run_adds_to_its_own_folder_does_not_keep_it_from_starting_again(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make_run(tmp_path, callbacks=[after_step(1, lambda state: ((tmp_path / "mine.ckpt").touch(), 1 / 0))]).fit()
    assert assert_resumes(tmp_path) == 0


def taken_over_on_every_process(url):
    def requeue(state):
        wait_for_saves()
        if state.rank == 0:
            (Place.of(url, "url") / "owner" / "000000099.json").replace(b"{}")

    make_run(url, 2).fit()
    with pytest.raises(CheckpointError, match="taken over"):
        make_run(url, callbacks=[after_step(3, requeue)]).fit()


def test_every_process_stops_when_the_folder_is_taken_over(tmp_path):
    run_on(2, taken_over_on_every_process, f"local://{tmp_path}")  # fsspec's file system, so a remote one to Stretto.
    assert saved_steps(tmp_path) == [2]
