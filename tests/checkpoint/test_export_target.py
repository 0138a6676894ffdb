"""An export never replaces the files that the run keeps for later exports."""

import pytest

from stretto import ConfigError
from stretto.cli.export import export
from tests.support import make_trainer


@pytest.mark.parametrize("name", ["tokenizer", "model-files/model"])
def test_the_runs_own_folders_are_refused(tmp_path, name):
    trainer = make_trainer(run_dir=tmp_path, max_duration="1ba")
    trainer.fit()
    with pytest.raises(ConfigError, match="keeps its own files"):
        trainer.export(tmp_path / name)
    with pytest.raises(ConfigError, match="keeps its own files"):
        export(str(tmp_path), str(tmp_path / name))
    assert not (tmp_path / name).exists()
    trainer.export(tmp_path / "tokenizer-and-model")
    assert (tmp_path / "tokenizer-and-model" / "model.safetensors").is_file()
