import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from safetensors.torch import load

from stretto import CheckpointError, Checkpoints
from stretto.cli.run_folder import RunFolder
from stretto.reporting.files import RunFiles
from stretto.reporting.history import recorded_lines
from stretto.storage import Place
from tests.checkpoint.runs import after_step, assert_resumes, flip, make_run, unbroken, wait_for_saves
from tests.support import Watch, assert_same_bits


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """moto's S3 server on loopback, with none of this machine's AWS settings in reach."""
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, absent)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        remote = fsspec.filesystem("s3", use_listings_cache=False)
        remote.mkdir("bucket")
        yield remote
        remote.rm("bucket", recursive=True)  # moto keeps its buckets in this process, for the next server too.
        S3FileSystem.clear_instance_cache()
        server.stop()


@pytest.fixture(params=["memory", "s3"])
def remote(request):
    """A file system, and the URL of a folder on it that doesn't exist yet."""
    system = request.getfixturevalue("s3") if request.param == "s3" else fsspec.filesystem("memory")
    return system, f"{request.param}://bucket/{uuid.uuid4().hex}"


def listed(system, url):
    return sorted(os.path.basename(path) for path in system.ls(url, detail=False))


def test_a_remote_run_resumes_past_damage_prunes_and_rewinds_its_log(remote):
    system, url = remote
    make_run(url, 4, keep=2).fit()
    weights = f"{url}/checkpoints/ba000000000004/weights-00000.safetensors"
    system.pipe_file(weights, flip(system.cat_file(weights), 900))
    with pytest.warns(RuntimeWarning, match="weights-00000.safetensors fails its checksum"):
        assert assert_resumes(url, keep=2) == 2

    assert listed(system, f"{url}/checkpoints") == ["ba000000000004", "ba000000000006"]
    assert "manifest.json" in listed(system, f"{url}/damaged/ba000000000004")
    lines = system.cat_file(f"{url}/metrics.jsonl").splitlines()
    assert [json.loads(line)["batch"] for line in lines] == [1, 2, 3, 4, 5, 6]
    facts = json.loads(system.cat_file(f"{url}/run.json"))
    assert (facts["status"], [resume["batch"] for resume in facts["resumes"]]) == ("finished", [2])


def test_a_remote_run_whose_only_checkpoint_lacks_a_file_is_refused(remote):
    system, url = remote
    make_run(url, 2).fit()
    system.rm(f"{url}/checkpoints/ba000000000002/state.json")
    with pytest.raises(CheckpointError, match="02: state.json is missing"):
        make_run(url)


def test_an_upload_that_breaks_off_leaves_the_last_checkpoint(remote, monkeypatch):
    (system, url), create = remote, Place.create

    def broken(chunks):
        yield next(iter(chunks))
        raise RuntimeError("Connection lost")

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="step 4.*Connection lost"):
        patch.setattr(Place, "create", lambda at, data: create(at, broken(data) if "04/train" in at.path else data))
        make_run(url, 4, keep=1).fit()
    assert listed(system, f"{url}/checkpoints") == ["ba000000000002"]
    assert assert_resumes(url, 4, keep=1) == 2


@pytest.mark.parametrize(("path", "file"), [("a.safetensors", "a.safetensors"), ("out", "out/model.safetensors")])
def test_a_remote_export_can_be_started_from(remote, tmp_path, path, file):
    system, url = remote
    trainer = make_run(None)
    trainer.fit()
    trainer.export(f"{url}/{path}")
    assert_same_bits(load(system.cat_file(f"{url}/{file}")), unbroken())
    started = make_run(tmp_path, checkpoints=Checkpoints(weights_from=f"{url}/{path}"))
    assert_same_bits(started.state.model, unbroken())


def test_a_missing_bucket_is_an_error_and_is_not_created(s3):
    with pytest.raises(CheckpointError, match="s3://misspelt/run"):
        make_run("s3://misspelt/run").fit()
    with pytest.raises(CheckpointError, match="export to 's3://misspelt/out'"):
        make_run(None).export("s3://misspelt/out")
    assert not s3.exists("misspelt")


def test_storage_that_is_out_of_reach_is_not_taken_for_a_new_run(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("Unable to locate credentials")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "ls", fail)
    with pytest.raises(CheckpointError, match="memory://.*Unable to locate credentials"):
        make_run("memory://bucket/run")


def test_a_name_is_never_taken_for_a_pattern(remote):
    (system, url), name = remote, "lr=[12]*"
    make_run(f"{url}/lr=1", 4).fit()
    neighbour = system.find(f"{url}/lr=1")
    make_run(f"{url}/{name}", 4, keep=2).fit()
    system.pipe_file(f"{url}/{name}/checkpoints/ba000000000004/state.json", b"")
    with pytest.warns(RuntimeWarning, match="04 is damaged"):
        assert assert_resumes(f"{url}/{name}", keep=1) == 2
    assert listed(system, f"{url}/{name}/checkpoints") == ["ba000000000006"]
    assert system.find(f"{url}/lr=1") == neighbour


