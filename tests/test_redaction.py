import json
import socket
import stat
import sys
import traceback
import warnings
from functools import partial

import fsspec
import pytest
import torch.nn.functional as F

from stretto import Access, Algorithm, CheckpointError, Checkpoints, ConfigError, Event
from stretto.cli import main
from stretto.loggers import CSVLogger, TensorBoardLogger
from stretto.redaction import redact, redact_text
from stretto.reporting import describe, files
from stretto.run import description
from stretto.storage import Place
from tests.support import Watch, make_trainer


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:pw@host:8080/a@b", "https://***@host:8080/a@b"),
        ("https://ghp_abc@github.com/x", "https://***@github.com/x"),
        ("sftp://me@corp.com:p@ss@host/run", "sftp://***@host/run"),
        ("s3://AKIA:ab/c+d@bucket/run", "s3://***@bucket/run"),
        ("redis://:pw@host", "redis://***@host"),
        ("zip://w.pt::simplecache::ftp://me:pw@host/a.zip", "zip://w.pt::simplecache::ftp://***@host/a.zip"),
        (
            "https://h/w?versionId=3&X-Amz-Date=2027&X-Amz-Credential=A%2F&X-Amz-Signature=f",
            "https://h/w?versionId=3&***",
        ),
        ("https://h/w?AWSAccessKeyId=A&Signature=b%3D&Expires=17", "https://h/w?***"),
        ("https://h/w?X-Goog-Algorithm=R&X-Goog-Signature=f::zip://a", "https://h/w?***::zip://a"),
        ("404 with url: /c/w?sv=2022&se=2027-01-01T00:00Z&sp=r&sig=a%2B. Retry", "404 with url: /c/w?***. Retry"),
        ("https://h/w?rev=2&token=123&key=abc", "https://h/w?rev=2&token=***&key=***"),
        ("AccountName=a;AccountKey=b+c==;Suffix=d", "AccountName=a;AccountKey=***;Suffix=d"),
        ("train.py --lr=3 --hf-token=abc --pad_token=x", "train.py --lr=3 --hf-token=*** --pad_token=x"),
        (
            "got {'api_key': 'a b', 'name': 'c'}, password=\"d e\"",
            "got {'api_key': '***', 'name': 'c'}, password=\"***\"",
        ),
        ("Bearer abcdefgh.ijk", "Bearer ***"),
    ],
)
def test_secrets_in_text_are_replaced_and_the_rest_stays(given, shown):
    assert redact_text(given) == shown == redact_text(shown)


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a@b",
        "http://[::1]:80/a@b",
        "abfs://container@account.dfs.core.windows.net/run",
        "hf://datasets/org/name@main/train.csv",
        "github://org:repo@main/a.csv",
        "file://C:/runs/a@b",
        "sqlite:///C:/runs/a@b",
        "https://h/w?download=true&st=3",
        "Counts(sample=3, token=12), token=None. Did you mean max_tokens=abc?",
    ],
)
def test_text_without_secrets_stays(text):
    assert redact_text(text) == text


def test_the_key_says_whether_text_is_secret():
    secret = (
        "hf_token token HF_TOKEN accessToken use_auth_token slack_token api_key apiKey APIKey x-api-key WANDB_API_KEY "
        "password db.password PGPASSWORD password2 client_secret aws_secret_access_key sas_token Authorization"
    )
    public = (
        "pad_token eos_token padToken image_token max_tokens special_tokens tokenizer tiktoken token_file key "
        "sort_key input_key monkey password_file author"
    )
    assert redact(dict.fromkeys(secret.split(), "text")) == dict.fromkeys(secret.split(), "***")
    assert set(redact(dict.fromkeys(public.split(), "text")).values()) == {"text"}
    kept = {"token": 5, "password": None, "hf_token": True, "tool_token": "<tool>", "DropToken": {"mode": "random"}}
    assert redact(kept) == kept
    nested = {"auth": ["me", "pw"], "credentials": {"a": {"b": "c"}}, "s3": {"key": "a", "secret": "b", "region": "c"}}
    assert redact(nested | {"argv": ["--api-key", "a", "b"]}) == {
        "auth": ["***", "***"],
        "credentials": {"a": {"b": "***"}},
        "s3": {"key": "***", "secret": "***", "region": "c"},
        "argv": ["--api-key", "***", "b"],
    }


