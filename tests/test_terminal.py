import io

import pytest

from stretto import Event
from stretto.cli import main
from tests.support import Watch, make_trainer

NAME, SPELT = "é\x1b[2J\x9b\x07\u202e", r"é\x1b[2J\x9b\x07\u202e"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def assert_spelt_out(shown):
    assert SPELT in shown
    assert not any(piece in shown for piece in ("\x1b[2J", "\x9b", "\x07", "\u202e"))


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_progress_spells_out_the_escapes_in_a_metrics_name(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", shown := stream())
    make_trainer(evaluators={NAME: lambda model, state, logger: 1.0}, progress=True).fit()
    assert_spelt_out(shown.getvalue())


def test_notes_inspect_and_errors_spell_out_escapes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.last_value", None, raising=False)
    stop = Watch(Event.BATCH_END, lambda state: state.request_stop(NAME))
    for _ in range(2):
        make_trainer(run_dir=tmp_path / NAME, config={NAME: NAME}, callbacks=[stop], progress=True).fit()
    assert_spelt_out(capsys.readouterr().err)
    for folder in (tmp_path / NAME, tmp_path / NAME / "absent"):
        with pytest.raises(SystemExit):
            main(["inspect", str(folder)])
        assert_spelt_out("".join(capsys.readouterr()))


def test_a_warning_spells_out_escapes(tmp_path):
    (folder := tmp_path / NAME).mkdir()
    make_trainer(run_dir=folder).fit()
    (folder / "metrics.jsonl").write_text("")
    with pytest.warns(RuntimeWarning, match="will have a gap") as heard:
        make_trainer(run_dir=folder, max_duration="8ba").fit()
    assert_spelt_out("".join(str(warning.message) for warning in heard))
    assert not any(warning.filename.endswith("errors.py") for warning in heard)