def test_a_refused_delete_is_an_error(s3, monkeypatch):
    call = type(s3)._call_s3

    async def refusing(system, method, *arguments, **options):
        if method == "delete_objects":
            return {"Errors": [{"Code": "AccessDenied"}]}
        if method == "delete_object" and "02/weights" in options["Key"]:
            raise PermissionError("Access Denied")
        return await call(system, method, *arguments, **options)

    monkeypatch.setattr(type(s3), "_call_s3", refusing)
    with pytest.raises(CheckpointError, match="step 4 is whole, but older ones.*Access Denied"):
        make_run(f"s3://bucket/{uuid.uuid4().hex}", 4, keep=1).fit()


def killed_after_its_last_save(url, steps, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFiles, "close", lambda files, *arguments: files.abandon())
        make_run(url, steps, callbacks=[Watch("batch_start", lambda state: wait_for_saves())]).fit()


def logged_steps(system, url):
    return [json.loads(line)["batch"] for line in system.cat_file(f"{url}/metrics.jsonl").splitlines()]


@pytest.mark.parametrize("steps", [6, 8], ids=["finished", "carried on"])
def test_a_save_uploads_only_new_lines_and_readers_join_them(remote, monkeypatch, steps):
    system, url = remote
    killed_after_its_last_save(url, 6, monkeypatch)
    files = [f"{url}/metrics.jsonl", *system.find(f"{url}/metrics-parts")]
    whole = [1, 2, 3, 4, 5, 6]
    assert [json.loads(line)["batch"] for file in files for line in system.cat_file(file).splitlines()] == whole
    assert [line["batch"] for line in recorded_lines(Place.of(url, ""))] == whole
    assert len(files) > 1 and list(RunFolder(url).lines())[-1]["batch"] == 6

    reading = recorded_lines(Place.of(url, ""))
    first = next(reading)
    assert assert_resumes(url, steps) == 6
    assert logged_steps(system, url) == list(range(1, steps + 1))
    assert not system.exists(f"{url}/metrics-parts")
    assert [line["batch"] for line in (first, *reading)] == list(range(1, steps + 1))


def test_a_killed_remote_run_resumes_from_a_local_copy(tmp_path, monkeypatch):
    killed_after_its_last_save(url := f"memory://{uuid.uuid4().hex}", 6, monkeypatch)
    fsspec.filesystem("memory").get(url, str(tmp_path / "run"), recursive=True)
    assert assert_resumes(tmp_path / "run", 8) == 6


def refuse_once(s3, monkeypatch, method, suffix):
    """Answer one request as S3 does to a stale token. Returns a list that gets its key."""
    call, refused = type(s3)._call_s3, []

    async def refusing(system, name, *arguments, **options):
        if name == method and options["Key"].endswith(suffix) and not refused:
            refused.append(options["Key"])
            raise PermissionError("Forbidden")
        return await call(system, name, *arguments, **options)

    monkeypatch.setattr(type(s3), "_call_s3", refusing)
    return refused


@pytest.mark.parametrize("method", ["head_object", "get_object"])
@pytest.mark.parametrize("step", [2, 3], ids=["milestone", "newest"])
def test_a_refused_request_for_a_manifest_loses_no_checkpoint(s3, monkeypatch, method, step):
    url, policy = f"s3://bucket/{uuid.uuid4().hex}", Checkpoints(keep=1, keep_every="2ba")
    make_run(url, 3, checkpoints=policy).fit()
    refused = refuse_once(s3, monkeypatch, method, f"0{step}/manifest.json")
    with pytest.raises(CheckpointError, match="Forbidden"):
        make_run(url, 5, checkpoints=policy).fit()
    assert refused and assert_resumes(url, 5, checkpoints=policy) >= 3
    assert listed(s3, f"{url}/checkpoints") == [f"ba{kept:012d}" for kept in (2, 4, 5)]
    assert not s3.exists(f"{url}/damaged")


def test_only_the_first_of_two_create_only_writes_succeeds(remote):
    file = Place.of(remote[1], "") / "claim"
    assert [file.create_exclusively(data) for data in (b"first", b"second")] == [True, False]
    assert file.read() == b"first"


def test_a_requeued_job_takes_the_folder_from_its_predecessor(remote):
    def requeue(state):
        wait_for_saves()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_resumes, url, 4).result()

    system, url = remote
    with pytest.raises(CheckpointError, match="taken over by another run"):
        make_run(url, 4, callbacks=[after_step(3, requeue)]).fit()
    assert logged_steps(system, url) == [1, 2, 3, 4]


def test_a_folder_that_a_console_made_is_removed_whole(s3):
    folder = Place.of(f"s3://bucket/{uuid.uuid4().hex}", "")
    s3.call_s3("put_object", Bucket="bucket", Key=f"{folder.name}/")
    (folder / "file").replace(b"")
    folder.remove()
    assert not folder.exists()