class Notify(Algorithm):
    access = {Event.BATCH_END: Access()}

    def __init__(self, api_key, url):
        self.api_key, self.url = api_key, url

    def apply(self, event, state, logger):
        pass


def planted(secret, run_dir, duration, **arguments):
    url = f"https://me:{secret}@example.invalid/a?X-Amz-Date={len(secret)}&X-Amz-Signature={secret}"
    return make_trainer(
        config={
            "hf_token": secret,
            "data": [{"url": url}],
            "shares": {url: 1, url.replace("me:", "you:"): 2},
            "pad_token": "PAD",
        },
        algorithms=[Notify(secret, url)],
        loss=partial(lambda outputs, targets, password: F.cross_entropy(outputs, targets), password=secret),
        max_duration=duration,
        run_dir=run_dir,
        **arguments,
    )


def holders(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and b"PLANTED" in path.read_bytes()]


def stretto(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, arguments)])
    return stopped.value.code


def output_of_readers(run_dir, page, capsys):
    for arguments in (["inspect"], ["inspect", "--json"], ["report", "-o", page]):
        assert stretto(*arguments, run_dir) == 0
    return "".join(capsys.readouterr()) + page.read_text()


def test_no_file_of_a_run_holds_a_secret_and_a_changed_one_is_no_change(tmp_path, capsys):
    def fail(state):
        if state.step == 3:
            raise OSError("403 for https://me:PLANTED@example.invalid/a")

    run_dir = tmp_path / "run"
    planted("PLANTED", run_dir, "2ba", callbacks=[CSVLogger(), TensorBoardLogger()]).fit()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        resumed = planted("PLANTED-anew", run_dir, "4ba", callbacks=[Watch(Event.BATCH_END, fail)])
    assert resumed.state.step == 2
    with pytest.raises(OSError, match="403"):
        resumed.fit()
    facts = json.loads((run_dir / "run.json").read_text())
    assert facts["reason"] == "OSError: 403 for https://***@example.invalid/a"
    assert list(facts["settings"]["config"]["shares"].values()) == [1, 2]
    assert facts["settings"]["config"]["pad_token"] == "PAD"
    assert "PLANTED" not in output_of_readers(run_dir, tmp_path / "page.html", capsys)
    assert holders(tmp_path) == []


def test_a_secret_may_be_left_out_on_a_resume_but_the_rest_of_a_url_may_not_change(tmp_path):
    make_trainer(config={"hf_token": "a", "data": "https://me:a@h/1"}, run_dir=tmp_path).fit()
    assert make_trainer(config={"hf_token": None, "data": "https://me:b@h/1"}, run_dir=tmp_path).state.step == 4
    with pytest.raises(CheckpointError, match=r"was https://\*\*\*@h/1, is now https://\*\*\*@h/2"):
        make_trainer(config={"hf_token": "a", "data": "https://me:a@h/2"}, run_dir=tmp_path)


def test_a_run_that_recorded_its_secrets_resumes_and_passes_none_on(tmp_path, monkeypatch, capsys):
    run_dir = tmp_path / "run"
    with monkeypatch.context() as as_earlier_releases:
        for module in (description, describe, files):
            as_earlier_releases.setattr(module, "redact", lambda value: value)
        planted("PLANTED", run_dir, "2ba", callbacks=[CSVLogger()]).fit()
    assert {"run.json", "state.json", "CSVLogger.json"} <= set(holders(run_dir))
    assert "PLANTED" not in output_of_readers(run_dir, tmp_path / "page.html", capsys)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        planted("PLANTED", run_dir, "4ba", callbacks=[CSVLogger()], checkpoints=Checkpoints(keep=1)).fit()
    assert holders(run_dir) == []


