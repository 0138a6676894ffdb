import errno
import ftplib
import os
import pickle
import threading
import uuid
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest
import torch
from fsspec.implementations.ftp import FTPFileSystem

from stretto import Checkpoints, ConfigError
from stretto.storage import Place
from tests.disk import real_fsync
from tests.support import make_trainer


@pytest.fixture(autouse=True)
def synced(monkeypatch):
    monkeypatch.setattr(os, "fsync", real_fsync)


@pytest.fixture(params=["local", "memory"])
def place(request, tmp_path):
    return Place.of(tmp_path / "a" / "b" if request.param == "local" else f"memory://{uuid.uuid4().hex}/b/", "place")


def test_files_are_written_listed_moved_and_removed(place):
    assert place.names() == [] and not place.exists()
    (place / "in").make_folder()
    (place / "in" / "b").create([b"12", memoryview(b"3")])
    for data in (b"old", b"new"):
        (place / "in" / "a").replace(data)
    (place / "in").move_to(place / "out")
    assert (place.names(), (place / "out").names()) == (["out"], ["a", "b"])
    assert ((place / "out" / "a").read(), (place / "out" / "b").size()) == (b"new", 3)
    for _ in range(2):
        (place / "out").remove()
    assert place.names() == []


def test_a_draft_arrives_only_if_its_block_ends_well(place):
    with place.drafted() as draft:
        (draft / "file").write_bytes(b"first")
    with pytest.raises(KeyError), place.drafted() as draft:
        (draft / "file").write_bytes(b"second")
        raise KeyError
    assert place.names() == ["file"]
    with place.fetched(["file", "absent"]) as local:
        assert [path.read_bytes() for path in local.iterdir()] == [b"first"]


def test_a_local_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {str(Place.of(text, "")) for text in ("run/", "~/run", f"file://{tmp_path}/run")} == {f"{tmp_path}/run"}


@pytest.mark.parametrize("location", ["", "a\0b", "memory://a\0b", 3, None, "nonesuch://run"])
def test_what_is_no_location_is_refused(location):
    with pytest.raises(ConfigError, match="run_dir"):
        Place.of(location, "run_dir")


def test_removing_a_link_spares_what_it_points_to(tmp_path):
    (tmp_path / "kept" / "inside").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    Place.of(tmp_path / "link", "").remove()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inside", "kept"]


def test_a_file_system_that_cannot_sync_folders_is_usable(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    Place.of(tmp_path / "run", "").make_folder()
    assert (tmp_path / "run").is_dir()


@pytest.mark.parametrize("question", [Place.exists, Place.is_file, Place.is_link, Place.stamp])
def test_a_disk_that_fails_is_not_taken_for_an_absent_file(tmp_path, monkeypatch, question):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "stat", stale)
        patch.setattr(os, "lstat", stale)
        question(Place(str(tmp_path / "file")))


@contextmanager
def serving(answer):
    """The URL of a server on which `answer(request)` handles every request."""
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": answer, "do_HEAD": answer})
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [404, 403, 503])
def test_over_http_only_not_found_means_absent(status):
    outcome = nullcontext() if status == 404 else pytest.raises(OSError, match=str(status))
    with serving(lambda request: request.send_error(status)) as url, outcome:
        assert not Place.of(f"{url}/file", "").is_file()


@pytest.mark.parametrize("query", ["", "?X-Amz-Credential=id/2027/s3/&X-Amz-Signature=a%2Bb/"])
def test_weights_come_from_a_link_that_grants_nothing_but_that_file(tmp_path, query):
    trained = make_trainer()
    trained.fit()
    trained.export(tmp_path / "w.safetensors")
    data = (tmp_path / "w.safetensors").read_bytes()

    def answer(request):
        if (request.command, request.path) != ("GET", f"/bucket/w.safetensors{query}"):
            request.send_error(403)
            return
        request.send_response(200)
        request.send_header("Content-Length", str(len(data)))
        request.end_headers()
        request.wfile.write(data)

    with serving(answer) as url:
        started = make_trainer(checkpoints=Checkpoints(weights_from=f"{url}/bucket/w.safetensors{query}"))
    torch.testing.assert_close(started.state.model.state_dict(), trained.state.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:PLANTED@127.0.0.1:2121/runs/{}",
        "simplecache::ftp://127.0.0.1/runs/{}",
        "http://127.0.0.1/runs/{}?sig=PLANTED/a",
        "memory://runs/{}",
    ],
)
def test_a_places_location_leads_back_to_it(url, monkeypatch):
    monkeypatch.setattr(FTPFileSystem, "_connect", lambda self: setattr(self, "ftp", ftplib.FTP()))  # Not connected.
    log = Place.of(url.format("first/"), "").parent / "second" / "log.csv"
    assert log.location == pickle.loads(pickle.dumps(log)).location == url.format("second/log.csv")
    assert (log.name, log.path) == ("log.csv", fsspec.url_to_fs(log.location)[1])
    assert "PLANTED" not in str(log)