def test_no_error_or_its_cause_shows_a_urls_secret():
    secret = "PLANTED"
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{refusing.getsockname()[1]}"
        for url in (
            f"http://me:{secret}@{host}/w.safetensors?sig={secret}",
            f"unknown://me:{secret}@{host}/w",
            f"zip://w::http://me:{secret}@{host}/w.zip",
        ):
            with pytest.raises((CheckpointError, ConfigError), match=host) as raised:
                make_trainer(checkpoints=Checkpoints(weights_from=url))
            assert secret not in "".join(traceback.format_exception(raised.value))


def test_a_password_that_a_client_quotes_alone_is_replaced_too():
    secret = "PLANTED"
    place = Place.of(f"memory://me:{secret}@host/run", "run_dir")
    with pytest.raises(CheckpointError, match="Invalid bucket") as raised, place.explaining(f"'{place}' failed"):
        raise ValueError(f"Invalid bucket {secret}") from KeyError(secret)
    assert secret not in "".join(traceback.format_exception(raised.value))


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    (tmp_path / "run.yaml").write_text("""
model: {_target_: tests.support.mlp}
loss: torch.nn.functional.cross_entropy
optimizers: {_target_: torch.optim.SGD, lr: 0.1}
train_dataloader: {_target_: tests.support.batches}
max_duration: 1ba
config: {hf_token: PLANTED, data: "s3://id:PLANTED@bucket/a", rule: "***", "https://me:PLANTED@host": 1}
""")
    return tmp_path / "run.yaml"


def test_only_a_local_resolved_file_holds_secrets_and_only_its_owner_reads_it(run_file, tmp_path, capsys):
    assert stretto("train", run_file, f"run_dir={tmp_path / 'local'}") == 0
    assert holders(tmp_path / "local") == ["resolved.yaml"]
    assert stat.S_IMODE((tmp_path / "local" / "resolved.yaml").stat().st_mode) == 0o600

    url, copy = f"memory://{tmp_path.name}", tmp_path / "copy"
    assert stretto("train", run_file, f"run_dir={url}") == 0
    fsspec.filesystem("memory").get(url, str(copy), recursive=True)
    assert holders(copy) == []
    assert stretto("train", copy / "resolved.yaml") == 2
    shown = "".join(capsys.readouterr())
    assert "2 problems" in shown and "config.hf_token: A secret was left out" in shown and "PLANTED" not in shown
    assert stretto("train", copy / "resolved.yaml", "config.hf_token=new", "config.data=s3://id:new@bucket/a") == 0


@pytest.mark.parametrize(
    "override",
    [
        "config.password=${a} PLANTED",
        "config.api_key=PLANTED\u200b",
        "config={hf_token: PLANTED",
        "seed=https://me:PLANTED" + "x" * 80 + "@host",
        "run_dir=unknown://me:PLANTED@host/run",
    ],
)
def test_a_mistake_in_an_override_shows_no_secret(override, run_file, capsys):
    assert stretto("train", run_file, override) == 2
    assert "PLANTED" not in "".join(capsys.readouterr())


def test_a_traceback_of_the_command_line_shows_no_secret(run_file):
    secret = "PLANTED"
    (run_file.parent / "fetching.py").write_text("def fetch(url):\n    raise OSError(f'403 for {url}')\n")
    with pytest.raises(RuntimeError, match=r"(?s)fetching.py.*403 for https://\*\*\*@host") as raised:
        main(["check", str(run_file), f"model={{_target_: fetching.fetch, url: 'https://me:{secret}@host'}}"])
    assert secret not in "".join(traceback.format_exception(raised.value))
